"""What the engine does in a rule's place is what the rule's own hooks would do."""

import math
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import forkpoint as fp
from forkpoint.backends.local import LocalBackend, samplers, signals
from forkpoint.backends.local.job import Job, Seat
from forkpoint.client import specs
from forkpoint.core.grammars.vocabulary import Vocabulary
from forkpoint.core.sampling.samplers import samplers_of
from forkpoint.strategies import Ban, Constrain, Xtc
from tests.support.tiny_models import tiny_model

SIZE = 400
TAKE_A_FEW = {"name": "sample", "top_k": 3}
CHAINS = [
    [{"name": "xtc", "probability": 1, "threshold": 0.04}],
    ["typical"],
    [{"name": "typical", "mass": 0.3}],
    ["p_less"],
    ["top_n_sigma"],
    ["adaptive_temperature"],
    ["dynamic_temperature"],
    [{"name": "dynamic_temperature", "top_k": 0, "min_temperature": 0, "exponent": 2}],
    [TAKE_A_FEW, {"name": "dry", "allowed_length": 1}],
    [TAKE_A_FEW, {"name": "dry", "allowed_length": 1, "include_prompt": False, "breakers": ["a", "b"]}],
    [{"name": "dry", "multiplier": 0.01}, "greedy"],
    [{"name": "sample", "temperature": 2, "top_p": 0.9}, "top_n_sigma", "typical", "adaptive_temperature"],
    ["p_less", {"name": "sample", "repetition_penalty": 1.5, "min_p": 0.2}],
    [TAKE_A_FEW, "typical", {"name": "sample", "presence_penalty": 0.5, "frequency_penalty": 0.3}],
]


def tokenizer():
    """Every byte, and then pieces of two characters."""
    pairs = [first + second for first in '<Ċ"abc12{Ġth' for second in 'Ċ"abcdh123:}>']
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs][: SIZE - 1]
    inner = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


@pytest.fixture
async def llm(device):
    model = tiny_model(vocab_size=SIZE, eos_token_id=SIZE - 1).to(device)
    async with fp.connect(LocalBackend(model, tokenizer())) as client:
        yield client


@pytest.fixture
def widths(monkeypatch):
    """The width of each window that the engine makes."""
    seen = []
    step = signals.StepReader._step
    monkeypatch.setattr(
        signals.StepReader, "_step", lambda *args: seen.append(len(args[3].ids)) or step(*args)
    )
    return seen


class Replay(fp.Rule):
    """After the other rules, it notes the distribution that they left and then takes the given token."""

    def __init__(self, ids):
        object.__setattr__(self, "ids", ids)
        object.__setattr__(self, "seen", [])

    def reshape(self, distribution, step, run):
        by_id = np.zeros(SIZE)
        by_id[[token.id for token in step.tokens]] = distribution.probabilities
        self.seen.append(by_id)
        weights = np.array([float(token.id == self.ids[run.position]) for token in step.tokens])
        return fp.Distribution(step.tokens, weights)


async def assert_follows_hooks(llm, rules, result, prompt):
    """A trace keeps every rule in the client."""
    for record in result.to_experiences():
        ids = record.tokens.tolist()[record.prompt_length :]
        replay = Replay(ids)
        await llm.generate(token_ids=prompt, strategy=[*rules, replay], max_tokens=len(ids), trace=True)
        assert record.behavior_mask.all()
        for id, expected, logprob, mask in zip(
            ids, replay.seen, record.behavior_logprobs, record.sampling_mask, strict=True
        ):
            assert logprob == pytest.approx(math.log(expected[id]), abs=2e-3)
            support = set(range(SIZE)) if mask is None or isinstance(mask, fp.AllExcept) else set(mask)
            support -= set(mask.ids) if isinstance(mask, fp.AllExcept) else set()
            assert set(np.flatnonzero(expected > 1e-300)) <= support <= set(np.flatnonzero(expected))


@pytest.mark.parametrize("chain", CHAINS, ids=str)
async def test_each_chain_gives_the_distribution_of_its_rules(llm, widths, chain):
    prompt = [5, 9, 5, 9, 40]
    options = {"n": 3, "max_tokens": 40, "seed": 0, "strict": True, "sampling_mask": True}
    result = await llm.generate(token_ids=prompt, strategy=chain, **options)
    assert max(widths) <= 20
    await assert_follows_hooks(llm, chain, result, prompt)


def test_every_stage_is_in_a_chain():
    rules = [rule for chain in CHAINS for rule in specs.parse(chain).rules]
    chains = [samplers_of(rule.native) if rule.native else rule.server_samplers for rule in rules]
    assert {sampler.name for chain in chains for sampler in chain} == set(samplers._STAGES)


