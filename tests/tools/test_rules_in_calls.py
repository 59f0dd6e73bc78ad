"""Rules inside tool calls and typed output."""

import asyncio
import json

import pytest

import forkpoint as fp
from forkpoint.backends.formats.families import FAMILIES
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.strategies import Ban, BestOf, Check, Constrain, LoopGuard, Replace
from forkpoint.testing import END, ToyModel
from tests.support.agents import call_chunks
from tests.support.helpers import toy
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, chunk
from tests.support.writing import FILE, FORMS, WRITE_FILE, document, following, writing

TAPESTRY = following("A rich", " tape", "stry", ".")
BAN = Ban(phrases=["tapestry", "content", "path"])
WITHOUT_PREFILL = {**UNPROBED, "dialect": {**UNPROBED["dialect"], "prefill": False, "max_logprobs": 0}}


async def content(form, inside, *rules, prompt="x", **options):
    result = await toy(writing(form, inside)).generate(
        prompt, strategy=[*rules, "greedy"], **FORMS[form], **options
    )
    return document(result.samples[0])["content"]


@pytest.fixture
def api(serve):
    """An API without prefill that makes these calls in turn, and then the last one for ever."""

    async def start(*contents):
        waiting = list(contents)

        def handler(request):
            arguments = json.dumps({"path": "a.md", "content": waiting.pop(0) if waiting[1:] else waiting[0]})
            if "response_format" in request.body:
                return streamed(chunk(arguments[:25]), chunk(arguments[25:]), chunk(finish="stop"))
            return streamed(*call_chunks("write_file", arguments), chunk(finish="tool_calls"))

        return await serve(handler, **WITHOUT_PREFILL)

    return start


@pytest.mark.parametrize("form", FORMS)
async def test_only_the_offending_tokens_are_drawn_again(form):
    stream = toy(writing(form, TAPESTRY)).stream("x", strategy=[BAN, "greedy"], strict=True, **FORMS[form])
    shown = "".join([it.text + "".join(call.arguments for call in it.tool_calls) async for it in stream])
    (sample,) = stream.result.samples
    assert json.loads(shown) == document(sample) == {"path": "a.md", "content": "A rich!"}
    (rejection,) = sample.rejections
    assert (rejection.rule, rejection.text, "tapestry" in rejection.reason) == ("ban", " tapestry.", True)
    assert sample.tokens[rejection.position].bytes == b"!"


@pytest.mark.parametrize("form", FORMS)
async def test_a_part_that_nothing_objects_to_costs_one_request(form):
    result = await toy(writing(form, TAPESTRY)).generate(
        "x", strategy=[Ban(phrases="delve"), "loop_guard", "greedy"], strict=True, **FORMS[form]
    )
    assert (result.usage.requests, result.samples[0].rejections) == (1, ())


@pytest.mark.parametrize(
    "pieces", [("a\\", "ntapestry"), ("t\\u00", "61pestry"), ("tapestry",), ("**tap", "estry**")]
)
async def test_a_phrase_is_found_whatever_its_escapes(pieces):
    assert "pestry" not in await content("chosen", following(*pieces, otherwise="t"), BAN)


async def test_a_rewind_may_go_to_the_token_that_ends_in_half_an_escape():
    rule = Replace(find="tapestry", text="rug", where="answer")
    assert await content("typed", following("a", " b", " c", ".\\", "ntapestry"), rule) == "a b c.\nrug"


def in_family(family, monkeypatch, likely, unlikely):
    """A client whose model writes one of two contents in the family's form, a byte at a time."""
    format = FAMILIES[family].calls
    monkeypatch.setattr("forkpoint.testing.toy.HERMES", format)
    monkeypatch.setattr("forkpoint.testing.toy._AgentCursor.format", ModelFormat(calls=format))
    calls = {
        format.write(("write_file", {"path": "a.md", "content": content})).encode(): weight
        for content, weight in ((unlikely, 0.1), (likely, 0.9))
    }
    return toy(
        ToyModel(
            lambda text: {it[len(text) :][:1]: odds for it, odds in calls.items() if it.startswith(text)}
        )
    )


