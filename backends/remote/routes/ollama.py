"""Ollama's native raw route. Its chat route continues a prefill only if the model's template does."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from forkpoint.backends.calls import with_parsed_arguments
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.entries import Aligner
from forkpoint.backends.remote.routes.route import ChatTurn, Exchange, RenderedPrompt, Route, refuse_token_ids
from forkpoint.backends.remote.routes.wire import CallDelta, CallParts, Drafted, listed_entries, read_finish
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.step import Step

_DEFAULT_CONTEXT = 8192  # a model's full context can need more memory than the machine has


class _Shown(msgspec.Struct):
    parameters: str = ""
    model_info: dict[str, Any] = {}
    capabilities: list[str] = []


class _Rendered(msgspec.Struct):
    debug: dict[str, Any] = msgspec.field(name="_debug_info", default={})


class _Message(msgspec.Struct, frozen=True, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[CallDelta] | None = None


class _Chunk(msgspec.Struct, gc=False):
    response: str = ""
    message: _Message = _Message()
    logprobs: list[Drafted] | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class OllamaRoute(Route):
    _knows_tools = False

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        shown = await self.endpoint.call(f"{self.root}/api/show", _Shown, {"model": self.model})
        self._knows_tools = "tools" in shown.capabilities
        facts = {name.partition(".")[2]: value for name, value in shown.model_info.items()}
        chosen = re.search(r"^num_ctx\s+(\d+)", shown.parameters, re.MULTILINE)
        trained = facts.get("context_length") or _DEFAULT_CONTEXT
        return {
            "context": int(chosen[1]) if chosen else min(trained, _DEFAULT_CONTEXT),
            "vocabulary": facts.get("vocab_size") or dialect.vocabulary,
            "end_tokens": (
                *dialect.end_tokens,
                *re.findall(r'^stop\s+"(<.+>)"', shown.parameters, re.MULTILINE),
            ),
        }

    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        refuse_token_ids(prompt)
        if prompt.raw is not None:
            return RenderedPrompt(prompt, prompt.raw + prompt.prefill)
        body = {
            **self._common(dialect, {"num_predict": 1}),
            **_chat_fields(prompt, prompt.messages or (), prompt.shown_tools, ledger),
            "stream": False,
            "_debug_render_only": True,
        }
        rendered = await self.endpoint.call(f"{self.root}/api/chat", _Rendered, body)
        if "rendered_template" not in rendered.debug:
            raise CapabilityError(
                "This Ollama cannot show a rendered prompt. Upgrade it, or use dialect='generic'."
            )
        return RenderedPrompt(prompt, rendered.debug["rendered_template"] + prompt.prefill)

    async def knows_tools(self) -> bool:
        return self._knows_tools

    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        if exchange.output:
            exchange.ledger.note("text_prefill")
        body = {"prompt": f"{exchange.context.text}{exchange.output_text()}", "raw": True}
        return self._stream(f"{self.root}/api/generate", body, exchange)

    def chat(self, request: ChatTurn, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        """Natively, since its OpenAI route cannot set the context or the samplers."""
        prompt = exchange.context.prompt
        body = _chat_fields(prompt, request.messages, request.fields.get("tools", ()), exchange.ledger)
        if request.schema is not None:
            body["format"] = request.schema
        return self._stream(f"{self.root}/api/chat", body, exchange)

    async def _stream(
        self, url: str, asked: dict[str, Any], exchange: Exchange
    ) -> AsyncGenerator[list[Step], None]:
        dialect = exchange.dialect
        extra = exchange.context.prompt.extra_body
        if lacking := [name for name in ("logit_bias", "reasoning_effort", "verbosity") if name in extra]:
            raise CapabilityError(f"Ollama's own routes take no {' or '.join(lacking)}. Leave that out.")
        options = {
            **dialect.sampler_fields(exchange.sampling),
            "repeat_last_n": dialect.context,
            "presence_penalty": extra.get("presence_penalty", 0),
            "frequency_penalty": extra.get("frequency_penalty", 0),
            "num_predict": exchange.length,
            "seed": exchange.seed,
        }
        body = {
            **self._common(dialect, options),
            **asked,
            "stream": True,
            "logprobs": bool(exchange.ranks),
            "top_logprobs": exchange.ranks,
        }
        aligner = Aligner(exchange)
        calls = CallParts()
        async with aclosing(self.events(url, body, exchange)) as events:
            async for event in events:
                chunk = self.endpoint.chunk(url, _CHUNK, event)
                message = chunk.message
                entries = listed_entries(chunk.logprobs or (), dialect.end_tokens)
                for group in aligner.feed(chunk.response or message.content, entries, message.thinking):
                    yield group
                if message.tool_calls:
                    yield aligner.feed_calls(calls.read(message.tool_calls))
                if chunk.done_reason:
                    exchange.finish = read_finish(url, chunk.done_reason)
                    exchange.prompt_tokens = chunk.prompt_eval_count
        for group in aligner.close():
            yield group

    def _common(self, dialect: Dialect, options: dict[str, Any]) -> dict[str, Any]:
        """Left to itself, Ollama drops the start of a long prompt without a word."""
        options = {**options, "num_ctx": dialect.context}
        return {"model": self.model, "options": options, "truncate": False, "shift": False}


def _chat_fields(
    prompt: Prompt, messages: Sequence[Message], tools: Sequence[Json], ledger: Ledger
) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": with_parsed_arguments(messages), "tools": tools}
    for name, value in prompt.chat_template_kwargs.items():
        if name == "enable_thinking":
            fields["think"] = value
        else:
            ledger.note("ignored_setting", f"Ollama's templates take no {name}, so it was left out.")
    return fields
