"""vLLM's completions route, with token ids in and out."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from forkpoint.backends.remote.wire.chunks import Choice, Logprobs
from forkpoint.backends.remote.wire.events import Event, Finish, WeightVersion, read_finish
from forkpoint.backends.remote.wire.extra_body import ExtraFields
from forkpoint.backends.remote.wire.ids import IdSteps
from forkpoint.backends.remote.wire.openai import ChunkReader, keyed_entries, openai_fields
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.remote.wire.route import Post
from forkpoint.backends.remote.wire.tokenizing import TokenizingRoute
from forkpoint.backends.windows import Window, scored_tokens
from forkpoint.core.errors import BackendError
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.tokens import Token


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Echo(msgspec.Struct):
    choices: tuple[_Choice]


class VllmRoute(TokenizingRoute):
    tokenize_states_context = True
    extra_fields = ExtraFields(
        "logit_bias presence_penalty frequency_penalty min_tokens ignore_eos stop_token_ids bad_words "
        "allowed_token_ids response_format structured_outputs watermarking repetition_detection vllm_xargs "
        "thinking_token_budget truncate_prompt_tokens truncation_side kv_transfer_params stream_interval"
    )

    def draft(self, request: DraftRequest) -> Post:
        body = {
            **openai_fields(request, self.model, integer_logprobs=True),
            "prompt": request.ids(),
            "logprobs": request.ranks,
            # By text, tokens that look alike would collapse into one key.
            "return_tokens_as_token_ids": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **self.text_fields,
        }
        if request.grammar is not None:
            body["structured_outputs"] = {"grammar": request.grammar}
        elif request.schema is not None:
            described = {"name": "reply", "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return self.post(f"{self.base}/completions", body, request, _Reader(self, request))

    async def score(self, ids: Sequence[int], ranks: int) -> Sequence[Kept]:
        body = {"model": self.model, "prompt": ids, "echo": True, "logprobs": ranks, "max_tokens": 0}
        if ranks:
            body["return_tokens_as_token_ids"] = True
        reply = await self.endpoint.call_once(f"{self.base}/completions", _Echo, body)
        logprobs = reply.choices[0].logprobs
        tops = (logprobs.top_logprobs or []) if ranks else [None] * len(ids)
        windows: list[Window] = [
            [(self.named(name).id or 0, value) for name, value in (top or {}).items()] for top in tops
        ]
        return scored_tokens(ids, logprobs.token_logprobs[1 : len(ids)], windows[1 : len(ids)], self.token)

    def named(self, name: str) -> Token:
        id = name.removeprefix("token_id:")
        if not id.isdigit():
            raise _without_ids()
        return self.token(int(id))


class _Reader(ChunkReader):
    def __init__(self, route: VllmRoute, request: DraftRequest) -> None:
        self._route = route
        self._steps = IdSteps(request)

    def read_choice(self, choice: Choice) -> list[Event]:
        logprobs = choice.logprobs
        entries = keyed_entries(logprobs, self._route.named) if isinstance(logprobs, Logprobs) else []
        if choice.text and not (entries or self.drafted):
            raise _without_ids()
        self.drafted += len(entries)
        if not choice.finish_reason:
            return self._steps.feed(entries, choice.text or "", has_stopped=False)
        finish, notes = read_finish(choice.finish_reason)
        versions = [WeightVersion(str(span.version)) for span in choice.weight_versions or ()]
        return [
            *notes,
            *versions,
            Finish(finish),
            *self._steps.feed(entries, choice.text or "", finish == "stop"),
        ]


def _without_ids() -> BackendError:
    return BackendError("The server did not return token ids. Set dialect={'route': 'chat'}.")


ROUTE = VllmRoute
