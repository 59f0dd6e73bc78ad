"""Completions: raw text or token ids in, and text out."""

from __future__ import annotations

import codecs
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from forkpoint.backends.formats.infill import infill_prompt
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.errors import CapabilityError, ConfigError
from forkpoint.core.fidelity import Fidelity
from forkpoint.core.results import completion
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample, SampleToken, answer_tokens
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.search.search import together
from forkpoint.core.settings import Natural
from forkpoint.openai_api.request import take
from forkpoint.openai_api.routes.base import ApiRoute, event
from forkpoint.openai_api.routes.chat import ChatRoute


class _Body(msgspec.Struct):
    prompt: str | Annotated[list[str | Natural | list[Natural]], msgspec.Meta(min_length=1)]
    suffix: str = ""
    echo: bool = False
    logprobs: Natural | None = None
    max_tokens: int | None = None
    add_special_tokens: bool = True


class CompletionsRoute(ApiRoute):
    """The choices of all prompts are numbered through, n for each."""

    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        self._body, shared = take(document, _Body)
        body = self._body
        body.logprobs = msgspec.convert(shared.pop("n_probs", 0), Natural) or body.logprobs
        if body.max_tokens == 0 and not body.echo:
            raise ConfigError("max_tokens is 0, so there is nothing to return. Raise it, or set echo.")
        if body.echo and body.suffix:
            raise ConfigError("echo cannot go with suffix. Leave one out.")
        if not body.add_special_tokens and any(isinstance(it, str) for it in self._listed_prompts()):
            self.left_out.append("add_special_tokens")
        self._offsets: dict[int, int] = {}
        length = {} if body.max_tokens is None else {"max_tokens": body.max_tokens or 1}
        logprobs = {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs or 0}
        return {**shared, "messages": [], **length, **logprobs}

    def _listed_prompts(self) -> Sequence[Any]:
        given = self._body.prompt
        is_one = isinstance(given, str) or isinstance(given[0], int)
        return [given] if is_one else given

    async def prompts(self, backend: Backend) -> list[dict[str, Any]]:
        prompts = self._listed_prompts()
        suffix = self._body.suffix
        if suffix and not (len(prompts) == 1 and isinstance(prompts[0], str)):
            raise ConfigError("suffix needs one prompt, as text.")
        if suffix:
            return [{"raw": await infill_prompt(backend, prompts[0], suffix)}]
        self.limits.require("n", len(prompts), "The number of prompts")
        return [{"raw" if isinstance(prompt, str) else "token_ids": prompt} for prompt in prompts]

    @property
    def streams_chunks(self) -> bool:
        return not self._body.echo

    async def fetch_more(self, results: Sequence[Result], backend: Backend) -> None:
        self._echoes = await together(self._scored_prompt(result, backend) for result in results)

    def whole(self, results: Sequence[Result]) -> dict[str, Any]:
        choices: list[dict[str, Any]] = []
        for result, echoed in zip(results, self._echoes, strict=True):
            for sample in result.samples:
                index = len(choices)
                ids = self.prompt_field(result.prompt_ids) | self.remaining_ids(index, sample, result)
                choices.append(self._whole_choice(index, sample, result, echoed) | ids)
        joined = _joined(results)
        if self._body.max_tokens == 0:
            joined = dataclasses.replace(joined, usage=dataclasses.replace(joined.usage, kept_tokens=0))
        usage = completion.usage(joined.prompt_length, joined.usage)
        return {**_heading(joined.model), "choices": choices, "usage": usage, **self.extra_field(joined)}

    def opening(self, model: str, prompt_ids: Sequence[int] | None) -> bytes:
        self.prompt_field(prompt_ids)  # to refuse a backend without ids before the stream begins
        self._heading = _heading(model)
        return b""

    def of(self, chunk: Chunk, call: int) -> bytes:
        index = call * self.fields.n + chunk.index
        tokens = () if self.fields.return_token_ids else chunk.tokens
        choice = self._choice(index, chunk.text, chunk.reasoning, tokens, finish_reason=None)
        choice |= self.streamed_ids(index, chunk)
        if chunk.prompt_ids is not None:
            choice |= self.prompt_field(chunk.prompt_ids)
        return event({**self._heading, "choices": [choice]})

    def closing(self, results: Sequence[Result]) -> bytes:
        finishes: list[dict[str, Any]] = []
        for result in results:
            for sample in result.samples:
                index = len(finishes)
                tokens = sample.tokens if self.fields.return_token_ids else _instead_of_answer(sample)
                choice = self._choice(
                    index, self.stop_text(sample), "", tokens, completion.finish_reason(sample)
                )
                if not (sample.text or sample.reasoning):  # it has had no chunk
                    choice |= self.prompt_field(result.prompt_ids)
                finishes.append(
                    {**self._heading, "choices": [choice | self.remaining_ids(index, sample, result)]}
                )
        return self.last_events(finishes, _joined(results))

    async def _scored_prompt(self, result: Result, backend: Backend) -> list[SampleToken]:
        if not self._body.echo or self._body.logprobs is None:
            return []
        if not result.prompt_ids:
            raise CapabilityError("echo with logprobs needs a backend that has token ids. Leave one out.")
        # One token has nothing to be scored by, so another follows it.
        ids = result.prompt_ids if len(result.prompt_ids) > 1 else result.prompt_ids * 2
        scored = await backend.score_tokens(ids, self._body.logprobs)
        return _with_texts(scored[: len(result.prompt_ids)])

    def _whole_choice(
        self, index: int, sample: Sample, result: Result, echoed: Sequence[SampleToken]
    ) -> dict[str, Any]:
        prompt = (result.prompt_text or "") if self._body.echo else ""
        if self._body.max_tokens == 0:
            return self._choice(index, prompt, "", echoed, "length")
        written = answer_tokens(sample.tokens) or _instead_of_answer(sample)
        tokens = [*echoed, *(sample.tokens if self.fields.return_token_ids else written)]
        finish_reason = completion.finish_reason(sample)
        return self._choice(
            index, prompt + sample.text + self.stop_text(sample), sample.reasoning, tokens, finish_reason
        )

    def _choice(
        self, index: int, text: str, reasoning: str, tokens: Sequence[SampleToken], finish_reason: str | None
    ) -> dict[str, Any]:
        has_logprobs = tokens and self._body.logprobs is not None
        logprobs = self._logprobs(index, tokens) if has_logprobs else None
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**choice, "reasoning_content": reasoning} if reasoning else choice

    def _logprobs(self, index: int, tokens: Sequence[SampleToken]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_top(token, self._body.logprobs or 0) for token in tokens],
            "text_offset": offsets,
        }


