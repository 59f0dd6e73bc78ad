"""Every family on every route that sees raw tokens. The models are scripted, and their templates are real."""

import json
import re
from contextlib import ExitStack

import pytest

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.strategies import Replace, Think
from tests.families.conversations import BARE_TOOLS, CONVERSATIONS
from tests.families.table import ARGUMENTS, FORECAST, PARAMETERS, TABLE
from tests.support import real_servers
from tests.support.gguf_model import write_gguf
from tests.support.tinker_server import KEY, TinkerService, tinker_server

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Will it rain?"}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": PARAMETERS}}
BAN = {"name": "ban", "phrases": ["sir"]}
CASES = [(row, route) for row in TABLE for route in ("local", "llama.cpp")]
CASES += [(row, "tinker") for row in TABLE if row.family in ("gpt-oss", "ministral")]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].family}-{case[1]}")
async def served(request, tmp_path):
    row, route = request.param
    model, tokenizer = row.build()
    with ExitStack() as stack:
        if route == "local":
            llm = fp.connect(LocalBackend(model, tokenizer))
        elif route == "tinker":
            tokenizer.save_pretrained("tokenizer")
            url = stack.enter_context(tinker_server(TinkerService({"scripted": model}, context=8192)))
            llm = fp.connect("tinker:scripted", api_key=KEY, base_url=url, tokenizer="tokenizer")
        else:
            request.getfixturevalue("llama_program")
            template = tokenizer.chat_template
            tokenizer.chat_template = None
            write_gguf(model, tokenizer, tmp_path / "model.gguf", quantize=False)
            (tmp_path / "template.jinja").write_text(template)
            flags = ["--chat-template-file", tmp_path / "template.jinja", "-np", "2"]
            llm = fp.connect(
                stack.enter_context(real_servers.llama_server(*flags, model=tmp_path / "model.gguf"))
            )
        async with llm:
            yield Family(row, route, llm)


async def test_family(served):
    """One test, so that each server starts once."""
    for check in CHECKS:
        await check(served)


@pytest.mark.parametrize("row", TABLE[1:3], ids=lambda row: row.family)
async def test_unsteered_on_ollama(row, ollama_url, tmp_path):
    """With its own templates. The other checks hang up on it, which with so fast a model can hang it."""
    write_gguf(*row.build(), tmp_path / "model.gguf", quantize=False)
    model = real_servers.add_to_ollama(ollama_url, tmp_path / "model.gguf", row.ollama_renderer)
    async with fp.connect(ollama_url, model=model, timeout=30, max_retries=0) as llm:
        family = Family(row, "ollama", llm)
        await the_format_is_found(family)
        assert await family.replies(2, tools=[FORECAST]) == {family.answer("Yes sir."), family.call}
        assert family.parts(await family.generate(prefill="Well,")) == {("", " sir.", "stop")}

        call = {"id": "1", "type": "function", "function": {"name": "forecast", "arguments": "{}"}}
        turn = {"role": "assistant", "content": None, "reasoning_content": "EARLIER", "tool_calls": [call]}
        history = [*QUESTION, turn, {"role": "tool", "tool_call_id": "1", "content": "DRIZZLE"}]
        prompt = (await family.generate(history, tools=[FORECAST])).prompt_text
        assert ("EARLIER" in prompt, "DRIZZLE" in prompt) == (bool(row.closing), True)


