"""Any search, with any rules, on any backend."""

import asyncio
import re
from contextlib import AsyncExitStack

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.report import trace_page
from forkpoint.testing import END, ToyBackend, ToyModel
from tests.support.http_server import HttpServer
from tests.support.simulated import UNPROBED, Simulated
from tests.support.tiny_models import byte_tokenizer, tiny_model

pytestmark = pytest.mark.slow

PIECES = ["a", "b", " a", " b", "A b", "b ", ".", "é", "</think>", "</", "think>", END]
LOCAL = LocalBackend(tiny_model(), byte_tokenizer())

SEARCHES = [
    [],
    ["diverse"],
    ["tree"],
    *([{"name": name, "width": 3}] for name in ("vote", "best_of", "cot")),
    [{"name": "deepconf", "width": 4, "warmup": 2, "window": 2}],
    [{"name": "power", "width": 3, "block": 2}],
    [{"name": "smc", "width": 3, "block": 3, "score": len, "constraint": lambda text, _: "bb" not in text}],
]
RULES = [
    *("greedy", "entropy", "dynamic_temperature", "adaptive_temperature", "xtc", "dry", "typical"),
    {"name": "sample", "top_k": 2},
    {"name": "creative", "top_k_threshold_flat": 2},
    {"name": "replace", "find": "b a", "text": "a b"},
    {"name": "replace", "find": "a", "text": "é a", "count": 2},
    {"name": "think", "min_tokens": 3, "max_tokens": 5},
]
BANS = st.fixed_dictionaries(
    {
        "name": st.just("ban"),
        "phrases": st.lists(st.sampled_from(["a", "a b", "ba", "b b a", "é.", "ab"]), min_size=1, max_size=3),
        "whole_words": st.booleans(),
        "depth": st.integers(0, 2),
    }
)
OPTIONS = [
    {},
    {"stop": "b."},
    {"stop": ["ab", "bé"]},
    {"prefill": "<think>"},
    {"max_requests": 5},
    {"trace": True},
]


@settings(max_examples=400, phases=[Phase.generate])  # shrinking a failure takes minutes
@given(
    search=st.sampled_from(SEARCHES),
    rules=st.lists(st.sampled_from(RULES), max_size=3),
    ban=BANS,
    place=st.integers(0, 3),
    backend=st.sampled_from(["whole", "whole", "window", "unknown draft", "http", "local"]),
    options=st.sampled_from(OPTIONS),
    seed=st.integers(0, 10_000),
)
def test_it_ends_streams_its_result_and_keeps_the_ban(search, rules, ban, place, backend, options, seed):
    strategy, model = [*search, *rules[:place], ban, *rules[place:]], ToyModel.random(PIECES, seed)

    async def run():
        async with AsyncExitStack() as stack, asyncio.timeout(60):
            if backend == "http":
                llm = fp.connect(
                    (await stack.enter_async_context(HttpServer(Simulated(model)))).url, **UNPROBED
                )
            else:
                quirks = {"window": {"window": 4}, "unknown draft": {"reveals_sampling": False}}.get(
                    backend, {}
                )
                llm = fp.connect(LOCAL if backend == "local" else ToyBackend(model, **quirks))
            await stack.enter_async_context(llm)
            stream = llm.stream("x", strategy=strategy, n=2, max_tokens=10, seed=seed, **options)
            return [chunk async for chunk in stream], stream.result

    chunks, result = asyncio.run(run())
    assert len(result.samples) == 2
    assert "step_limit" not in result.fidelity.codes
    for index, sample in enumerate(result.samples):
        for field in ("text", "reasoning"):
            assert "".join(getattr(it, field) for it in chunks if it.index == index) == getattr(sample, field)
        for phrase in ban["phrases"]:
            edges = [r"\b" * (ban["whole_words"] and it.isalnum()) for it in (phrase[0], phrase[-1])]
            found = re.search(edges[0] + re.escape(phrase) + edges[1], sample.text, re.IGNORECASE)
            # No rule can take back text that a fork has made final.
            before_fork = "".join(token.text for token in sample.tokens[: sample.fork_position + 1])
            assert not found or (sample.parent is not None and found.end() <= len(before_fork))
            assert not found or "dead_end" in result.fidelity.codes
    if result.trace:
        assert trace_page(result).html.count("<b>Sample") == 2
