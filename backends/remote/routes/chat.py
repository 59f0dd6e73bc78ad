"""OpenAI-style chat, where output goes back as the text of a final assistant message."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.faults import RetryableError
from forkpoint.backends.remote.routes.entries import text_only_step
from forkpoint.backends.remote.routes.parsed import chat_fields
from forkpoint.backends.remote.routes.route import Exchange, RenderedPrompt, refuse_token_ids
from forkpoint.backends.remote.routes.wire import OpenAIRoute, openai_fields, openai_stream
from forkpoint.backends.remote.turns import for_api
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.fidelity import Code
from forkpoint.core.request.prompt import PARTS, Message, Prompt
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.text.channels import state_after

_LONGEST_OPENING = 200  # characters; a model cannot be trusted to repeat more


class ChatRoute(OpenAIRoute):
    takes_n = True

    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        refuse_token_ids(prompt)
        if prompt.messages is None:
            raise CapabilityError(
                "The chat route takes no raw text. Send messages, or set dialect={'route': 'completions'}."
            )
        return RenderedPrompt(prompt, format=self.format_choice.without_template())

    def resumes_reasoning(self, context: RenderedPrompt) -> bool:
        return _prefill_thinks(context)

    def stream(self, exchange: Exchange) -> AsyncGenerator[list[Step], None]:
        dialect = exchange.dialect
        prompt = exchange.context.prompt
        url = f"{self.base}/chat/completions"
        messages = list(prompt.messages or ())
        body = chat_fields(exchange, requires_call=False)

        final = _final_message(exchange)
        echo = _EchoStripper(final["content"] if final else "", exchange)
        if final and not dialect.prefill:
            exchange.ledger.note("emulated_prefill")
            messages = _asking_for(final["content"], messages)
        elif final:
            if exchange.output:
                exchange.ledger.note("text_prefill")
            if echo.trimmed:
                exchange.ledger.note("trimmed_whitespace")
            # An empty assistant message makes some templates drop the assistant's header.
            if echo.sent or "reasoning_content" in final:
                messages.append({**final, "content": echo.sent, **dialect.prefill_message})
                body.update(dialect.prefill_body)
                url = self.root + dialect.prefill_path if dialect.prefill_path else url
        body.update(openai_fields(exchange, self.model, integer_logprobs=dialect.logprobs_as_integer))

        groups = openai_stream(self, url, {"messages": for_api(messages, dialect), **body}, exchange)
        return echo.stripped(groups) if echo.required or echo.trimmed else groups


class _EchoStripper:
    """Takes off the start of a reply what the output already has: an echo, or trimmed whitespace."""

    def __init__(self, prefill: str, exchange: Exchange) -> None:
        dialect = exchange.dialect
        self._exchange = exchange
        self.sent = prefill.rstrip() if dialect.trims_prefill or not dialect.prefill else prefill
        self.trimmed = prefill[len(self.sent) :].encode()
        # A model that is asked for an opening cannot be held to the spaces before it.
        repeated = self.sent.lstrip() if not dialect.prefill else self.sent if dialect.echoes_prefill else ""
        self.required = repeated.encode()
        self._started = False
        self._thinking = _prefill_thinks(exchange.context)

    async def stripped(self, groups: AsyncGenerator[list[Step], None]) -> AsyncGenerator[list[Step], None]:
        async with aclosing(groups):
            async for group in groups:
                rest = self._skip(group)
                if rest:
                    yield rest

    def _skip(self, group: list[Step]) -> list[Step]:
        if not (self.required or self.trimmed) or (group[0].channel == "reasoning" and not self._thinking):
            return group
        drafted = data = b"".join(step.draft.token.bytes for step in group if step.draft)
        if self.required:
            if not self._started and not self.required[:1].isspace():
                data = data.lstrip()
            self._started |= bool(data)
            shared = min(len(data), len(self.required))
            if data[:shared] != self.required[:shared] or (group[-1].draft and group[-1].draft.token.is_end):
                raise self._missing()
            data = data[shared:]
            self.required = self.required[shared:]
        # The model writes the trimmed whitespace again. Keeping it would add more at every request.
        while data and data[:1] == self.trimmed[:1]:
            data = data[1:]
            self.trimmed = self.trimmed[1:]
        if data or not drafted:
            self.trimmed = b""
        if data == drafted:
            return group
        why: Code = "trimmed_whitespace" if self._exchange.dialect.prefill else "emulated_prefill"
        return [text_only_step(Token(data), why, self._exchange, group[0].channel)] if data else []

    def _missing(self) -> BackendError:
        if not self._exchange.dialect.prefill:
            return RetryableError(
                f"The model did not open its reply with {self.sent!r}, as emulate_prefill asked."
            )
        return BackendError("The reply does not repeat the prefill. Set dialect={'echoes_prefill': False}.")


def _prefill_thinks(context: RenderedPrompt) -> bool:
    return state_after(context.format.thinking, None, context.prompt.prefill) == "reasoning"


def _final_message(exchange: Exchange) -> dict[str, str] | None:
    """The assistant message that holds the output so far."""
    prompt = exchange.context.prompt
    reasoning = exchange.output_text("reasoning")
    answer = exchange.output_text("answer")
    if _prefill_thinks(exchange.context):  # the block that it opened goes on in the same text
        closer = exchange.context.format.thinking.end_reasoning
        closing = closer if reasoning and answer and closer not in answer else ""
        return {"role": "assistant", "content": prompt.prefill + reasoning + closing + answer}
    if reasoning:
        return {"role": "assistant", "content": prompt.prefill + answer, "reasoning_content": reasoning}
    return {"role": "assistant", "content": prompt.prefill + answer} if prompt.prefill or answer else None


def _asking_for(opening: str, messages: list[Message]) -> list[Message]:
    if len(opening) > _LONGEST_OPENING:
        raise CapabilityError(
            f"emulate_prefill serves openings of up to {_LONGEST_OPENING} characters, not {len(opening)}. "
            "Shorten the prefill, or use an endpoint that has a real one."
        )
    if not opening.strip():
        return messages
    ask = (
        f"Begin your reply with exactly this text, without the quotes, and go on from it: “{opening.strip()}”"
    )
    if messages[-1]["role"] != "user" or PARTS in messages[-1]:
        return [*messages, {"role": "user", "content": ask}]
    return [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}\n\n{ask}"}]
