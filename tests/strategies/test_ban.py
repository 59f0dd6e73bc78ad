import json
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban
from forkpoint.testing import END, ToyBackend, ToyModel, distance, text_distribution
from tests.support.agents import QUESTION, WEATHER, ToolServer, after_call
from tests.support.helpers import constant, read, table, toy
from tests.support.simulated import UNPROBED, Simulated

TESTAMENT = Ban(phrases="a testament to", depth=0)
GAPPED = {"phrases": ["voice barely whisper", "could help feel", "a testament to"], "skip_stop_words": True}


def insistent(*pieces):
    """Writes the pieces. Its second choice is always "!", after which it ends."""
    data = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    following = {b"".join(data[:index]): piece for index, piece in enumerate(data)}
    return ToyModel(lambda text: {following[text]: 0.9, "!": 0.1} if text in following else {END: 1})


async def text(model, ban, **options):
    return (await toy(model).generate("x", strategy=[ban, "greedy"], **options)).text


async def test_the_exact_distribution():
    model = table({"": {"a": 0.5, "b": 0.3, "c": 0.2}, "a": {"x": 0.4, "y": 0.6}})
    # After "ax" it draws again without "a", and so loses "ay" that time too.
    expected = {("ay",): 0.3, ("b",): 0.3 + 0.2 * 0.6, ("c",): 0.2 + 0.2 * 0.4}
    assert distance(await text_distribution(ToyBackend(model), Ban(phrases="ax")), expected) < 1e-12


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [(["a test", "ament", " to"], "!"), (["a test", " drive"], "a test drive"), (["a test"], "a test")],
)
async def test_a_phrase_never_reaches_the_stream_and_its_start_does(pieces, expected):
    chunks, result = await read(toy(insistent(*pieces)).stream("x", strategy=[TESTAMENT, "greedy"]))
    assert "".join(chunks) == result.text == expected


@pytest.mark.parametrize(
    ("settings", "pieces", "expected"),
    [
        ({"phrases": "cat"}, ["A", " C", "AT", "."], "A!"),
        ({"phrases": "cat"}, ["A", " cat", "alog", " bob", "cat"], "A catalog bobcat"),
        ({"phrases": "cat", "whole_words": False}, ["A", " bob", "cat"], "A bob!"),
        ({"phrases": "cat", "ignore_case": False}, ["A", " Cat"], "A Cat"),
        ({"phrases": "it's so"}, ["Ah", " it\u2019s", "\nso", " "], "Ah!"),
        ({"phrases": "straße"}, ["İß", " STRAßE", " "], "İß!"),
        ({"phrases": "paris"}, ["of", "Paris"], "of!"),
        ({"phrases": "cafe\u0301"}, ["A", " café"], "A!"),
        ({"phrases": "cat"}, ["A", " _", "cat", "_"], "A _!"),
        ({"phrases": "a cat"}, ["Oh  \n", " a", " \r\n", " cat"], "Oh  \n!"),
        ({"patterns": "it's"}, ["Oh", " it\u2019s"], "Oh!"),
        ({"patterns": "^Sure"}, ["<think>", "Hm", "</think>", "\n", "Su", "re"], "!"),
        ({"phrases": "think"}, ["<", "think", ">", "Hm", "</", "think", ">", "Yes"], "Yes"),
        ({"phrases": "世界"}, ["你好", "世", "界和平"], "你好!"),
        ({"phrases": "😊"}, ["Hi", b"\xf0\x9f", b"\x98\x8a"], "Hi!"),
        ({"phrases": ["b c", "a b c d"]}, ["a", " b", " c", " d"], "a!"),
        ({"patterns": r"not \w+, but"}, ["Is", " not", " this", ", but", " that"], "Is!"),
        ({"patterns": r"\d{3}\b"}, ["No", " 12", "3", "a"], "No 123a"),
        ({"patterns": r"^Sure"}, ["Su", "re", " thing"], "!"),
        ({"phrases": '"gut"'}, ["Er", " „gut", "“"], "Er!"),
        ({"phrases": "can't go"}, ["I", " can\u02bct", "\u00a0go"], "I!"),
        ({"phrases": "ever-new"}, ["An", " ever\u2011new"], "An!"),
        ({"phrases": "café"}, ["A", " cafe", "\u0301"], "A!"),
        ({"phrases": "cafe", "whole_words": False}, ["A", " café"], "A café"),
        ({"phrases": "große"}, ["Die", " GROSSE"], "Die!"),
        ({"phrases": "well..."}, ["Oh", " well", "…"], "Oh!"),
        ({"phrases": "fine"}, ["So", " \ufb01", "\u00ad", "n\u200be"], "So!"),
        ({"phrases": "한"}, ["A", " \u1112\u1161\u11ab"], "A!"),
        ({"phrases": "하"}, ["A", " 한"], "A 한"),
        ({"phrases": "\u200b"}, ["A", "\u200b", "b"], "A!"),
        ({"patterns": "café au"}, ["A", " cafe\u0301", "\u00a0au"], "A!"),
        ({"patterns": "\u00a0"}, ["A", " b", "\u00a0", "c"], "A b!"),
        ({"patterns": "New(?! York)"}, ["In", " New", " Y", "ork", "."], "In New York."),
        ({"patterns": "New(?! York)"}, ["In", " New", " Y", "ale", "."], "In!"),
        ({"patterns": "New(?! York)"}, ["In", " New", " Y"], "In!"),
        ({"patterns": "it(?!'s)"}, ["Oh", " it\u2019s", " so"], "Oh it\u2019s so"),
        ({"patterns": r"[^\x00-\x7f]"}, ["It", "\u2019", "s"], "It!"),
        ({"phrases": ["\u2019", "\u202f"]}, ["It", "'s", " so", "\u202f", "x"], "It's so!"),
        ({"patterns": r"a(?= cat\b)"}, ["Oh", " a", " cat", "alog"], "Oh a catalog"),
        ({"patterns": r"a(?= cat\b)"}, ["Oh", " a", " cat", " sat"], "Oh!"),
        (GAPPED, ["Her", " voice", ", barely", " ab", "ove", " a", " whisper", "."], "Her!"),
        (GAPPED, ["I", " could", "n", "'t", " help", " but", " feel"], "I!"),
        (GAPPED, ["A", " voice", " barely", " loud", " whisper"], "A voice barely loud whisper"),
        (GAPPED, ["A", " voice", ".", " Barely", " a", " whisper"], "A voice. Barely a whisper"),
        (GAPPED, ["The", " testament", " of"], "The testament of"),
    ],
)
async def test_what_matches(settings, pieces, expected):
    assert await text(insistent(*pieces), Ban(depth=0, **settings)) == expected


