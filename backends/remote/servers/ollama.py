"""Ollama's native raw route. Its chat route continues a prefill only if the model's template does."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from forkpoint.backends.formats.history import with_parsed_arguments
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.http.errors import decode
from forkpoint.backends.remote.wire.aligner import Aligner
from forkpoint.backends.remote.wire.chunks import CallDelta, Drafted
from forkpoint.backends.remote.wire.entries import TokenNames
from forkpoint.backends.remote.wire.events import Event, Finish, Reader, Usage, read_finish
from forkpoint.backends.remote.wire.extra_body import ExtraFields
from forkpoint.backends.remote.wire.openai import CallParts, listed_entries
from forkpoint.backends.remote.wire.request import ChatTurn, DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Post, refuse_token_ids
from forkpoint.backends.remote.wire.templated import TemplatedRoute, token_fields
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import Message, Prompt, reasoning_of
from forkpoint.core.request.tools import Json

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
    extra_fields = ExtraFields(
        top="keep_alive",
        group="options",
        grouped="presence_penalty frequency_penalty typical_p num_keep num_batch num_gpu num_thread main_gpu "
        "use_mmap draft_num_predict",
    )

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
        for name in prompt.chat_template_kwargs.keys() - {"enable_thinking", "reasoning_effort"}:
            ledger.note("ignored_setting", f"Ollama's templates take no {name}, so it was left out.")
        body = {
            **self._common(dialect, {"num_predict": 1}),
            **_chat_fields(prompt, prompt.messages or (), prompt.shown_tools),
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

    def draft(self, request: DraftRequest) -> Post:
        # With `think` left to its default, the server would take the thinking out of even a raw reply.
        body = {"prompt": request.text(), "raw": True, "think": False}
        return self._post("generate", body, request.schema, request)

    def chat(self, turn: ChatTurn, request: DraftRequest) -> Post:
        """Natively, since its OpenAI route cannot set the context or the samplers."""
        body = _chat_fields(request.prompt, turn.messages, turn.fields.get("tools", ()))
        return self._post("chat", body, turn.schema, request)

    def _post(self, path: str, asked: dict[str, Any], schema: Json | None, request: DraftRequest) -> Post:
        dialect = request.dialect
        options = {
            **dialect.sampler_fields(request.sampling),
            "repeat_last_n": dialect.context,
            "num_predict": request.length,
            "seed": request.seed,
        }
        body = {
            **self._common(dialect, options),
            **asked,
            "stream": True,
            "logprobs": bool(request.ranks),
            "top_logprobs": request.ranks,
        }
        if schema is not None:
            body["format"] = schema
        return self.post(f"{self.root}/api/{path}", body, request, _Reader(request))

    def _common(self, dialect: Dialect, options: dict[str, Any]) -> dict[str, Any]:
        """Left to itself, Ollama drops the start of a long prompt without a word."""
        options = {**options, "num_ctx": dialect.context}
        return {"model": self.model, "options": options, "truncate": False, "shift": False}


class _Reader(Reader):
    def __init__(self, request: DraftRequest) -> None:
        self._names = TokenNames.of(request.dialect)
        self._aligner = Aligner(request)
        self._calls = CallParts()

    def feed(self, payload: bytes) -> list[Event]:
        chunk = decode(_CHUNK, payload)
        message = chunk.message
        entries = listed_entries(chunk.logprobs or (), self._names)
        events: list[Event] = []
        if chunk.response in self._names.end_tokens:  # the server does not stop at this one, so we do
            self._aligner.feed("", entries)
            events += [Finish("stop"), *self._aligner.close("stop")]
        else:
            events += self._aligner.feed(chunk.response or message.content, entries, message.thinking)
        if message.tool_calls:
            events.append(self._aligner.feed_calls(self._calls.read(message.tool_calls)))
        if chunk.done_reason:
            finish, notes = read_finish(chunk.done_reason)
            events += [Usage(chunk.prompt_eval_count), *notes, Finish(finish), *self._aligner.close(finish)]
        self.drafted = self._aligner.drafted
        return events


def _chat_fields(prompt: Prompt, messages: Sequence[Message], tools: Sequence[Json]) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": _native_messages(messages), "tools": tools}
    switches = prompt.chat_template_kwargs
    if switches.get("enable_thinking") is not False and "reasoning_effort" in switches:
        fields["think"] = switches["reasoning_effort"]
    elif "enable_thinking" in switches:
        fields["think"] = switches["enable_thinking"]
    return fields


def _native_messages(messages: Sequence[Message]) -> list[Message]:
    """Convert messages for Ollama, which reads reasoning as `thinking` and a result's tool as `tool_name`."""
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


ROUTE = OllamaRoute
