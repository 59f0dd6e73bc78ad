import asyncio
import itertools
import json
from contextlib import aclosing
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.batch import job, read_experiences
from forkpoint.batch.journal import open_journal
from forkpoint.batch.rows import Source
from forkpoint.testing import ToyModel
from tests.support.helpers import table, toy
from tests.support.http_server import eventually
from tests.support.simulated import UNPROBED, Simulated, error

MODEL = ToyModel.random("abc\u2028")
INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture(autouse=True)
def _input(_isolated):
    INPUT.write_text("".join(json.dumps({"prompt": f"p{index}", "row": -index}) + "\n" for index in range(6)))


def run(llm=None, output=OUTPUT, experiences=False, concurrency=3, redo_cut=False, **keywords):
    keywords = {"max_tokens": 8, "seed": 1, **keywords}
    return job.run(
        llm or toy(MODEL),
        Source(INPUT),
        output,
        keywords,
        experiences=experiences,
        concurrency=concurrency,
        redo_cut=redo_cut,
    )


def written(path=OUTPUT):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_a_rows_result_depends_on_the_seed_and_the_row_alone():
    await run()
    await run(output=Path("serial.jsonl"), concurrency=1)
    await run(output=Path("other.jsonl"), seed=2)
    assert written() == written(Path("serial.jsonl"))
    assert [(it["version"], it["row"], it["input"]["row"]) for it in written()] == [
        (1, i, -i) for i in range(6)
    ]
    assert len({it["text"] for it in (*written(), *written(Path("other.jsonl")))}) == 12
    in_python = {it.row: it.result.text async for it in toy(MODEL).batch(["x"] * 6, max_tokens=8, seed=1)}
    assert in_python == {it["row"]: it["text"] for it in written()}


async def test_a_file_cut_at_any_byte_is_finished_alike_even_without_a_seed():
    await run(seed=None)
    whole = OUTPUT.read_bytes()
    first = whole.index(b"\n")
    for length, filler in zip(range(first, len(whole), 37), itertools.cycle([b"", b"\0" * 9]), strict=False):
        OUTPUT.write_bytes(whole[:length] + filler * (length > first))
        summary = await run(seed=None)
        assert OUTPUT.read_bytes() == whole
        assert summary.earlier >= whole[:length].count(b"\n")


async def test_it_goes_on_with_the_same_rows_saved_another_way():
    await run()
    INPUT.write_bytes(INPUT.read_text().replace("\n", "\r\n\r\n").encode("utf-16"))
    assert (await run(strategy="sample")).earlier == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_tokens": 9}, "max_tokens was 8, and is now 9"),
        ({"seed": 2}, "seed was 1"),
        ({"strategy": {"name": "entropy", "top_k": 3}}, "strategy was"),
        ({"experiences": True}, "experiences was unset"),
        ({"llm": toy(MODEL, model="other")}, "model was toy"),
    ],
)
async def test_it_refuses_other_settings(change, message):
    await run()
    before = OUTPUT.read_bytes()
    with pytest.raises(fp.ConfigError, match=message):
        await run(**change)
    assert OUTPUT.read_bytes() == before


async def test_it_refuses_another_input_a_foreign_file_a_newer_one_and_a_second_writer():
    with open_journal(OUTPUT, 6), pytest.raises(fp.ConfigError, match="Another run"):
        await run()
    with pytest.raises(fp.ConfigError, match="is the input"):
        await run(output=INPUT)
    await run()
    INPUT.write_text(INPUT.read_text().replace("p5", "q5"))
    newer = OUTPUT.read_text().replace('"version":1', '"version":2')
    for text, message in [
        (OUTPUT.read_text(), "another input"),
        ("my notes", "not a line of"),
        (newer, "Upgrade"),
    ]:
        OUTPUT.write_text(text)
        with pytest.raises(fp.ConfigError, match=message):
            await run()
        assert OUTPUT.read_text() == text