@pytest.mark.parametrize(("likeliest", "share"), [(b"a", 0.5 * 0.7), (b".\n", 0.5)])
def test_xtc_tosses_its_coin_unless_it_spares_a_line_end(likeliest, share):
    tokens = [fp.Token(data, id) for id, data in enumerate([likeliest, b"b", b"c"])]
    chain = Xtc(probability=0.3).server_samplers
    jobs = [Job(Seat(-1), [1], 1, sampling=fp.Sampling(), samplers=chain, seed=seed) for seed in range(4000)]
    logits = torch.tensor([0.5, 0.45, 0.05]).log().expand(len(jobs), -1)
    steps = signals.StepReader(tokens, logits.device).read(logits, torch.zeros(len(jobs), 4), jobs)
    assert np.mean([step.draft.token.id == 0 for step in steps]) == pytest.approx(share, abs=0.025)
    assert {step.draft.behavior_logprob is None for step in steps} == {likeliest == b"a"}


GRAMMARS = [
    Constrain(regex=r'abc[a-d1-3 ]{6,12}"[a-z]*'),
    Constrain(schema={"type": "object", "properties": {"ab": {"type": "string"}}, "required": ["ab"]}),
]


@pytest.mark.parametrize("format", [None, "qwen3"])
@pytest.mark.parametrize(
    "others", [["typical"], [TAKE_A_FEW, "p_less"], [TAKE_A_FEW, Ban(phrases=["zzz"]), "dry"]]
)
@pytest.mark.parametrize("grammar", GRAMMARS, ids=["regex", "schema"])
async def test_a_grammar_is_a_mask_beside_other_rules(widths, grammar, others, format, device):
    model = tiny_model(vocab_size=SIZE, eos_token_id=SIZE - 1).to(device)
    async with fp.connect(LocalBackend(model, tokenizer(), format=format)) as llm:
        options = {"n": 3, "max_tokens": 20, "seed": 1, "sampling_mask": True}
        result = await llm.generate(token_ids=[5, 9], strategy=[grammar, *others], **options)
        assert sum(width == SIZE for width in widths) <= (6 if format else 0)
        if not format:
            await assert_follows_hooks(llm, [grammar, *others], result, [5, 9])


class Compared(Constrain):
    """It reads the whole vocabulary, and holds the mask to what `exclude` says of each token."""

    def exclude(self, step, run):
        excluded = super().exclude(step, run)
        mask = self.allowed(Vocabulary(sorted(step.tokens, key=lambda token: token.id)), run)()
        assert set(np.flatnonzero(~mask)) == {token.id for token in excluded}
        return excluded


@pytest.mark.parametrize("prefill", ["", "<think>a", "<think>a</think>"])
@pytest.mark.parametrize("grammar", GRAMMARS, ids=["regex", "schema"])
async def test_the_mask_is_what_the_rule_excludes_around_thinking_too(grammar, prefill):
    model = tiny_model(vocab_size=SIZE, eos_token_id=SIZE - 1)
    async with fp.connect(LocalBackend(model, tokenizer(), format="qwen3")) as llm:
        rule = Compared(regex=grammar.regex, schema=grammar.schema)
        result = await llm.generate("x", prefill=prefill, strategy=rule, n=6, max_tokens=8, seed=0)
    assert result.usage.kept_tokens > 20


@pytest.mark.parametrize("other", ["entropy", "creative", "diverse", Ban(phrases=["a", "b", "1"])], ids=str)
async def test_a_rule_that_draws_in_the_client_gets_the_likeliest_allowed_tokens(llm, widths, other):
    rules = [Constrain(regex="[a-d1-3]( [a-d1-3]){5}"), other]
    options = {"token_ids": [5, 9], "n": 3, "max_tokens": 20, "seed": 0, "strict": other != "diverse"}
    result = await llm.generate(strategy=rules, **options)
    pattern = "[cd23]( [cd23]){5}" if isinstance(other, Ban) else rules[0].regex
    assert all(re.fullmatch(pattern, sample.text) for sample in result.samples)
    if other == "entropy":
        assert max(widths) < SIZE
        traced = await llm.generate(strategy=rules, trace=True, **options)
        assert [sample.text for sample in traced.samples] == [sample.text for sample in result.samples]


async def test_entropy_under_a_wide_mask_has_all_the_ranks_that_attention_asks_for(llm):
    rules = [Constrain(regex="[a-z0-9]{30}"), "entropy"]
    options = {"n": 2, "max_tokens": 10, "seed": 0, "sampling_mask": True, "strict": True}
    result = await llm.generate(token_ids=[5, 9], strategy=rules, **options)
    await assert_follows_hooks(llm, rules, result, [5, 9])


async def test_a_model_without_an_end_token_stops_where_its_grammar_does():
    endless = tokenizer()
    endless.eos_token = None
    async with fp.connect(LocalBackend(tiny_model(eos_token_id=None), endless)) as llm:
        result = await llm.generate(token_ids=[5], strategy=[Constrain(regex="[ab]{3}"), "typical"], seed=0)
    assert (len(result.text), result.samples[0].finish_reason) == (3, "stop")


async def test_a_users_correction_still_counts(llm):
    class OnlyFirst(fp.Rule):
        server_samplers = (fp.Sampler("top_k", {"top_k": 5}),)

        def reshape(self, distribution, step, run):
            return distribution.top_k(1)

        def correction(self, incoming, step, run):
            return "redraw"

    results = [
        await llm.generate(token_ids=[5], strategy=rule, max_tokens=12) for rule in (OnlyFirst(), "greedy")
    ]
    assert results[0].text == results[1].text
