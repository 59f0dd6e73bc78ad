"""Characters of several tokens: steered token by token on routes of ids, and whole on the others."""

from collections import Counter

import pytest

from forkpoint.strategies import Ban, Constrain
from forkpoint.testing import END, ToyBackend, ToyModel, distance, text_distribution
from tests.support.id_server import IdServer
from tests.support.simulated import UNPROBED, Simulated

# 你 and 他 share their first byte, and 😀 and 😁 their first three.
ROWS = {
    b"": {"Hi": 1.0},
    b"Hi": {b" \xe4": 0.5, b" \xf0\x9f": 0.4, "!": 0.1},
    b"Hi \xe4": {b"\xbd\xa0": 0.7, b"\xbb": 0.3},
    b"Hi \xe4\xbb": {b"\x96": 1.0},
    b"Hi \xf0\x9f": {b"\x98": 1.0},
    b"Hi \xf0\x9f\x98": {b"\x80": 0.8, b"\x81": 0.2},
}
MODEL = ToyModel(lambda text: ROWS.get(text, {END: 1.0}))
PIECES = ["Hi", b" \xe4", b" \xf0\x9f", b"\xbd\xa0"]
SHARPENED = ["greedy", {"name": "sample", "temperature": 2}]


@pytest.fixture(params=["vllm", "sglang"])
async def on_ids(request, serve):
    return (await serve(IdServer(MODEL, request.param, PIECES), probe=False))[1]


@pytest.mark.parametrize(
    "strategy",
    [Ban(phrases="你", depth=0), Ban(patterns="😀", depth=0), [{"name": "sample", "temperature": 0.5}] * 2],
    ids=["a Chinese ban", "an emoji ban", "reshaping"],
)
async def test_on_ids_the_distribution_is_that_of_full_logits(on_ids, strategy):
    expected = await text_distribution(ToyBackend(MODEL), strategy)
    result = await on_ids.generate("x", strategy=strategy, n=150, seed=0, strict=True)
    shares = {(text,): count / 150 for text, count in Counter(it.text for it in result.samples).items()}
    assert shares.keys() <= expected.keys()
    assert distance(shares, expected) < 0.1


async def test_on_ids_every_part_has_its_bytes_and_its_logprob(on_ids):
    result = await on_ids.generate("x", strategy=SHARPENED, prefill="Hi", seed=0, strict=True)
    assert [token.bytes for token in result.samples[0].tokens] == [b" \xe4", b"\xbd\xa0", b""]
    assert result.to_experiences()[0].logprob_mask.all()


async def test_on_ids_a_constraint_can_reach_an_unlikely_character(on_ids):
    strategy = [Constrain(regex="Hi 😁"), Ban(phrases="never")]
    assert (await on_ids.generate("x", strategy=strategy, seed=0)).text == "Hi 😁"


@pytest.mark.parametrize("spelling", ["bytes", "replacement", "escape"])
async def test_on_a_chat_route_a_ban_leaves_the_text_before_it_whole(serve, spelling):
    _, llm = await serve(Simulated(MODEL, spelling=spelling), **UNPROBED)
    result = await llm.generate("x", strategy=Ban(patterns=r"[\u4e00-\u9fff]"), n=20, seed=0)
    assert {sample.text for sample in result.samples} == {"Hi 😀", "Hi 😁", "Hi!"}


@pytest.mark.parametrize("spelling", ["bytes", "replacement", "escape", "empty"])
async def test_a_rule_that_never_matches_changes_nothing(serve, spelling):
    _, llm = await serve(Simulated(MODEL, spelling=spelling), **UNPROBED)
    for seed in range(6):
        plain = await llm.generate("x", strategy="sample", seed=seed)
        guarded = await llm.generate("x", strategy=Ban(phrases="never"), seed=seed)
        assert (guarded.text, guarded.usage.requests) == (plain.text, 1)
