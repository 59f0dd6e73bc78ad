"""Rules that are handed to a real llama.cpp's own samplers still draw from their own distribution."""

from collections import Counter

import numpy as np
import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, Dry, DynamicTemperature, Sample, TopNSigma, Typical, Xtc
from forkpoint.testing import ToyBackend, ToyModel, distance, text_distribution
from tests.servers.test_llamacpp import post

DRAWS = 120
OPEN = "My favourite colour is"
REPEATED_LINES = "The red fox ran over the old bridge.\n" * 3
REPEATING = "one two three cat one two three dog one two three cat one two three"


@pytest.fixture
async def llm(llama_url):
    async with fp.connect(llama_url) as llm:
        yield llm


async def whole_distribution(url, text):
    """A toy model that has the server's probability for each of its tokens, named by id."""
    reply = await post(url, "/completion", prompt=text, n_predict=1, n_probs=1 << 20, temperature=0)
    listed = reply["completion_probabilities"][0]["top_logprobs"]
    newline = {entry["id"]: "\n" * (10 in entry["bytes"]) for entry in listed}
    table = {f"{entry['id']}{newline[entry['id']]}": np.exp(entry["logprob"]) for entry in listed}
    return ToyModel(lambda _: table)


def on_full_logits(step, strategy):
    """These rules toss no coin and keep no state, so they need no run."""
    distribution = step.distribution()
    for rule in strategy if isinstance(strategy, list) else [strategy]:
        distribution = rule.reshape(distribution, step, None)
    return {int(token.text): p for token, p in zip(step.tokens, distribution.probabilities, strict=True)}


def shares(ids):
    counts = Counter(ids)
    return {id: count / counts.total() for id, count in counts.items()}


def head(distribution, ids):
    """With all other tokens as one, since a long tail of rare ones would swamp any real difference."""
    listed = {id: distribution.get(id, 0.0) for id in ids}
    return {**listed, "rest": 1 - sum(listed.values())}


@pytest.mark.parametrize(
    ("strategy", "text"),
    [
        (Xtc(probability=1, threshold=0.03), OPEN),
        (Typical(mass=0.1), "The capital of France is"),
        (DynamicTemperature(min_temperature=0, max_temperature=0.4), OPEN),
        (TopNSigma(n=0.3), OPEN),
        ([Sample(top_k=4), Xtc(probability=1, threshold=0.2)], OPEN),
    ],
    ids=["xtc", "typical", "dynamic_temperature", "top_n_sigma", "xtc after top-k"],
)
async def test_the_first_token_follows_the_rule(llm, llama_url, strategy, text):
    step = (await whole_distribution(llama_url, text)).step()
    raw = on_full_logits(step, [])
    likeliest = list(raw)[:4]
    expected = head(on_full_logits(step, strategy), likeliest)
    result = await llm.generate(raw=text, strategy=strategy, n=DRAWS, max_tokens=1, seed=0, strict=True)
    found = head(shares(sample.tokens[0].id for sample in result.samples), likeliest)
    assert distance(found, expected) < 0.15 < distance(head(raw, likeliest), expected) - 0.05


async def test_xtc_spares_the_newline_that_the_servers_would_cut(llm, llama_url):
    text = "Shopping list:\n- milk\n- eggs\n- bread\n- butter\n- cheese"
    top = (await llm.generate(raw=text, max_tokens=1, top_logprobs=2)).samples[0].tokens[0].top_logprobs
    (newline, logprob), (_, second) = top
    assert newline.bytes == b"\n"
    rule = Xtc(probability=1, threshold=0.8 * float(np.exp(second)))
    result = await llm.generate(raw=text, strategy=rule, n=DRAWS, max_tokens=1, seed=0)
    share = sum(sample.text == "\n" for sample in result.samples) / DRAWS
    assert share == pytest.approx(np.exp(logprob), abs=0.1)


@pytest.mark.parametrize("prompt", [REPEATED_LINES, REPEATING], ids=["after a breaker", "within a repeat"])
async def test_dry_takes_the_same_tokens_as_when_it_is_verified(llm, llama_url, prompt):
    options = {"raw": prompt, "strategy": [Dry(multiplier=5), "greedy"], "max_tokens": 12}
    handed = await llm.generate(**options)
    async with fp.connect(llama_url, dialect={"own_samplers": False}) as verifying:
        verified = await verifying.generate(**options)
    assert handed.text == verified.text != (await llm.generate(**{**options, "strategy": "greedy"})).text


@pytest.mark.parametrize("name", ["typical", "dynamic_temperature", "top_n_sigma", "dry"])
async def test_it_takes_one_request_and_is_exact(llm, name):
    result = await llm.generate("Tell me a story.", strategy=name, max_tokens=24, seed=0, strict=True)
    assert result.usage.requests == 1
    assert result.usage.kept_tokens > 5


async def test_dynamic_temperature_keeps_its_behaviour_logprobs(llm):
    result = await llm.generate(
        raw=OPEN, strategy="dynamic_temperature", max_tokens=1, top_logprobs=20, seed=0
    )
    (token,) = result.samples[0].tokens
    listed = {str(candidate.id): np.exp(logprob) for candidate, logprob in token.top_logprobs}
    exact = await text_distribution(
        ToyBackend(ToyModel(lambda _: listed)), "dynamic_temperature", max_tokens=1
    )
    assert np.exp(token.behavior_logprob) == pytest.approx(exact[str(token.id),])


async def test_a_seed_ties_xtcs_coin_to_the_draws_and_that_is_noted(llm):
    options = {"raw": "1, 2, 3,", "strategy": "xtc", "max_tokens": 3}
    assert "shared_seed" in (await llm.generate(seed=0, **options)).fidelity.codes
    assert "shared_seed" not in (await llm.generate(**options)).fidelity.codes


async def test_a_ban_runs_on_top(llm):
    strategy = ["top_n_sigma", Ban(phrases=["Paris"])]
    result = await llm.generate("What is the capital of France?", strategy=strategy, max_tokens=12, seed=1)
    assert "Paris" not in result.text
    assert result.usage.requests <= 1 + 2 * result.usage.rewinds


async def test_a_subclass_that_reshapes_in_its_own_way_is_not_handed_over(llm):
    class Second(Typical):
        def reshape(self, distribution, step, run):
            return distribution.without_ranks([0]).top_k(1)

    result = await llm.generate(raw=OPEN, strategy=Second(), max_tokens=4, top_logprobs=2)
    assert all(token.id == token.top_logprobs[1][0].id for token in result.samples[0].tokens)


async def test_a_field_that_would_replace_the_chain_is_not_taken_for_exact(llm):
    result = await llm.generate(raw=OPEN, strategy="typical", max_tokens=2, extra_body={"mirostat": 2})
    assert not result.fidelity.exact