async def test_failures_are_recorded_and_only_they_are_tried_again(serve):
    INPUT.write_text(INPUT.read_text() + "\n{oops\n")
    working = Simulated(MODEL)
    server, llm = await serve(
        lambda it: error(500, "down") if "p1" in str(it.body) else working(it), max_retries=0, **UNPROBED
    )
    assert (await run(llm)).failed == 2
    errors = {it["row"]: it["error"] for it in written() if "error" in it}
    assert [(row, it["line"], it["type"]) for row, it in errors.items()] == [
        (1, 2, "BackendError"),
        (6, 8, "ConfigError"),
    ]
    assert "down" in errors[1]["message"]

    server.handler, server.requests = working, []
    assert (await run(llm)).failed == 1
    assert len(server.bodies) == 1
    assert [(it["row"], "error" in it) for it in written()] == [(row, row == 6) for row in range(7)]


async def test_what_would_fail_every_row_stops_the_run():
    with pytest.raises(fp.ConfigError, match="temperature"):
        await run(temperature=-1)
    with pytest.raises(fp.CapabilityError, match="needs logprobs"):
        await run(toy(MODEL, window=0), strategy="entropy")
    assert not written()


async def test_experiences_are_written_and_read_back():
    INPUT.write_text('{"prompt": [1, 2], "answer": 4}\n{"prompt": [1, 2, 3, 4, 5]}\nbad')
    await run(experiences=True, strategy="diverse", n=2, max_prompt_tokens=3, truncate_prompt=True)
    (row, group), (_, placeholders) = read_experiences(OUTPUT)
    assert (row["answer"], [record.tokens[:2].tolist() for record in group]) == (4, [[1, 2]] * 2)
    assert (group[0].logprobs.dtype, len(group[0].logprobs), group[0].chosen_mask[0]) == ("float32", 8, True)
    assert [record.truncate_status for record in placeholders] == ["prompt_truncated"] * 2


async def test_the_iterator_is_lazy_bounded_and_goes_on_past_a_bad_prompt():
    llm, taken = toy(MODEL, token_seconds=0.001), itertools.count()
    prompts = ("x" if index != 1 else "" for index in taken)
    async with aclosing(llm.batch(prompts, concurrency=4, max_tokens=3)) as outcomes:
        first = [await anext(outcomes) for _ in range(5)]
        await asyncio.sleep(0)
        assert len(llm._running) <= 4
    assert (next(taken), llm._running) == (8, set())
    assert [(it.row, type(it.error)) for it in first if it.error] == [(1, fp.ConfigError)]