@pytest.mark.parametrize("options", [{"max_tokens": 3}, {"stop": "END"}, {"max_billed_tokens": 4}])
async def test_a_word_is_whole_however_the_output_ends(options):
    stream = toy(insistent("A", " ca", "t", "E", "ND")).stream(
        "x", strategy=[Ban(phrases="cat", depth=0), "greedy"], **options
    )
    chunks, result = await read(stream)
    assert "".join(chunks) == result.text == ("A" if "max_billed_tokens" in options else "A!")


async def test_text_streams_up_to_where_a_match_could_begin():
    chunks, _ = await read(
        toy(insistent("One", " two", " a test", " drive")).stream("x", strategy=[TESTAMENT, "greedy"])
    )
    assert chunks == ["One", " two", " a test drive"]


async def test_at_a_dead_end_it_backs_out_but_never_into_final_text():
    model = table({"": {"A": 1}, "A": {" big": 0.9, " dog": 0.1}, "A big": {" cat": 1}})
    assert await text(model, Ban(phrases="cat")) == "A dog"
    result = await toy(model).generate("x", strategy=[Ban(phrases="cat", depth=0), "greedy"])
    assert (result.text, result.fidelity.codes) == ("A big", ("dead_end", "cut_short"))
    assert result.samples[0].finish_reason == "rejected"
    with pytest.raises(fp.CapabilityError, match="dead_end"):
        await text(model, Ban(phrases="cat", depth=0), strict=True)


async def test_it_costs_one_request_and_one_for_each_rewind(serve):
    _, llm = await serve(Simulated(constant({" a": 0.3, " b": 0.3, " c": 0.4})), **UNPROBED)
    result = await llm.generate("x", strategy=Ban(phrases="a b"), max_tokens=60, seed=0)
    assert "a b" not in result.text
    assert 3 < result.usage.requests <= 1 + result.usage.rewinds


async def test_diverse_samples_that_are_all_sent_back_still_open_differently():
    model = table({"": {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}, "a": {"x": 1}, "b": {"x": 1}})
    result = await toy(model).generate(
        "x", strategy=["diverse", Ban(phrases=["ax", "bx"])], n=2, temperature=0
    )
    assert sorted(sample.text for sample in result.samples) == ["c", "d"]