@pytest.mark.parametrize("form", ["required", "chosen"])
@pytest.mark.parametrize("family", FAMILIES)
async def test_a_ban_holds_in_each_familys_form(family, form, monkeypatch):
    llm = in_family(family, monkeypatch, 'Say "hi".\nA tapestry.', 'Say "hi".\nA mix.')
    (sample,) = (await llm.generate("x", strategy=[BAN, "greedy"], strict=True, **FORMS[form])).samples
    assert (document(sample)["content"], sample.rejections[0].rule) == ('Say "hi".\nA mix.', "ban")


@pytest.mark.parametrize("schema", [{}, {"type": ["string", "array", "object"]}])
@pytest.mark.parametrize(
    ("likely", "is_kept"), [(["a\ntapestry"], False), ("[a tapestry]", False), ({"tapestry": "x"}, True)]
)
async def test_a_tagged_value_is_judged_as_the_type_that_it_is_delivered_as(
    schema, likely, is_kept, monkeypatch
):
    parameters = {"properties": {"path": {"type": "string"}, "content": schema}}
    tools = [{"type": "function", "function": {"name": "write_file", "parameters": parameters}}]
    llm = in_family("qwen3-coder", monkeypatch, likely, "mix")
    (sample,) = (await llm.generate("x", strategy=[BAN, "greedy"], tools=tools)).samples
    assert document(sample)["content"] == (likely if is_kept else "mix")


@pytest.mark.parametrize(
    "rule", [Ban(phrases="tapestry", where="calls"), Check(judge=lambda piece: "No.", each="call")]
)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("functions/write_file", '{"content": "a tapestry"}'),
        ("write_file", json.dumps('{"content": "a\\ntapestry"}')),
        ("write_file", '[{"content": "a tapestry"}]'),
        ("write_file", "{'content': 'a tapestry'}"),
        ("write_file", '{}{"content": "a tapestry"}'),
    ],
)
async def test_a_servers_malformed_call_is_judged_too(serve, rule, name, arguments):
    chunks = [*call_chunks(name, arguments), chunk(finish="tool_calls")]
    _, llm = await serve(lambda _: streamed(*chunks), **WITHOUT_PREFILL)
    (sample,) = (await llm.generate("x", strategy=rule, tools=[WRITE_FILE])).samples
    assert (sample.finish_reason, sample.tool_calls) == ("rejected", ())


async def test_without_prefill_the_prose_before_a_rejected_call_is_asked_for_again_too(serve):
    def handler(request):
        word = "mix" if "rejected" in request.body["messages"][-1]["content"] else "tapestry"
        calls = call_chunks("write_file", json.dumps({"content": word}))
        return streamed(chunk("Let me write."), *calls, chunk(finish="tool_calls"))

    _, llm = await serve(handler, **WITHOUT_PREFILL)
    result = await llm.generate("x", strategy=BAN, tools=[WRITE_FILE])
    assert (result.text, document(result.samples[0])) == ("Let me write.", {"content": "mix"})
    assert "unsteered_output" not in result.fidelity.codes


async def test_a_judge_sees_a_line_that_quotes_the_user():
    check = Check(judge=lambda piece: "No." if "rm" in piece.text else None, where="calls")
    assert await content("required", following("rm -rf build"), check, prompt="Never rm -rf build") == "!"


async def test_tries_count_where_a_strings_first_token_holds_its_quote():
    llm = toy(ToyModel.script('{"path": "",', ' "content":', ' "bad', ' line"}'))
    result = await llm.generate("x", strategy=Check(judge=lambda piece: "No."), **FORMS["typed"])
    assert len(result.samples[0].rejections) == 3


async def test_a_judge_that_hangs_is_not_blamed_on_the_backend():
    check = Check(judge=lambda piece: asyncio.Event().wait(), each="call")
    result = await toy(writing("required", TAPESTRY)).generate(
        "x", strategy=check, deadline=0.5, **FORMS["required"]
    )
    assert (result.samples[0].finish_reason, result.samples[0].tool_calls) == ("deadline", ())


