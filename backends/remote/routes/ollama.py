"""Ollama's native raw route. Its chat route continues a prefill only if the model's template does."""

import re
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec

from forkpoint.backends.formats.history import with_parsed_arguments
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.chunks import CallDelta, Drafted
from forkpoint.backends.remote.routes.entries import Aligner, TokenNames
from forkpoint.backends.remote.routes.finishes import read_finish
from forkpoint.backends.remote.routes.route import ChatTurn, Exchange, RenderedPrompt, refuse_token_ids
from forkpoint.backends.remote.routes.templated import TemplatedRoute, token_fields
from forkpoint.backends.remote.routes.wire import CallParts, listed_entries
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import Message, Prompt, reasoning_of
from forkpoint.core.request.tools import Json
from forkpoint.core.sampling.step import Step

_DEFAULT_CONTEXT = 8192  # a model's full context can need more memory than the machine has
_CONTROL, _USER_DEFINED = 3, 4  # GGUF's types of token
# Later versions run llama.cpp's server, and have it show control tokens only to their own chat parsers.
_LAST_TO_SHOW_CONTROL_TOKENS = (0, 24)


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


class OllamaRoute(TemplatedRoute):
    constraints = "schema"

    _bos = ""
    """The token that the server puts before a text, if any."""

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        shown = await self.endpoint.call(
            f"{self.root}/api/show", _Shown, {"model": self.model, "verbose": True}
        )
        facts = {name.partition(".")[2]: value for name, value in shown.model_info.items()}
        chosen = re.search(r"^num_ctx\s+(\d+)", shown.parameters, re.MULTILINE)
        trained = facts.get("context_length") or _DEFAULT_CONTEXT
        context = int(chosen[1]) if chosen else min(trained, _DEFAULT_CONTEXT)

        pieces = facts.get("ggml.tokens") or []
        types = dict(zip(pieces, facts.get("ggml.token_type") or (), strict=False))
        is_sentencepiece = facts.get("ggml.model") == "llama"
        if pieces and facts.get("ggml.add_bos_token", is_sentencepiece):
            self._bos = pieces[facts.get("ggml.bos_token_id", 1)]

        async def control_tokens(_: str) -> Collection[str]:
            return [piece for piece, kind in types.items() if kind in (_CONTROL, _USER_DEFINED)]

        chat = await self.find_format(
            replace(dialect, context=context),
            control_tokens,
            end_tokens=re.findall(r'^stop\s+"(<.+>)"', shown.parameters, re.MULTILINE),
            has_dummy_space=is_sentencepiece and facts.get("ggml.add_space_prefix", True),
        )
        control = [piece for piece, kind in types.items() if kind == _CONTROL]
        if any(piece in chat.model.markup for piece in control) and await self._hides_control_tokens():
            self.hidden_markers = (
                "This Ollama may leave the model's control tokens out of raw text, so that thinking and "
                "calls go unseen. Set dialect={'route': 'chat'}, or serve the model with llama.cpp."
            )
        vocabulary = facts.get("vocab_size") or dialect.vocabulary
        return {"context": context, "vocabulary": vocabulary, **token_fields(chat, dialect)}

    async def _hides_control_tokens(self) -> bool:
        version = (await self.endpoint.call(f"{self.root}/api/version", dict[str, str]))["version"]
        return tuple(map(int, re.findall(r"\d+", version)[:2])) > _LAST_TO_SHOW_CONTROL_TOKENS

    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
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
        return RenderedPrompt(prompt, rendered.debug["rendered_template"])

    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        return RenderedPrompt(start.prompt, kept.removeprefix(self._bos) + added)

    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        refuse_token_ids(prompt)
        return await self.complete(RenderedPrompt(prompt), prompt.raw or "", prompt.prefill)

    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        if exchange.output:
            exchange.ledger.note("text_prefill")
        # With `think` left to its default, the server would take the thinking out of even a raw reply.
        body = {"prompt": f"{exchange.context.text}{exchange.written()}", "raw": True, "think": False}
        if exchange.schema is not None:
            body["format"] = exchange.schema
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
                entries = listed_entries(chunk.logprobs or (), TokenNames.of(dialect))
                if chunk.response in dialect.end_tokens:  # one that the server does not stop at
                    aligner.feed("", entries)
                    exchange.finish = "stop"
                    break
                for group in aligner.feed(chunk.response or message.content, entries, message.thinking):
                    yield group
                if message.tool_calls:
                    yield aligner.feed_calls(calls.read(message.tool_calls))
                if chunk.done_reason:
                    exchange.finish = read_finish(url, chunk.done_reason, exchange)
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
    fields: dict[str, Any] = {"messages": _native_messages(messages), "tools": tools}
    for name, value in prompt.chat_template_kwargs.items():
        if name == "enable_thinking":
            fields["think"] = value
        else:
            ledger.note("ignored_setting", f"Ollama's templates take no {name}, so it was left out.")
    return fields


def _native_messages(messages: Sequence[Message]) -> list[Message]:
    """It reads reasoning only as `thinking`, and a result's tool only as `tool_name`."""
    names: dict[object, str] = {}
    native: list[Message] = []
    for message in messages:
        fields: dict[str, Any] = {"thinking": reasoning_of(message)} if reasoning_of(message) else {}
        if message.get("tool_calls"):
            fields["tool_calls"] = [with_parsed_arguments(call) for call in message["tool_calls"]]
            names |= {call.get("id"): call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool":
            fields["tool_name"] = message.get("name") or names.get(message.get("tool_call_id"), "")
        native.append({**message, **fields})
    return native