class Family:
    def __init__(self, row, route, llm):
        self.row = row
        self.route = route
        self.llm = llm
        self.thought = "PLAN it" if row.closing else ""

    async def generate(self, messages=QUESTION, *, notes=(), **options):
        """The result, after checking its notes, and that the stream had each part of it exactly once."""
        options = {"max_tokens": 200, "seed": 0, "chat_template_kwargs": self.row.switches, **options}
        stream = self.llm.stream(messages, **options)
        chunks = [chunk async for chunk in stream]
        result = stream.result
        for index, sample in enumerate(result.samples):
            own = [chunk for chunk in chunks if chunk.index == index]
            assert "".join(chunk.text for chunk in own) == sample.text
            assert "".join(chunk.reasoning for chunk in own) == sample.reasoning
            parts = [part for chunk in own for part in chunk.tool_calls]
            assert "".join(part.arguments for part in parts) == "".join(
                call.arguments for call in sample.tool_calls
            )

        # An endpoint lists only some tokens, and Ollama takes and gives only text.
        of_the_route = (
            {"partial_window", "lost_mass", "estimated_entropy", "no_attention"}
            if self.route != "local"
            else set()
        )
        of_the_route |= {"text_prefill", "unverified_end"} if self.route == "ollama" else set()
        emulated = {"emulated_tools"} if options.get("tools") and not self.row.lists_tools else set()
        if self.row.family == "gpt-oss" and not options.get("tools"):
            of_the_route.add("unknown_format")  # for its call, to a tool that was not offered
        assert set(result.fidelity.codes) - of_the_route == {*notes, *emulated}, result.fidelity.notes
        return result

    async def replies(self, count, **options):
        """The distinct replies, from as many samples as it takes to see `count` of them."""
        found = set()
        for seed in range(6):
            result = await self.generate(n=3, seed=seed, **options)
            ids = [call.id for sample in result.samples for call in sample.tool_calls]
            assert len(set(ids)) == len(ids)
            found |= self.parts(result)
            if len(found) >= count:
                break
        return found

    def parts(self, result):
        """The distinct replies."""
        return {
            (
                sample.reasoning,
                sample.text,
                *(
                    (call.name, json.dumps(json.loads(call.arguments), sort_keys=True))
                    for call in sample.tool_calls
                ),
                sample.finish_reason,
            )
            for sample in result.samples
        }

    def answer(self, text):
        return (self.thought, text, "stop")

    @property
    def call(self):
        return (self.thought, "", ("forecast", json.dumps(ARGUMENTS)), "tool_calls")


async def the_format_is_found(family):
    assert (await family.llm.backend.describe())["format"] == family.row.family


async def thinking_and_answer_come_apart(family):
    for strategy, text in (("sample", "Yes sir."), ("typical", "Yes sir."), (BAN, "Yes madam.")):
        replies = await family.replies(2, strategy=strategy)  # without tools, a call is only text
        assert family.answer(text) in replies
        assert {reply[0] for reply in replies} == {family.thought}


async def calls_come_apart_from_both(family):
    for strategy, text in (("sample", "Yes sir."), ("typical", "Yes sir."), (BAN, "Yes madam.")):
        replies = await family.replies(2, strategy=strategy, tools=[FORECAST], parallel_tool_calls=False)
        assert replies == {family.answer(text), family.call}


async def no_strategy_takes_the_opening_marker_for_text(family):
    if not family.row.opening:
        return
    for strategy in (Replace(find="th", text="X"), {"name": "ban", "phrases": ["channel", "think"]}):
        assert (await family.generate(strategy=strategy)).samples[0].reasoning == "PLAN it"
    for strategy in ("diverse", "creative"):
        result = await family.llm.generate(
            QUESTION, strategy=strategy, n=2, max_tokens=6, seed=0, chat_template_kwargs=family.row.switches
        )
        assert all(
            [token.bytes.decode() for token in sample.tokens[: len(family.row.opening)]] == family.row.opening
            for sample in result.samples
        )


async def think_budgets_and_extends(family):
    if not family.row.closing:
        return
    opening = len(family.row.opening)
    cut = Think(max_tokens=opening + 1, conclusion="So,")
    for tools in ([], [FORECAST]):
        assert family.parts(await family.generate(strategy=cut, tools=tools)) == {
            ("PLAN", "So, sir.", "stop")
        }
    longer = Think(min_tokens=opening + 3, nudge=" Hm!")
    result = await family.generate(strategy=longer, tools=[FORECAST], parallel_tool_calls=False, n=2)
    assert {sample.reasoning for sample in result.samples} == {"PLAN it Hm! again"}
    result = await family.generate(strategy=cut, response_format=SCHEMA)
    assert (result.samples[0].reasoning, json.loads(result.text)) == ("PLAN", ARGUMENTS)


async def a_prefill_lands_in_the_answer_unless_it_thinks(family):
    assert family.parts(await family.generate(prefill="Well,")) == {("", " sir.", "stop")}
    if family.row.closing:
        prefill = family.row.opener + "Hm!"
        result = await family.generate(prefill=prefill, max_tokens=1)
        assert family.parts(result) == {(" again", "", "length")}
        assert result.prompt_text.rpartition("Will it rain?")[2].count(family.row.opener.strip()) == 1


async def a_schema_or_a_required_call_leaves_the_thinking_free(family):
    for sample in (await family.generate(response_format=SCHEMA, n=2)).samples:
        assert (sample.reasoning, json.loads(sample.text), sample.finish_reason) == (
            family.thought,
            ARGUMENTS,
            "stop",
        )
    assert family.parts(await family.generate(tools=[FORECAST], tool_choice="forecast", n=2)) == {family.call}
    result = await family.generate(strategy=BAN, tools=[FORECAST], tool_choice="forecast")
    assert family.parts(result) == {family.call}