@pytest.mark.parametrize(
    ("where", "is_noted"),
    [("calls.write_file.contnet", True), ("calls.write_fle", True), ("calls.read_file.path", False)],
)
async def test_a_misspelt_where_is_noted(where, is_noted):
    result = await toy(writing("required", TAPESTRY)).generate(
        "x", strategy=Ban(phrases="tapestry", where=where), **FORMS["required"]
    )
    assert ("ignored_setting" in result.fidelity.codes) == is_noted


@pytest.mark.parametrize(
    "schema", [{"const": {"k": ["tapestry"]}}, {"patternProperties": {"^k": {"enum": [["tapestry"]]}}}]
)
async def test_strings_within_a_constant_are_never_judged(schema):
    typed = {"type": "json_schema", "json_schema": {"schema": schema}}
    result = await toy(ToyModel.script('{"k":["tape', 'stry"]}')).generate(
        "x", strategy=BAN, response_format=typed
    )
    assert result.text == '{"k":["tapestry"]}'


async def test_enums_and_constants_are_never_judged():
    schema = {
        "type": "object",
        "properties": {"kind": {"enum": ["tapestry"]}, "tapestry": {"type": "string"}},
    }
    model = ToyModel.script('{"kind": "tape', 'stry", "tapestry": "', 'x"}')
    typed = {"type": "json_schema", "json_schema": {"schema": schema}}
    for options in (
        {"strategy": BAN, "response_format": typed},
        {"strategy": [Constrain(schema=schema), BAN]},
    ):
        result = await toy(model).generate("x", strict=True, **options)
        assert json.loads(result.text) == {"kind": "tapestry", "tapestry": "x"}


async def test_the_schema_still_holds_after_a_rewind():
    inside = lambda text: {"tapestry": 0.6, "\n": 0.3, "rug": 0.1} if not text else {END: 1}  # noqa: E731
    assert await content("required", inside, BAN) == "rug"


async def test_a_string_at_its_longest_is_closed_though_no_listed_token_closes_it():
    def inside(text):
        return {"a": 0.5, "b": 0.3, "c": 0.19, END: 0.01} if text else {"tapestry": 0.6, "R": 0.4}

    short = {**FILE, "properties": {**FILE["properties"], "content": {"type": "string", "maxLength": 8}}}
    typed = {"type": "json_schema", "json_schema": {"schema": short}}
    model = writing("typed", inside)
    closing = ToyModel(lambda text: {"}": 1} if text.endswith(b'a"') else model._table(text))
    result = await toy(closing, window=2).generate("x", strategy=[BAN, "greedy"], response_format=typed)
    assert (document(result.samples[0])["content"], result.usage.requests < 12) == ("Raaaaaaa", True)
    assert "completed_text" in result.fidelity.codes


@pytest.mark.parametrize(
    ("where", "form", "is_applied"),
    [
        ("calls", "chosen", True),
        ("calls.write_file", "required", True),
        ("calls.write_file.content", "required", True),
        ("calls.write_file.path", "required", False),
        ("calls.write", "required", False),
        ("answer", "required", False),
        ("answer.content", "typed", True),
        ("answer.path", "typed", False),
        ("calls", "typed", False),
    ],
)
async def test_where_narrows_a_rule(where, form, is_applied):
    text = await content(form, TAPESTRY, Ban(phrases="tapestry", where=where), strict=True)
    assert text == ("A rich!" if is_applied else "A rich tapestry.")


@pytest.mark.parametrize(
    ("where", "texts"), [("thinking", ("b", "a")), ("answer", ("a", "b")), ("calls", ("a", "a"))]
)
@pytest.mark.parametrize("rule", [{"name": "ban", "phrases": "a"}, {"name": "xtc", "probability": 1.0}])
async def test_where_parts_thinking_from_the_answer(rule, where, texts):
    def model(text):
        if text.endswith((b">", b"\n")):
            return {"a": 0.6, "b": 0.4}
        return {END: 1} if b"</" in text else {"</think>": 1}

    result = await toy(ToyModel(model)).generate(
        "x", prefill="<think>", strategy=[{**rule, "where": where}, "greedy"]
    )
    assert (result.samples[0].reasoning, result.text) == texts


