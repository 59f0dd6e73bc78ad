"""Finding a model's format, and saying so where it cannot be found."""

import pytest

import forkpoint as fp
from forkpoint.backends.formats.derive import FormatChoice
from forkpoint.backends.formats.families import FAMILIES
from forkpoint.backends.local import LocalBackend
from forkpoint.backends.templates import read_format
from tests.families.table import FORECAST, TABLE
from tests.support.real_templates import real_template
from tests.support.scripted import scripted_model, scripted_tokenizer

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"


def format_of(template, *tokens):
    tokenizer = scripted_tokenizer([], template, special=["</s>", "<s>", *tokens], bos="<s>")
    return read_format(tokenizer, None, FormatChoice())


def writing(script, template=PLAIN, special=(), **settings):
    tokenizer = scripted_tokenizer(script, template, special=["</s>", "<s>", *special], bos="<s>")
    return fp.connect(
        LocalBackend(scripted_model(tokenizer, [script]), tokenizer, **settings), strategy="greedy"
    )


@pytest.mark.parametrize(
    ("template", "family"),
    [
        ("qwen2_5", "qwen3"),
        ("qwen3_8", "qwen3.5"),
        ("nemotron_3_nano", "qwen3.5"),
        ("glm4moe", "glm"),
        ("glm5_3", "glm"),
        ("laguna", "glm"),
        ("gemma4", "gemma4"),
        ("mistral_large_4", "ministral"),
        ("deepseekv3_v4", "deepseek-r1"),
        ("llama3_2", "llama3"),
    ],
)
def test_a_relative_is_known_by_its_template(template, family):
    assert format_of(real_template(template)).model.calls == FAMILIES[family].calls


@pytest.mark.parametrize(
    "template", ["lfm2_2_5", "olmo3_instruct", "deepseekv4_1_flash", "muse_glimmer", "gemma3"]
)
def test_a_form_of_calls_that_cannot_be_read_is_not_guessed(template):
    assert format_of(real_template(template)).model.calls is None


def test_the_vocabulary_alone_does_not_overrule_the_template():
    every_marker = {token for row in TABLE for token in (*row.special, *row.plain)} - {"</s>"}
    assert format_of(real_template("qwen3_coder"), *every_marker).model.calls == FAMILIES["qwen3.5"].calls


def test_the_token_after_an_answer_ends_a_turn():
    template = PLAIN.replace("</s>", "<|over|>")
    assert "<|over|>" in format_of(template, "<|over|>").model.end_tokens


async def test_tags_that_a_template_puts_around_reasoning_are_read():
    shown = "{{ '<muse>' + m.reasoning_content + '</muse>' if m.reasoning_content }}{{ m.content }}"
    llm = writing(
        ["<muse>", "PLAN", "</muse>", "Yes", "</s>"],
        PLAIN.replace("{{ m.content }}", shown),
        ["<muse>", "</muse>"],
    )
    result = await llm.generate("x")
    assert (result.samples[0].reasoning, result.text, result.fidelity.exact) == ("PLAN", "Yes", True)


SCRIPT = ["<|begin_thought|>", "PLAN", "<|end_thought|>", "Yes", "<|over|>", "more", "</s>"]


async def test_markers_of_no_known_family_are_noted_and_kept():
    result = await writing(SCRIPT, special=SCRIPT[::2][:3]).generate("x")
    assert result.fidelity.codes == ("unknown_format",)
    assert result.text.startswith("<|begin_thought|>PLAN")


async def test_a_setting_says_what_they_mark():
    format = {"thinking": ["<|begin_thought|>", "<|end_thought|>"], "end_tokens": ["<|over|>"]}
    result = await writing(SCRIPT, special=SCRIPT[::2][:3], format=format).generate("x")
    assert (result.samples[0].reasoning, result.text, result.fidelity.exact) == ("PLAN", "Yes", True)


async def test_a_named_family_gives_a_template_without_tools_its_form_of_calls():
    script = ["[TOOL_CALLS]", "forecast", "[ARGS]", "{}", "</s>"]
    llm = writing(script, special=["[TOOL_CALLS]", "[ARGS]"], format="ministral")
    result = await llm.generate("x", tools=[FORECAST], parallel_tool_calls=False)
    assert [call.name for call in result.samples[0].tool_calls] == ["forecast"]
    assert ("[TOOL_CALLS]NAME[ARGS]" in result.prompt_text, result.fidelity.codes) == (
        True,
        ("emulated_tools",),
    )


@pytest.mark.parametrize("target", ["local:any", "http://127.0.0.1:1/v1", "tinker:any"])
@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("gemma-4", "gemma4"),
        ({"calls": "qwen"}, "qwen3"),
        ({"thinking": "<t>"}, "thinking"),
        ({"end": []}, "end_tokens"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(target, format, message):
    with pytest.raises(fp.ConfigError, match=message):
        fp.connect(target, format=format)


def history(*messages):
    return [{"role": "user", "content": "FIRST"}, *messages]


def call(id, arguments='{"city": "Oslo"}'):
    return {"id": id, "type": "function", "function": {"name": "forecast", "arguments": arguments}}


CONVERSATIONS = {
    "parallel calls with long ids": history(
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [call("call_" + "a" * 24), call("call_2", '{"city": "Rome"}')],
        },
        {"role": "tool", "tool_call_id": "call_" + "a" * 24, "content": "COLD"},
        {"role": "tool", "tool_call_id": "call_2", "content": [{"type": "text", "text": "WARM"}]},
    ),
    "a comment, reasoning and no arguments": history(
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning": "Hm.",
            "refusal": None,
            "tool_calls": [call("1", "")],
        },
        {"role": "tool", "tool_call_id": "1", "content": "COLD"},
    ),
    "a turn that ended while thinking": history(
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": []},
        {"role": "user", "content": "SECOND"},
    ),
    "roles in any order": [
        {"role": "system", "content": "RULES"},
        {"role": "developer", "content": "STYLE"},
        {"role": "assistant", "content": "HELLO"},
        *history({"role": "user", "content": "SECOND"}, {"role": "system", "content": "LATE"}),
    ],
}
BARE_TOOLS = [
    {"type": "function", "function": {"name": "forecast"}},
    {
        "type": "function",
        "function": {
            "name": "note",
            "strict": None,
            "parameters": {"properties": {"any": {}, "some": {"type": ["string", "null"]}}},
        },
    },
]


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.family)
async def test_whatever_the_api_takes_renders(row):
    async with fp.connect(LocalBackend(*row.build())) as llm:
        for name, messages in CONVERSATIONS.items():
            prompt = (await llm.generate(messages, tools=BARE_TOOLS, max_tokens=1)).prompt_text
            words = ("FIRST", "SECOND", "COLD", "WARM", "Rome", "RULES", "STYLE", "HELLO", "LATE")
            assert [word for word in words if word in str(messages) and word not in prompt] == [], name
            assert "note" in prompt
