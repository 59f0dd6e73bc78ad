"""A few tiny requests that find out what a server really does. Many drop a feature with status 200.

Nothing here needs the model to obey an instruction, so the findings hold for the smallest ones.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.dialects.self_hosted import CONTINUE_FINAL_MESSAGE
from forkpoint.backends.remote.discovery.refusals import Corrections
from forkpoint.backends.remote.wire.chunks import Choice, read_chunk
from forkpoint.backends.remote.wire.events import Event, Finish, Reader
from forkpoint.backends.remote.wire.reply import Reply, StreamedReply
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Route
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, ConfigError
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.step import Step

_QUESTION = [{"role": "user", "content": "Name some days of the week."}]
# Any language model goes on with ", Friday", and none opens a new turn that way.
_PREFILL = "Monday, Tuesday, Wednesday, Thursday"
_CONTINUED = re.compile(r"[,.]|\s+(and|or|Friday)\b")
_LENGTH = 3  # too few tokens to write the prefill again, so a reply that holds it is an echo
_REASONING_LENGTH = 1024  # for a model that reasons before it answers
_MOST_STEPS = 64  # of an answer, since a server may ignore max_tokens
_COOLER = 0.5
_GREEDY = Sampling(temperature=0)
_USUAL_N = 128
_USUAL_CAPS = (20, 5)
_STATED_CAP = re.compile(r"(?:at most|<=|less than or equal to) (\d+)")
_SPACE_MARKS = ("\u0120", "\u2581")  # how vocabularies write a space: byte-level, and SentencePiece


@dataclass(frozen=True, slots=True)
class Findings:
    fields: dict[str, Any]
    """The fields of the dialect that the probe has settled."""
    reason: str = ""
    """Why the feature is missing, if it is."""


class _Refused(Exception):
    """The server turned the request down, which says that it lacks the feature."""


class _ChoiceRecorder(Reader):
    """Keeps the choices of a reply as they came."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []

    def feed(self, payload: bytes) -> list[Event]:
        self.choices += read_chunk(payload).choices or ()
        if len(self.choices) > 2 * _REASONING_LENGTH:
            raise _Refused("It ignores max_tokens.")
        return [Finish("stop")] if any(choice.finish_reason for choice in self.choices) else []