@pytest.mark.parametrize("where", [[], "tools", "thinking.x", "calls."])
def test_a_wrong_where_is_refused(where):
    with pytest.raises(fp.ConfigError, match="where"):
        Ban(phrases="a", where=where)


@pytest.mark.parametrize("form", FORMS)
async def test_replace_and_reshaping_leave_a_part_alone_unless_they_name_it(form):
    swap = {"find": "rich", "text": '"poor"'}
    assert await content(form, TAPESTRY, Replace(**swap), "xtc", strict=True) == "A rich tapestry."
    assert await content(form, TAPESTRY, Replace(**swap, where=["answer", "calls"])) == 'A "poor"'


def after_reading(result):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Mend the file."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


@pytest.mark.parametrize(
    "result", ["1\tA rich tapestry.\n2\tMore.", json.dumps({"text": 'Say "hi".\nA rich tapestry.'})]
)
async def test_an_edit_still_finds_its_text(result):
    inside = following("A rich", " tapestry", ".\\n", "A new", " tapestry", ".")
    assert await content("required", inside, BAN, prompt=after_reading(result)) == "A rich tapestry.\nA new!"


async def test_a_line_that_only_begins_as_a_quote_is_judged():
    inside = following("A rich", " tapestry", " of", " lies")
    assert (
        await content("required", inside, BAN, prompt=after_reading("A rich tapestry of life")) == "A rich!"
    )


@pytest.mark.parametrize("prompt", ["Write docs/tapestry.md", after_reading("docs\ntapestry.md")])
async def test_a_path_does_not_change(prompt):
    llm = toy(writing("required", following("x"), path="docs/tapestry.md"))
    result = await llm.generate(prompt, strategy=[BAN, "greedy"], **FORMS["required"])
    assert document(result.samples[0])["path"] == "docs/tapestry.md"


async def test_typed_output_may_not_quote():
    assert await content("typed", TAPESTRY, BAN, prompt="A rich tapestry.") == "A rich!"


@pytest.mark.parametrize(
    ("line", "copies", "is_loop"),
    [
        ("It is the same line.", 19, False),
        ("It is the same line.", 20, True),
        ("7,0,0", 200, False),
        ("7,0,0", 700, True),
    ],
)
async def test_in_a_call_a_loop_takes_20_copies_or_4096_bytes(api, line, copies, is_loop):
    _, llm = await api(f"{line}\n" * copies, "short")
    result = await llm.generate("x", strategy="loop_guard", **FORMS["required"])
    assert (document(result.samples[0])["content"] == "short") == is_loop


async def test_with_prefill_a_loop_is_left_where_it_began():
    endless = lambda text: {END: 1} if text.endswith("!") else {"Go on and on.\\n": 0.9, "!": 0.1}  # noqa: E731
    assert await content("required", endless, LoopGuard()) == "Go on and on.\n!"


@pytest.mark.parametrize("form", FORMS)
async def test_without_prefill_the_part_is_asked_for_again_with_the_reason(api, form):
    server, llm = await api("A rich tapestry.", "A rich mosaic.")
    stream = llm.stream("Write.", strategy=BAN, **FORMS[form])
    shown = "".join([it.text + "".join(call.arguments for call in it.tool_calls) async for it in stream])
    assert json.loads(shown)["content"] == "A rich mosaic."
    assert "reminded" in stream.result.fidelity.codes
    first, second = (body["messages"] for body in server.bodies)
    assert ("tapestry" in first[-1]["content"], "tapestry" in second[-1]["content"]) == (False, True)


@pytest.mark.parametrize("form", FORMS)
async def test_a_part_that_a_rule_objects_to_is_never_delivered(api, form):
    server, llm = await api("A rich tapestry.")
    stream = llm.stream("x", strategy=Ban(phrases="tapestry", tries=3), **FORMS[form])
    assert [it async for it in stream if it.text or it.tool_calls] == []
    (sample,) = stream.result.samples
    assert (sample.finish_reason, sample.tool_calls, len(sample.rejections)) == ("rejected", (), 3)
    assert (len(server.bodies), "cut_short" in stream.result.fidelity.codes) == (3, True)


