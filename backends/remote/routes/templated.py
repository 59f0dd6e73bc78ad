"""What the routes share that see a model's own text: finding its format, and rendering a prompt to it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from forkpoint.backends.formats.derive import ChatFormat, derive
from forkpoint.backends.formats.prompts import is_refusal, render_fitted, with_usable_tools
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.routes.route import RenderedPrompt, Route
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError, ForkpointError
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json, ReplyFormat


class TemplatedRoute(Route):
    @abstractmethod
    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        """Apply the chat template to the messages, without the prefill."""

    @abstractmethod
    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        """The prompt whose text is `kept`, which begins that of `start`, and then `added`."""

    @abstractmethod
    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        """For raw text or token ids, with the prefill."""

    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        chat = self.chat_format or ChatFormat()
        if self.hidden_markers:
            ledger.note("unknown_format", self.hidden_markers)
        given = prompt
        format = chat.model
        if self.constraints != "none":
            prompt, format = with_usable_tools(prompt, chat, ledger, has_parser=True)
        if prompt.messages is None:
            context = await self.untemplated(prompt)
        elif prompt.rendered_ids is not None and self.prefill == "ids":
            context = await self.untemplated(Prompt(token_ids=prompt.rendered_ids))
            context.prompt = prompt
        else:
            renderings = []

            async def render(fitted: Prompt) -> str:
                renderings.append(await self.render(fitted, dialect, ledger))
                return renderings[-1].text or ""

            text = await render_fitted(prompt, chat, render)
            context = await self.complete(renderings[-1], *format.thinking.join(text, prompt.prefill))
        if self.constraints == "none":
            context.prompt = given  # for calls, the server's chat route applies its own template
        context.format = format
        can_read_reply = format.calls is not None or prompt.format.choice == "none"
        context.is_raw = self.constraints != "none" and can_read_reply and not self.hidden_markers
        if prompt.messages is None and not (prompt.format.is_prose or context.is_raw):
            raise CapabilityError(
                "On this endpoint, calls and typed output come from the chat route, which takes no "
                "token ids. Send messages."
            )
        return context

    async def find_format(
        self,
        dialect: Dialect,
        control_tokens: Callable[[str], Awaitable[Collection[str]]],
        *,
        end_tokens: Collection[str] = (),
        has_dummy_space: bool,
    ) -> ChatFormat:
        """Derive it from trials of the server's template."""

        async def render(messages: Sequence[Message], tools: Sequence[Json]) -> str | None:
            trial = Prompt(messages, format=ReplyFormat(tools, "auto" if tools else "none"))
            try:
                return (await self.render(trial, dialect, Ledger())).text
            except ForkpointError as error:
                if not is_refusal(error):
                    raise
                return None

        self.chat_format = await derive(
            render, control_tokens, self.format_choice, end_tokens=end_tokens, has_dummy_space=has_dummy_space
        )
        return self.chat_format


def token_fields(chat: ChatFormat, dialect: Dialect) -> dict[str, Any]:
    """The dialect's fields that say what a token's name means."""
    usual = [name for name in dialect.end_tokens if name not in chat.markup]
    return {"end_tokens": tuple(dict.fromkeys([*chat.model.end_tokens, *usual])), "markup": chat.markup}