class Probe:
    """Asks as a call would: `template` has the fields, such as a reasoning effort, that its prompt adds."""

    def __init__(self, route: Route, dialect: Dialect, template: Prompt) -> None:
        self._route = route
        self._template = template
        self._claimed = dialect
        self._corrections = Corrections()
        self._length = _LENGTH

    @property
    def _dialect(self) -> Dialect:
        return self._corrections.over(self._claimed)

    async def prefill(self) -> Findings:
        """Is a prefill continued, is it echoed, and does its trailing whitespace survive?"""
        dialect = self._dialect
        # A gateway in front of vLLM or SGLang looks generic, and needs their flags.
        bodies = [dialect.prefill_body]
        if dialect.name == "generic":
            bodies.append(CONTINUE_FINAL_MESSAGE)
        reason = ""
        for body in bodies:
            trial = {"prefill_body": body, "echoes_prefill": False, "trims_prefill": False}
            try:
                steps, reply = await self._ask(_GREEDY, 0, _PREFILL, trial)
                has_continued = _CONTINUED.match(_text(steps).removeprefix(_PREFILL))
                if not has_continued and _only_reasoned(steps, reply):
                    self._length = _REASONING_LENGTH
                    steps, reply = await self._ask(_GREEDY, 0, _PREFILL, trial)
            except _Refused as refusal:
                reason = reason or f"It refused a prefill: {refusal}"
                continue
            text = _text(steps)
            if _only_reasoned(steps, reply) and not text and dialect.prefill_message:
                return self._found({})  # nothing speaks against the flag that its makers document
            # With room for more tokens, a new turn may list the same days.
            may_echo = dialect.echoes_prefill or max(self._length, dialect.least_max_tokens) == _LENGTH
            if not _CONTINUED.match(text.removeprefix(_PREFILL) if may_echo else text):
                reason = reason or "It takes a prefill for a finished turn, and starts a new one."
                continue
            trims = not await self._keeps_whitespace(trial, reply.usage.prompt_tokens)
            return self._found(trial | {"echoes_prefill": text.startswith(_PREFILL), "trims_prefill": trims})
        return self._found({"prefill": False}, reason)

    async def logprobs(self) -> Findings:
        """How many logprobs does it list, and do they come before or after its samplers?"""
        try:
            steps, reply = await self._ask_for_most()
            ranks = reply.request.ranks
            if not _widest(steps) and _only_reasoned(steps, reply):
                self._length = _REASONING_LENGTH
                steps, _ = await self._ask(NEUTRAL, ranks)
            streams = self._dialect.streams_logprobs and _widest(steps) > 0
            trial = {"streams_logprobs": streams}
            if self._dialect.streams_logprobs and not streams:  # as KoboldCpp and MLX have it
                steps, _ = await self._ask(NEUTRAL, ranks, trial=trial)
        except _Refused as refusal:
            with suppress(_Refused):  # such a model often reasons, and refuses a temperature too
                await self._ask(Sampling(temperature=_COOLER), 0)
            return self._found({"max_logprobs": 0}, f"It refused logprobs: {refusal}")

        widest = _widest(steps)
        if not widest:
            return self._found({"max_logprobs": 0}, "It answers without logprobs.")
        if not streams and any(map(_misnames_tokens, steps)):
            return self._found({"max_logprobs": 0}, "The tokens in its logprobs do not spell its reply.")
        # A list that holds all the mass may be short for that reason alone.
        is_capped = any(len(step.tokens) == widest and step.unlisted_mass > 0.01 for step in steps)
        listed = {"max_logprobs": widest if is_capped and widest < ranks - 1 else ranks}
        return self._found(trial | listed | await self._kind_of_logprobs(trial, ranks, steps[0]))

    async def choices(self) -> Findings:
        """Does `n` give choices that can be told apart, each with one finish reason at its end?"""
        try:
            _, reply = await self._ask(NEUTRAL, 0, n=2)
        except _Refused:
            return self._found({"max_n": 1})
        except BackendError as error:
            if error.status in (500, 501):
                return self._found({"max_n": 1})
            raise
        assert isinstance(reply.post.reader, _ChoiceRecorder)
        seen = reply.post.reader.choices
        by_index = [[choice for choice in seen if choice.index == index] for index in (0, 1)]
        is_honoured = sum(map(len, by_index)) == len(seen) and all(map(_finishes_once, by_index))
        return self._found({"max_n": _USUAL_N if is_honoured else 1})

    def _found(self, fields: Mapping[str, Any], reason: str = "") -> Findings:
        return Findings({**self._corrections.fields, **fields}, reason)

    async def _ask_for_most(self) -> tuple[list[Step], Reply]:
        """A reply with the most logprobs that the server accepts a request for."""
        ranks = self._dialect.max_logprobs
        while True:
            try:
                return await self._ask(NEUTRAL, ranks)
            except _Refused as refusal:
                stated = [int(cap) for cap in _STATED_CAP.findall(str(refusal))]
                lower = [cap for cap in (*stated, *_USUAL_CAPS) if 0 < cap < ranks]
                if not lower:
                    raise
                ranks = lower[0]

    async def _kind_of_logprobs(self, trial: Mapping[str, Any], ranks: int, neutral: Step) -> dict[str, Any]:
        """Halving the temperature doubles the gaps between logprobs, unless they are raw."""
        if self._length > _LENGTH:
            return {"logprobs": "processed"}  # two answers follow different reasoning, and cannot be compared
        try:
            steps, _ = await self._ask(Sampling(temperature=_COOLER), ranks, trial=trial)
        except _Refused:
            return {}
        if "temperature" not in self._dialect.samplers:
            return {}
        listed = min(len(neutral.tokens), len(steps[0].tokens)) if steps else 0
        if listed < 2:
            return {"logprobs": "processed"} if len(neutral.tokens) > 1 else {}
        gap, cooler_gap = (step.logprobs[0] - step.logprobs[listed - 1] for step in (neutral, steps[0]))
        if cooler_gap < 1.5 * gap:
            return {"logprobs": "raw"}
        return {"logprobs": "tempered" if self._dialect.logprobs == "tempered" else "processed"}

    async def _keeps_whitespace(self, trial: Mapping[str, Any], tokens_without: int | None) -> bool:
        try:
            _, reply = await self._ask(_GREEDY, 0, _PREFILL + "\n\n", trial)
        except _Refused:
            return False
        return bool(tokens_without and (reply.usage.prompt_tokens or 0) > tokens_without)

    async def _ask(
        self,
        sampling: Sampling,
        ranks: int,
        prefill: str = "",
        trial: Mapping[str, Any] | None = None,
        n: int = 1,
    ) -> tuple[list[Step], Reply]:
        """Ask for one reply, with the fields of `trial` replacing those of the dialect."""
        rendered = await self._render(prefill)
        while True:
            dialect = replace(self._dialect, **(trial or {}))
            request = DraftRequest(dialect, rendered, self._length, sampling, ranks, seed=1, n=n)
            try:
                if n > 1:  # some servers refuse `n` with a 500, and the call can do without it
                    return await self._read(request)
                return await self._route.endpoint.retrying(functools.partial(self._read, request))
            except BackendError as error:
                if not (error.status in (400, 422) or (error.status == 403 and "logprob" in str(error))):
                    raise
                if not self._corrections.learn(request, str(error)):
                    raise _Refused(str(error)) from None

    async def _read(self, request: DraftRequest) -> tuple[list[Step], Reply]:
        """Read a reply's steps. Once the model has room to reason, only the answer's steps count."""
        endpoint = self._route.endpoint
        post = self._route.draft(request)
        if request.n > 1:
            post = replace(post, reader=_ChoiceRecorder())
        steps: list[Step] = []
        await endpoint.rates.requests.acquire(1)
        async with endpoint.slot(), aclosing(StreamedReply(endpoint, request, post, Ledger())) as reply:
            while len(steps) <= _MOST_STEPS and reply.drafted <= 2 * _REASONING_LENGTH:
                group = await reply.next()
                if group is None:
                    break
                if self._length == _LENGTH or group[0].channel == "answer":
                    steps += group
        return steps, reply

    async def _render(self, prefill: str) -> RenderedPrompt:
        prompt = replace(self._template, prefill=prefill)
        try:
            rendered = await self._route.prepare(replace(prompt, messages=_QUESTION), self._dialect, Ledger())
        except (ConfigError, BackendError):  # a model without a chat template
            raw = replace(prompt, raw="Some days of the week:")
            rendered = await self._route.prepare(raw, self._dialect, Ledger())
        return replace(rendered, cache_key="forkpoint-probe")


def _text(steps: Sequence[Step]) -> str:
    return b"".join(step.draft.token.bytes for step in steps if step.draft).decode(errors="ignore")


def _finishes_once(choices: Sequence[Choice]) -> bool:
    return [index for index, choice in enumerate(choices) if choice.finish_reason] == [len(choices) - 1]


def _widest(steps: Sequence[Step]) -> int:
    return max((len(step.tokens) for step in steps), default=0)


def _only_reasoned(steps: Sequence[Step], reply: Reply) -> bool:
    """Whether all its tokens went to reasoning, shown or hidden. That proves nothing."""
    return (
        reply.finish is not None
        and reply.finish.reason == "length"
        and all(step.channel == "reasoning" for step in steps)
    )


def _misnames_tokens(step: Step) -> bool:
    """MLX lists tokens as its vocabulary writes them, and names another one than it drew."""
    if any(token.text.startswith(_SPACE_MARKS) for token in step.tokens):
        return True
    if step.draft is None or step.draft.rank is None:
        return False
    listed = step.tokens[step.draft.rank]
    return listed.resumable and listed.bytes.strip() != step.draft.token.bytes.strip()
