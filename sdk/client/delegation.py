"""A call as plain data, for a backend that can run it beside the model."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from forkpoint.client import specs
from forkpoint.client.stream import Emit
from forkpoint.core.contracts.backend import Backend
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.request.options import BASE_VALUES, Options
from forkpoint.core.request.prompt import PARTS, Prompt
from forkpoint.core.results.result import Result
from forkpoint.core.search.generate import timed_out

_AS_THEY_ARE = (
    *BASE_VALUES,
    *("seed", "logprobs", "top_logprobs", "raw", "token_ids", "chat_template_kwargs"),
    *("max_prompt_tokens", "truncate_prompt", "tools", "tool_choice", "parallel_tool_calls"),
    *("max_requests", "max_billed_tokens"),
)
_LEAST_DEADLINE = 0.001  # seconds; a deadline must be positive


@dataclass(frozen=True, slots=True)
class DelegatedCall:
    prompt: Prompt
    parts: Sequence[specs.Part]
    options: Options
    has_length: bool
    """Whether the caller gave `max_tokens`. If not, that of the gateway's profile applies."""

    async def run(self, backend: Backend, ledger: Ledger, emit: Emit | None) -> Result | None:
        """The backend's result, or None if the call is to be run here. The backend gets the time left."""
        try:
            async with asyncio.timeout_at(ledger.deadline):
                if not await backend.runs_calls():
                    return None
        except TimeoutError:
            raise timed_out(backend, "was ready") from None
        call = self._as_data()
        if call and not ledger.seeded:
            call.pop("seed", None)
        if call and ledger.deadline is not None:
            call["deadline"] = max(ledger.deadline - asyncio.get_running_loop().time(), _LEAST_DEADLINE)
        result = None if call is None else await backend.delegate(call, emit)
        return replace(result, weights=backend.weights_name) if result and backend.weights_name else result

    def _as_data(self) -> dict[str, Any] | None:
        """The call as JSON data for a gateway. None if some part of the call cannot be sent as data."""
        prompt = self.prompt
        options = self.options
        # Another class of the same name, there or here, would be other code.
        if options.trace or options.extra_body or not all(map(specs.is_built_in, self.parts)):
            return None
        call = {name: getattr(options, name) for name in _AS_THEY_ARE}
        messages = [
            {**message, "content": message.get(PARTS, message["content"])}
            for message in prompt.messages or ()
        ]
        if messages and messages[-1]["role"] == "assistant":  # which would be taken for the prefill
            messages.append({"role": "assistant", "content": prompt.prefill})
        else:
            call["prefill"] = prompt.prefill
        call |= {
            "messages": messages,
            "max_tokens": options.max_tokens if self.has_length else None,
            "stop": options.stop or None,
            "response_format": prompt.format.response_format,
            "n": options.n or specs.parse(self.parts).search.default_n,
            "sampling_mask": options.sampling_mask or None,
            "strict": options.strict or None,
            # Without one, the gateway's own applies, as it does for any other client.
            "strategy": [{"name": part.name, **part.changed()} for part in self.parts] or None,
        }
        try:
            data: dict[str, Any] = msgspec.to_builtins(call)
        except TypeError:  # a setting is a function
            return None
        return {name: value for name, value in data.items() if value is not None}
