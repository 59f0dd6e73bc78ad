"""OpenAI-style chat, where output goes back as the text of a final assistant message."""

from __future__ import annotations

from dataclasses import replace

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.http.errors import RetryableError
from forkpoint.backends.remote.wire.entries import text_only_step
from forkpoint.backends.remote.wire.events import Steps
from forkpoint.backends.remote.wire.openai import OpenAIRoute, TextReader, openai_fields
from forkpoint.backends.remote.wire.reasoning_fields import for_api
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Post, chat_fields, refuse_token_ids
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.fidelity import NOTES, Code
from forkpoint.core.request.prompt import PARTS, Message, Prompt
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

    def resumes_reasoning(self, rendered: RenderedPrompt) -> bool:
        return _prefill_thinks(rendered)

    def draft(self, request: DraftRequest) -> Post:
        dialect = request.dialect
        url = f"{self.base}/chat/completions"
        messages = list(request.prompt.messages or ())
        body = chat_fields(request.prompt, dialect, requires_call=False)
        notes = []

        final = _final_message(request)
        echo = _EchoStripper(final["content"] if final else "", request)
        if final and not dialect.prefill:
            notes.append(NOTES["emulated_prefill"])
            messages = _asking_for(final["content"], messages)
        elif final:
            if echo.trimmed:
                notes.append(NOTES["trimmed_whitespace"])
            # An empty assistant message makes some templates drop the assistant's header.
            if echo.sent or "reasoning_content" in final:
                messages.append({**final, "content": echo.sent, **dialect.prefill_message})
                body.update(dialect.prefill_body)
                url = self.root + dialect.prefill_path if dialect.prefill_path else url
        body.update(openai_fields(request, self.model, integer_logprobs=dialect.logprobs_as_integer))

        post = self.post(
            url, {"messages": for_api(messages, dialect), **body}, request, TextReader(request), notes
        )
        return replace(post, strip=echo.strip) if echo.required or echo.trimmed else post


class _EchoStripper:
    """Takes off the start of a reply what the output already has: an echo, or trimmed whitespace."""

    def __init__(self, prefill: str, request: DraftRequest) -> None:
        dialect = request.dialect
        self._request = request
        self.sent = prefill.rstrip() if dialect.trims_prefill or not dialect.prefill else prefill
        self.trimmed = prefill[len(self.sent) :].encode()
        if not dialect.prefill:
            expected_echo = self.sent.lstrip()  # a model cannot be held to the spaces before an opening
        elif dialect.echoes_prefill:
            expected_echo = self.sent
        else:
            expected_echo = ""
        self.required = expected_echo.encode()
        self._started = False
        self._thinking = _prefill_thinks(request.rendered)

    def strip(self, group: Steps) -> Steps:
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
        why: Code = "trimmed_whitespace" if self._request.dialect.prefill else "emulated_prefill"
        return [text_only_step(Token(data), why, self._request, group[0].channel)] if data else []

    def _missing(self) -> BackendError:
        if not self._request.dialect.prefill:
            return RetryableError(
                f"The model did not open its reply with {self.sent!r}, as emulate_prefill asked."
            )
        return BackendError("The reply does not repeat the prefill. Set dialect={'echoes_prefill': False}.")


def _prefill_thinks(rendered: RenderedPrompt) -> bool:
    return state_after(rendered.format.thinking, None, rendered.prompt.prefill) == "reasoning"


def _final_message(request: DraftRequest) -> dict[str, str] | None:
    """The assistant message that holds the output so far."""
    prompt = request.prompt
    reasoning = request.output_text("reasoning")
    answer = request.output_text("answer")
    if _prefill_thinks(request.rendered):  # the block that it opened goes on in the same text
        closer = request.rendered.format.thinking.end_reasoning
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


ROUTE = ChatRoute