@pytest.mark.parametrize("change", [lambda text: text[: len(text) // 2], lambda text: text + text, str.upper])
async def test_an_input_that_changes_during_the_run_stops_it(change):
    INPUT.write_text("".join(f'{{"prompt": "{"p" * 2000}{index}"}}\n' for index in range(80)))
    running = asyncio.create_task(run(max_tokens=1))
    await eventually(lambda: OUTPUT.exists() and OUTPUT.stat().st_size)
    INPUT.write_text(change(INPUT.read_text()))
    with pytest.raises(fp.ConfigError, match="changed during the run"):
        await running
    assert all(it["input"]["prompt"] == "p" * 2000 + str(it["row"]) for it in written())


async def test_rows_that_met_the_deadline_failed_and_a_run_without_a_result_binds_nothing():
    assert (await run(toy(MODEL, token_seconds=5), deadline=0.05)).failed == 6
    assert (await run(deadline=60, max_tokens=3)).failed == 0
    assert len(written()) == 6


async def test_it_refuses_another_setting_of_the_backend(serve):
    server, llm = await serve(Simulated(MODEL), **UNPROBED)
    await run(llm)
    with pytest.raises(fp.ConfigError, match="draft_length was unset"):
        await run(fp.connect(server.url, draft_length=2, **UNPROBED))


async def test_the_stamp_hides_extra_body_and_takes_a_stop_in_either_form():
    await run(stop="zz", extra_body={"key": "sk-secret"})
    assert (await run(stop=["zz"], extra_body={"key": "sk-secret"})).earlier == 6
    assert "sk-secret" not in OUTPUT.read_text()


async def test_a_bad_row_can_be_mended_and_rows_added():
    good = INPUT.read_text()
    await run(output=Path("clean.jsonl"))
    INPUT.write_text(good.replace('"p2"', "p2"))
    assert (await run()).failed == 1
    INPUT.write_text(good + '{"prompt": "more"}\n')
    summary = await run()
    assert (summary.earlier, summary.failed, (await run()).earlier) == (5, 0, 7)
    assert [line["text"] for line in written()[:6]] == [line["text"] for line in written(Path("clean.jsonl"))]

    INPUT.write_text(good.replace('"p2"', "p2"))  # which has the digest that the output was begun with
    with pytest.raises(fp.ConfigError, match="row 2, counting from 0, has a result"):
        await run()


async def test_cut_rows_are_counted_and_only_they_are_done_again():
    llm = toy(table({"": {"a": 0.5, "b": 0.5}, "b": {"b": 1}, "bb": {"b": 1}}))
    first = await run(llm, max_tokens=2)
    long_rows = sum(line["text"] == "bb" for line in written())
    assert 0 < long_rows < 6
    assert first.cut == (await run(llm, max_tokens=2)).cut == {"length": long_rows}
    with pytest.raises(fp.ConfigError, match="--redo-cut"):
        await run(llm)
    second = await run(llm, redo_cut=True)
    assert (second.earlier, second.cut, (await run(llm)).earlier) == (6 - long_rows, {}, 6)
    assert [line["text"] for line in written()].count("bbb") == long_rows


async def test_no_default_budget_cuts_the_reply_to_a_long_prompt():
    result = await toy(MODEL, draft_length=1).generate(token_ids=[0] * 200_000, strategy="xtc", max_tokens=40)
    assert (result.samples[0].finish_reason, result.usage.billed_tokens > 5_000_000) == ("length", True)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "Revoked"),
        (403, "No"),
        (404, "No such thing"),
        (400, "Invalid model"),
        (429, "insufficient_quota"),
    ],
)
async def test_a_refused_key_or_model_stops_the_run_which_then_resumes(serve, status, message):
    working = Simulated(MODEL)
    server, llm = await serve(
        lambda request: working(request) if len(server.bodies) <= 2 else error(status, message), **UNPROBED
    )
    with pytest.raises(fp.BackendError, match=f"{message}.* the same command resumes"):
        await run(llm, concurrency=1)
    assert ["error" in line for line in written()] == [False, False]
    assert len(server.bodies) <= 4
    server.handler = working
    summary = await run(llm)
    assert (summary.earlier, summary.failed, len(written())) == (2, 0, 6)


async def test_a_403_for_one_prompt_fails_only_its_row(serve):
    working = Simulated(MODEL)
    _, llm = await serve(
        lambda request: error(403, "Flagged") if "p1" in str(request.body) else working(request), **UNPROBED
    )
    assert (await run(llm)).failed == 1


async def test_a_cut_row_stands_until_it_has_been_done_again_even_under_its_own_limit(serve):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    INPUT.write_text(2 * (json.dumps({"body": body}) + "\n"))
    working = Simulated(ToyModel.script("a", "b"))
    server, llm = await serve(working, **UNPROBED)
    await run(llm)
    server.handler = lambda request: working(request) if len(server.bodies) == 3 else error(401, "Revoked")
    with pytest.raises(fp.BackendError, match="Revoked"):
        await run(llm, redo_cut=True, concurrency=1)
    assert [line["text"] for line in written()] == ["a", "a", "ab"]
    server.handler = working
    assert (await run(llm, redo_cut=True)).earlier == 1
    assert [line["text"] for line in written()] == ["ab", "ab"]
