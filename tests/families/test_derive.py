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

pytestmark = pytest.mark.slow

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