@pytest.mark.parametrize("limit", [{"max_tokens": 7}, {"max_requests": 1}])
async def test_nor_is_one_that_a_limit_cuts_off(limit):
    llm = toy(writing("required", TAPESTRY))
    result = await llm.generate("x", strategy=[BAN, "greedy"], **FORMS["required"], **limit)
    assert "tapestry" not in str(result.samples[0].tool_calls)


async def test_calls_that_a_server_streams_at_once_are_judged(serve):
    good, bad = (
        call_chunks("write_file", json.dumps({"content": text}), index, text)
        for index, text in enumerate(["x", "tapestry"])
    )
    mixed = [each for pair in zip(bad, good, strict=True) for each in pair]
    _, llm = await serve(lambda _: streamed(*mixed, chunk(finish="tool_calls")), **WITHOUT_PREFILL)
    result = await llm.generate("x", strategy=Ban(phrases="tapestry", tries=1), tools=[WRITE_FILE])
    assert (result.samples[0].finish_reason, result.samples[0].tool_calls) == ("rejected", ())


async def test_constrain_works_beside_a_response_format():
    digits = {
        **FILE,
        "properties": {**FILE["properties"], "content": {"type": "string", "pattern": "^[0-9]$"}},
    }
    inside = lambda text: {END: 1} if text else {"a": 0.9, "7": 0.1}  # noqa: E731
    assert await content("typed", inside, Constrain(schema=digits), strict=True) == "7"


async def test_best_of_scores_calls():
    llm = toy(writing("required", lambda text: {END: 1} if text else {"eval": 0.5, "int": 0.5}))
    search = BestOf(width=8, score=lambda text: "int" in text)
    assert (
        document((await llm.generate("x", strategy=search, seed=0, **FORMS["required"])).samples[0])[
            "content"
        ]
        == "int"
    )


def history(*turns):
    messages = [{"role": "user", "content": "x"}]
    for text, result in turns:
        function = {
            "name": "write_file",
            "arguments": json.dumps({"content": text, "path": "a.md"}, indent=1),
        }
        messages.append(
            {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": "1", "content": result})
    return messages


SAME = ("same", "ok")


@pytest.mark.parametrize(
    ("messages", "settings", "is_refused"),
    [
        (history(SAME, SAME), {}, True),
        (history(SAME), {}, False),
        (history(SAME), {"repeated_calls": 1}, True),
        (history(SAME, SAME), {"repeated_calls": 3}, False),
        (history(("same", "10%"), ("same", "20%")), {}, False),
        (history(SAME, ("b", "no"), SAME, ("b", "no")), {}, True),
        (history(("b", "no"), ("b", "no")), {}, False),
        (history(SAME, SAME), {"exempt_tools": ["write_file"]}, False),
        (history(SAME, SAME), {"where": "answer"}, False),
        ([*history(SAME, SAME), {"role": "user", "content": "Again."}], {}, False),
    ],
)
async def test_a_repeated_call_is_taken_back(api, messages, settings, is_refused):
    _, llm = await api("same", "other")
    stream = llm.stream(messages, strategy=LoopGuard(**settings), tools=[WRITE_FILE])
    shown = "".join([call.arguments async for it in stream for call in it.tool_calls])
    assert json.loads(shown)["content"] == ("other" if is_refused else "same")


async def test_a_repeated_call_is_never_changed_token_by_token():
    llm = toy(writing("chosen", following("same", otherwise="sane")))
    (sample,) = (
        await llm.generate(history(SAME, SAME), strategy=["loop_guard", "greedy"], tools=[WRITE_FILE])
    ).samples
    assert (sample.finish_reason, sample.tool_calls) == ("repetition", ())


async def test_tokens_after_a_reminder_have_no_logprobs_to_train_on():
    llm = toy(writing("chosen", lambda text: {END: 1} if text else {"same": 0.5, "other": 0.5}))
    results = [
        await llm.generate(history(SAME, SAME), strategy="loop_guard", tools=[WRITE_FILE], seed=seed)
        for seed in range(8)
    ]
    known = {
        ("reminded" in it.fidelity.codes, any(token.logprob is not None for token in it.samples[0].tokens))
        for it in results
    }
    assert known == {(True, False), (False, True)}