async def test_it_leaves_a_call_alone_and_holds_in_the_answer(serve):
    _, llm = await serve(ToolServer(), strategy={"name": "ban", "phrases": ["city", "sunny"]}, **UNPROBED)
    first, second = [(await llm.generate(it, tools=[WEATHER])).samples[0] for it in (QUESTION, after_call())]
    assert (first.finish_reason, json.loads(first.tool_calls[0].arguments)) == (
        "tool_calls",
        {"city": "Paris"},
    )
    assert second.text == "It is warm in Paris."


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "# pets\r\n\r\n cat \r\ndog".encode("utf-16")),
        ("a.json", b'\xef\xbb\xbf[["cat", 0.5], "dog"]'),
    ],
)
def test_a_file_of_phrases_lies_beside_the_config(name, data):
    Path("conf").mkdir()
    Path("conf", name).write_bytes(data)
    Path("conf/f.toml").write_text(
        f'[profiles.p]\nbackend = "http://127.0.0.1:1"\nstrategy = [{{ name = "ban", file = "{name}" }}]'
    )
    assert fp.connect("p", config="conf/f.toml")._parts[0].changed() == {"phrases": ("cat", "dog")}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "nothing to ban"),
        ({"phrases": " "}, "nothing to ban"),
        ({"patterns": "("}, "not a regular"),
        ({"file": "no"}, "Cannot read"),
        ({"file": 3}, "one path"),
        ({"file": "", "phrases": "a"}, "one path"),
        ({"phrases": "slop.txt"}, "looks like a file"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(fp.ConfigError, match=message):
        Ban(**settings)


async def test_text_streams_even_where_every_word_begins_a_phrase():
    stream = toy(constant({" a": 1})).stream(
        "x", strategy=[Ban(phrases="a b"), Ban(phrases="z", depth=1)], max_tokens=20
    )
    assert len((await read(stream))[0]) == 17


async def test_a_match_that_another_rules_rewind_revives_is_taken_back_whole():
    model = table({"": {"a": 0.9, "b": 0.1}, "a": {"x": 0.9, "y": 0.1}, "ax": {".": 1}})
    strategy = ["greedy", Ban(phrases="ay", depth=0), Ban(phrases="x.", depth=0, whole_words=False)]
    assert (await toy(model).generate("x", strategy=strategy)).text == "b"


@pytest.mark.parametrize(
    ("prefill", "pieces", "expected"),
    [
        ("It is a test", ["ament", " to", " it"], "!"),
        ("A testament to", [" it"], " it"),
        ("Ultr", ["a testament to"], "a testament to"),
    ],
)
async def test_a_phrase_may_begin_in_the_prefill(prefill, pieces, expected):
    stream = toy(insistent(prefill, *pieces)).stream("x", strategy=[TESTAMENT, "greedy"], prefill=prefill)
    chunks, result = await read(stream)
    assert "".join(chunks) == result.text == expected


@pytest.mark.parametrize("ending", [[" stop"], [" stop", *[" on"] * 200]])
async def test_a_pattern_that_stays_open_is_caught_however_late(ending):
    pieces = ["Go", " start", *[" on"] * 300, *ending]
    chunks, result = await read(
        toy(insistent(*pieces)).stream("x", strategy=[Ban(patterns="start.*stop"), "greedy"])
    )
    assert "".join(chunks) == result.text == "Go!"


@pytest.mark.parametrize("pattern", ["(a|aa)+b", "(?=(a|aa)+b)a"])
async def test_a_pattern_that_would_run_for_ever_is_refused(pattern):
    llm = toy(ToyModel.script("a" * 60, ".", " b"))
    with pytest.raises(fp.ConfigError, match=r"a\|aa.* took over"):
        await llm.generate("x", strategy=Ban(patterns=pattern))


@pytest.mark.parametrize("depth", [0, 1])
async def test_skipping_inert_tokens_changes_no_reply(depth, monkeypatch):
    llm = toy(ToyModel.random([" a", "b", " c", "ab", " ", ".", "é", "B", b"\xc3", b"\xa9"]))
    ban = Ban(phrases=["a b", "bab", "é c", "c."], depth=depth)

    async def replies():
        calls = [{"seed": seed, "max_tokens": 24, "prefill": " a" if seed % 2 else ""} for seed in range(25)]
        return [await read(llm.stream("x", strategy=ban, **call)) for call in calls]

    skipping = await replies()
    monkeypatch.setattr(ban._matcher, "is_inert", lambda token: False)
    monkeypatch.setattr(ban._matcher, "is_clear_after", lambda text: False)
    assert await replies() == skipping


@pytest.mark.parametrize(
    ("phrase", "written", "is_banned"),
    [
        ("delv*", "We are delving.", True),
        ("delv*", "They undelve.", False),
        ("delv* into", "It delves **into** it.", True),
        ("delv* into", "It delves deep.", False),
        ("a testament to", "It is a **testament** to it.", True),
        ("a testament to", "It is _a_ *testament to* it.", True),
        ("*nods*", "He nods.", False),
        ("*nods*", "Yes. *nods*", True),
        ("snake_case", "A snake_case name.", True),
    ],
)
async def test_stems_and_emphasis(phrase, written, is_banned):
    chunks, result = await read(
        toy(insistent(*written)).stream("x", strategy=[Ban(phrases=phrase), "greedy"])
    )
    assert (result.text != written, "".join(chunks)) == (is_banned, result.text)


@pytest.mark.parametrize(
    ("phrase", "written", "is_banned"),
    [("\n\n", "a\n\nb", True), ("\n\n", "a\nb\n", False), ("delv*", "delve", False), (" a", "b at", False)],
)
async def test_a_literal_phrase_keeps_its_whitespace_and_its_star(phrase, written, is_banned):
    ban = Ban(phrases=[phrase], literal=True)
    chunks, result = await read(toy(insistent(*written)).stream("x", strategy=[ban, "greedy"]))
    assert (result.text != written, "".join(chunks)) == (is_banned, result.text)


async def test_a_file_may_list_stems():
    Path("list.txt").write_text("realm\ndelv*\n")
    assert await text(insistent("We", " delved"), Ban(file="list.txt")) == "We!"