class PickEnd(fp.Rule[None]):
    def force(self, step, run):
        return fp.Force(step.tokens[0]) if run.text.endswith(b" sir.") else None


async def an_end_token_that_a_rule_picks_ends_the_turn(family):
    if family.route != "ollama":  # which gives no logprobs for the end
        result = await family.generate(prefill="Well,", strategy=PickEnd())
        assert family.parts(result) == {("", " sir.", "stop")}
        assert result.samples[0].tokens[-1].origin == "chosen"


async def a_tool_loop_renders_in_the_template(family):
    turn = (await family.generate(tools=[FORECAST], tool_choice="forecast")).samples[0]
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "DRIZZLE"}
    prompt = (
        await family.generate([*QUESTION, turn.to_message(), result], tools=[FORECAST], max_tokens=1)
    ).prompt_text
    history = prompt.rpartition("Will it rain?")[2]
    written = family.row.call[:-1] if family.row.family != "gpt-oss" else ["to=functions.forecast"]
    assert "".join("".join(written).split()) in "".join(history.split())
    assert "DRIZZLE" in history
    assert history.count("PLAN it") == bool(family.thought and family.row.shows_reasoning)


async def an_episode_keeps_the_sampled_ids_and_the_templates_seams(family):
    options = {"tools": [FORECAST], "max_tokens": 200, "chat_template_kwargs": family.row.switches}
    episode = family.llm.episode(QUESTION, seed=0, **options)
    for outcome in ("DRIZZLE", "HAIL"):
        call = (await episode.generate(tool_choice="forecast")).samples[0].tool_calls[0]
        episode.add({"role": "tool", "tool_call_id": call.id, "content": outcome})
    rendered = await family.llm.generate(episode.messages, **{**options, "max_tokens": 1})
    result = await episode.generate(tool_choice="none", prefill="Well,")
    thoughts = [turn.samples[0].reasoning for turn in episode.results[:2]]
    dropped = 0 if family.row.shows_reasoning else sum(map(bool, thoughts))
    assert len(episode.to_experiences()) == 1 + dropped
    # What the model wrote may differ from the template's spelling of it, but the seams may not.
    for outcome in ("DRIZZLE", "HAIL"):
        call, _, rest = rendered.prompt_text.partition(outcome)
        closing = re.search(r"[<\[].*", call.rpartition("2")[2], re.DOTALL)[0]
        # A server's grammar may end a call with any of the model's end tokens.
        seam = (closing if family.route == "local" else closing[-10:]) + outcome + rest[:20]
        assert "".join(seam.split()) in "".join(result.prompt_text.split())

    episode.add("And tomorrow?")
    await episode.generate(max_tokens=1)
    trained = [
        record.tokens[record.prompt_length :][record.action_mask] for record in episode.to_experiences()
    ]
    drawn = [token for result in episode.results for token in result.samples[0].tokens]
    assert [id for ids in trained for id in ids] == [token.id for token in drawn if token.origin == "sampled"]
    last = episode.results[-1].prompt_text
    assert last.count("PLAN it") == (
        await family.llm.generate(episode.messages[:-1], **options)
    ).prompt_text.count("PLAN it")
    assert not re.search(r"<\|(return|eom_id)\|><\|(end|eot_id)\|>", last)
    assert [last.count(text) for text in ("DRIZZLE", "HAIL", "Well,", "And tomorrow?")] == [1, 1, 1, 1]


async def whatever_the_api_takes_renders(family):
    words = ("FIRST", "SECOND", "COLD", "WARM", "Rome", "RULES", "STYLE", "HELLO", "LATE")
    for name, messages in CONVERSATIONS.items():
        prompt = (await family.generate(messages, tools=BARE_TOOLS, max_tokens=1)).prompt_text
        assert [word for word in words if word in str(messages) and word not in prompt] == [], name
        assert "note" in prompt
        assert prompt.find("COLD") <= prompt.find("WARM") or "WARM" not in prompt
        assert "Looking." in prompt or "Looking." not in str(messages) or family.row.family == "llama3"


CHECKS = [
    the_format_is_found,
    thinking_and_answer_come_apart,
    calls_come_apart_from_both,
    no_strategy_takes_the_opening_marker_for_text,
    think_budgets_and_extends,
    a_prefill_lands_in_the_answer_unless_it_thinks,
    a_schema_or_a_required_call_leaves_the_thinking_free,
    an_end_token_that_a_rule_picks_ends_the_turn,
    a_tool_loop_renders_in_the_template,
    an_episode_keeps_the_sampled_ids_and_the_templates_seams,
    whatever_the_api_takes_renders,
]
