"""The laws that every backend keeps. They need no particular model, only one that writes a few tokens."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import numpy as np

from forkpoint.client.client import Client
from forkpoint.core.contracts.backend import Ask, Backend, Cursor, Needs
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.distribution import Sampling
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token

_QUESTION = "Count from one to twenty in words, with commas between them."
_PREFILL = "One, two, three"
_LOGPROB_DRIFT = 0.3  # real servers' logprobs move with caching and batching


async def windows_are_sorted_logprobs(backend: Backend) -> None:
    async with _cursor(backend) as cursor:
        step = await cursor.peek(_window())
    _require(len(step.tokens) == len(step.logprobs) > 1, "a window lists several tokens, each with a logprob")
    _require(np.isfinite(step.logprobs).all() and (np.diff(step.logprobs) <= 0).all(), "logprobs fall")
    _require(step.probabilities.sum() < 1.001, "the listed probabilities sum to at most 1")
    _require(step.draft is None, "there is no draft unless one is asked for")


async def logprobs_do_not_depend_on_the_draft(backend: Backend) -> None:
    async with _cursor(backend) as plain, _cursor(backend) as cold:
        expected = await plain.peek(_window())
        step = await cold.peek(Ask(5, 4, Rng(0), Sampling(temperature=0.3, top_k=2)))
    _require(_alike(step, expected), "logprobs are raw, whatever the draft's temperature")


async def a_rewind_returns_to_the_same_window(backend: Backend) -> None:
    async with _cursor(backend) as cursor:
        first = await cursor.peek(_window())
        cursor.advance(_candidates(first)[1])
        await cursor.peek(_window())
        cursor.rewind(0)
        _require(_alike(await cursor.fetch(_window()), first), "a rewind forgets what came after it")


async def forks_are_independent(backend: Backend) -> None:
    async with _cursor(backend) as cursor, _cursor(backend) as alone:
        likeliest, other = _candidates(await cursor.peek(_window()))[:2]
        fork = cursor.fork()
        cursor.advance(other)
        await cursor.peek(_window())
        fork.advance(likeliest)
        alone.advance(likeliest)
        step = await fork.peek(_window())
        await fork.release()
        _require(_alike(step, await alone.peek(_window())), "a fork does not see its parent's later tokens")


async def a_draft_is_used_once(backend: Backend) -> None:
    ask = Ask(5, 4, Rng(0), Sampling(), binding=True)
    async with _cursor(backend) as cursor:
        _require((await cursor.peek(ask)).draft is not None, "a binding ask gets a draft")
        _require((await cursor.fork().peek(ask)).draft is None, "a fork gets the window without the draft")


async def output_is_continued_not_restarted(backend: Backend) -> None:
    ask = Ask(5, 3, Rng(0), Sampling(temperature=0))
    async with _cursor(backend) as straight, _cursor(backend) as resumed:
        step = await straight.peek(ask)
        token = step.draft.token if step.draft else step.tokens[0]
        straight.advance(token)
        resumed.advance(token)
        same = _alike(await resumed.peek(_window()), await straight.peek(ask))
    _require(same, "going on from a token gives the step that the backend's own draft reached")


async def inserted_text_keeps_its_bytes(backend: Backend) -> None:
    async with _cursor(backend) as cursor:
        for text in ("Wait", " ...", "\n\nnaïve 你好 😊"):
            spelled = b"".join(token.bytes for token in await cursor.tokenize(text))
            _require(spelled == text.encode(), f"the tokens of {text!r} spell it")


async def strategies_stream_what_they_return(backend: Backend) -> None:
    for strategy in ("sample", "greedy", "entropy", "creative", "diverse"):
        stream, texts = (
            Client(backend).stream(_QUESTION, strategy=strategy, n=2, max_tokens=8, seed=1),
            ["", ""],
        )
        async for chunk in stream:
            texts[chunk.index] += chunk.text
        samples = stream.result.samples
        _require(texts == [sample.text for sample in samples], f"{strategy}: the chunks join to the text")
        _require(all(0 < len(sample.tokens) <= 8 for sample in samples), f"{strategy}: max_tokens holds")
        joined = [
            "".join(token.text for token in sample.tokens if token.channel == "answer") for sample in samples
        ]
        _require(joined == texts, f"{strategy}: the tokens join to the text")


_CHECKS: tuple[Callable[[Backend], Awaitable[None]], ...] = (
    windows_are_sorted_logprobs,
    logprobs_do_not_depend_on_the_draft,
    a_rewind_returns_to_the_same_window,
    forks_are_independent,
    a_draft_is_used_once,
    output_is_continued_not_restarted,
    inserted_text_keeps_its_bytes,
    strategies_stream_what_they_return,
)


async def check_backend(backend: Backend) -> None:
    """Run every check on a backend that has logprobs and prefill. Raises `AssertionError` with the law."""
    for check in _CHECKS:
        await check(backend)


@asynccontextmanager
async def _cursor(backend: Backend) -> AsyncIterator[Cursor]:
    needs = Needs(ranks=5, prefill=True)
    offered = await backend.capabilities(needs)
    _require(not offered.lacks(needs), f"the backend has logprobs and prefill. {offered.advice}")
    cursor = await backend.open(Prompt([{"role": "user", "content": _QUESTION}], prefill=_PREFILL), Ledger())
    try:
        yield cursor
    finally:
        await cursor.release()


def _window() -> Ask:
    return Ask(5, 8, Rng(0))


def _candidates(step: Step) -> list[Token]:
    return [token for token in step.tokens if token.kind == "text" and token.resumable]


def _alike(step: Step, expected: Step) -> bool:
    pairs = [
        (step.logprob_of(token), logprob)
        for token, logprob in zip(expected.tokens[:2], expected.logprobs, strict=False)
    ]
    return bool(pairs) and all(got is not None and abs(got - want) < _LOGPROB_DRIFT for got, want in pairs)


def _require(holds: object, law: str) -> None:
    if not holds:
        raise AssertionError(f"The backend breaks a law: {law}")