class InfillRoute(ChatRoute):
    """Mistral's route to fill in the middle, which answers in the shape of a chat."""

    def translate(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        self._gap, shared = take(document, _Gap)
        return {**shared, "messages": []}

    async def prompts(self, backend: Backend) -> list[dict[str, Any]]:
        gap = self._gap
        return [{"raw": await infill_prompt(backend, gap.prompt, gap.suffix) if gap.suffix else gap.prompt}]


class _Gap(msgspec.Struct):
    prompt: str
    suffix: str = ""


def _instead_of_answer(sample: Sample) -> Sequence[SampleToken]:
    """A scorer takes the last entry for the one token that it asked for, even if that has no text."""
    return () if answer_tokens(sample.tokens) else sample.tokens[:1]


def _heading(model: str) -> dict[str, Any]:
    heading = completion.heading("text_completion", model)
    return {**heading, "id": heading["id"].removeprefix("chat")}


def _top(token: SampleToken, ranks: int) -> dict[str, float] | None:
    """The top logprobs by text, with the token itself. If two tokens look alike, the likelier is kept."""
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for listed, logprob in token.top_logprobs[:ranks]:
        top.setdefault(completion.name_of(listed), logprob)
    if token.logprob not in top.values():
        top.setdefault(token.text, token.logprob)
    return top


def _with_texts(scored: Iterable[Kept]) -> list[SampleToken]:
    """A character belongs to the token that completes it."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    return [
        SampleToken(
            text=decoder.decode(kept.token.bytes),
            bytes=kept.token.bytes,
            id=kept.token.id,
            logprob=kept.logprob,
            behavior_logprob=None,
            origin=kept.origin,
            channel=kept.channel,
            labels={},
            top_logprobs=kept.top_logprobs,
        )
        for kept in scored
    ]


def _joined(results: Sequence[Result]) -> Result:
    """The results of several prompts, as one."""
    if len(results) == 1:
        return results[0]
    counts = zip(*(dataclasses.astuple(result.usage) for result in results), strict=True)
    usage = Usage(*map(sum, counts))  # type: ignore[arg-type]
    notes = tuple(dict.fromkeys(note for result in results for note in result.fidelity.notes))
    lost_mass = sum(result.fidelity.lost_mass for result in results) / len(results)
    return Result(
        samples=tuple(sample for result in results for sample in result.samples),
        usage=dataclasses.replace(usage, estimated=bool(usage.estimated)),
        fidelity=Fidelity(not notes, notes, lost_mass),
        model=results[0].model,
        prompt_length=sum(result.prompt_length for result in results),
    )
