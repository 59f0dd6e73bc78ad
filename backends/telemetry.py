"""OpenTelemetry spans, by the conventions for generative AI.

Whoever listens has imported `opentelemetry.trace`. Until then nothing is loaded, and a span costs a look-up.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from forkpoint.core.contracts.backend import Backend
from forkpoint.core.request.options import Options
from forkpoint.core.request.prompt import Message, Prompt, reasoning_of
from forkpoint.core.results.result import Result

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_CAPTURE_TEXT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@contextmanager
def span(name: str, is_parent: bool = False) -> Iterator[Span | None]:
    """Open a span, if anything listens. Only a parent is made current, which a generator must not do."""
    if "opentelemetry.trace" not in sys.modules:
        yield None
        return
    from opentelemetry import context, trace

    started = trace.get_tracer("forkpoint").start_span(name, kind=trace.SpanKind.CLIENT)
    if not started.is_recording():
        yield None
        return
    token = context.attach(trace.set_span_in_context(started)) if is_parent else None
    try:
        yield started
    except Exception as error:  # only its type, since a message can quote the prompt
        started.set_attribute("error.type", type(error).__name__)
        started.set_status(trace.StatusCode.ERROR)
        raise
    finally:
        if token:
            context.detach(token)
        started.end()


def describe_call(call: Span, backend: Backend, prompt: Prompt, options: Options, strategy: str) -> None:
    model = backend.model
    server = urlsplit(backend.url)
    operation = "text_completion" if prompt.messages is None else "chat"
    call.update_name(f"{operation} {model}".strip())
    given = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "forkpoint",
        "gen_ai.request.model": model or None,
        "gen_ai.request.max_tokens": options.max_tokens,
        "gen_ai.request.seed": options.seed,
        "gen_ai.request.choice.count": options.n,
        "gen_ai.request.temperature": options.temperature,
        "gen_ai.request.top_p": options.top_p,
        "gen_ai.request.top_k": options.top_k,
        "gen_ai.output.type": "text" if prompt.format.schema is None else "json",
        "server.address": server.hostname,
        "server.port": server.port or {"http": 80, "https": 443}.get(server.scheme),
        "forkpoint.strategy": strategy,
    }
    call.set_attributes({name: value for name, value in given.items() if value is not None})
    if _captures_text():
        messages = prompt.messages or [{"role": "user", "content": prompt.raw or ""}]
        shown = [_message(message) for message in messages]
        call.set_attribute("gen_ai.input.messages", msgspec.json.encode(shown).decode())


def describe_result(call: Span, result: Result) -> None:
    usage = result.usage
    call.set_attributes(
        {
            "gen_ai.response.model": result.model,
            "gen_ai.response.finish_reasons": [sample.finish_reason for sample in result.samples],
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.billed_tokens - usage.prompt_tokens,
            "forkpoint.usage.requests": usage.requests,
            "forkpoint.usage.kept_tokens": usage.kept_tokens,
            "forkpoint.usage.discarded_tokens": usage.discarded_tokens,
            "forkpoint.usage.rewinds": usage.rewinds,
            "forkpoint.fidelity.exact": result.fidelity.exact,
            "forkpoint.fidelity.codes": list(result.fidelity.codes),
        }
    )
    if _captures_text():
        shown = [
            {**_message(sample.to_message()), "finish_reason": sample.finish_reason}
            for sample in result.samples
        ]
        call.set_attribute("gen_ai.output.messages", msgspec.json.encode(shown).decode())


def describe_request(request: Span, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> None:
    """Record a request's tokens. The conventions' own names would count each token twice in a trace."""
    request.set_attributes(
        {
            "forkpoint.request.input_tokens": prompt_tokens,
            "forkpoint.request.cached_tokens": cached_tokens,
            "forkpoint.request.output_tokens": output_tokens,
        }
    )


def _captures_text() -> bool:
    return os.environ.get(_CAPTURE_TEXT, "").lower() in ("true", "span_only", "span_and_event")


def _message(message: Message) -> dict[str, object]:
    parts: list[dict[str, object]] = []
    if reasoning := reasoning_of(message):
        parts.append({"type": "reasoning", "content": reasoning})
    if message["role"] == "tool":
        answered = message.get("tool_call_id")
        parts.append({"type": "tool_call_response", "id": answered, "response": message["content"]})
    elif message["content"]:
        parts.append({"type": "text", "content": message["content"]})
    for call in message.get("tool_calls") or ():
        parts.append({"type": "tool_call", "id": call.get("id"), **call["function"]})
    return {"role": message["role"], "parts": parts}
