"""What the routes share that see a model's own text: finding its format, and rendering a prompt to it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from forkpoint.backends.formats.derive import ChatFormat, derive
from forkpoint.backends.formats.prompts import is_refusal, render_fitted, with_usable_tools
from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.request import RenderedPrompt
from forkpoint.backends.remote.wire.route import Route
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError, ForkpointError
from forkpoint.core.request.prompt import Message, Prompt
from forkpoint.core.request.tools import Json, ReplyFormat

_UNLIKE = {"none": "default", "high": "low"}
"""An effort that a template which applies this one must render differently."""
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class TemplatedRoute(Route):
    _effort_trials: Mapping[str, str | None] = {}
    """What the template makes of a short conversation at each effort. None if it refuses the effort."""

    @abstractmethod
    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        """Apply the chat template to the messages, without the prefill."""

    @abstractmethod
    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        """The prompt whose text is `kept`, which begins that of `start`, and then `added`."""

    @abstractmethod
    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        """Render a prompt of raw text or token ids, with the prefill."""

    async def prepare(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        chat = self.chat_format or ChatFormat()
        if self.hidden_markers:
            ledger.note("unknown_format", self.hidden_markers)
        given = prompt
        format = chat.model
        prompt = await self._with_effort(prompt, dialect, ledger)
        if self.constraints != "none":
            prompt, format = with_usable_tools(prompt, chat, ledger, has_parser=True)
        if prompt.messages is None:
            rendered = await self.untemplated(prompt)
        elif prompt.rendered_ids is not None and self.prefill == "ids":
            rendered = await self.untemplated(Prompt(token_ids=prompt.rendered_ids))
            rendered = replace(rendered, prompt=prompt)
        else:
            renderings = []

            async def render(fitted: Prompt) -> str:
                renderings.append(await self.render(fitted, dialect, ledger))
                return renderings[-1].text or ""

            text = await render_fitted(prompt, chat, render)
            rendered = await self.complete(renderings[-1], *format.thinking.join(text, prompt.prefill))

        can_read_reply = format.calls is not None or prompt.format.choice == "none"
        is_raw = self.constraints != "none" and can_read_reply and not self.hidden_markers
        if prompt.messages is None and not (prompt.format.is_prose or is_raw):
            raise CapabilityError(
                "On this endpoint, calls and typed output come from the chat route, which takes no "
                "token ids. Send messages."
            )
        # Where the server's chat route makes the calls, it applies its own template.
        prompt = given if self.constraints == "none" else rendered.prompt
        return replace(rendered, prompt=prompt, format=format, is_raw=is_raw)

    async def _with_effort(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> Prompt:
        """Give `reasoning_effort` to the chat template, as a chat route does. Note it if it is ignored."""
        effort = prompt.extra_body.get("reasoning_effort")
        thinks = self.chat_format is not None and self.chat_format.model.thinks
        if effort is None or (effort == "none" and not thinks):
            return prompt
        asked = other = None
        if prompt.messages is not None and effort in _EFFORTS:
            asked = await self._try_effort(effort, dialect)
            other = await self._try_effort(_UNLIKE.get(effort, "high"), dialect)
        if asked is None or asked == other:
            ledger.note(
                "ignored_setting", f"No chat template applies the reasoning_effort {effort!r:.40} here."
            )
        if asked is None:
            return prompt
        return replace(prompt, chat_template_kwargs={**_switches(effort), **prompt.chat_template_kwargs})

    async def _try_effort(self, effort: str, dialect: Dialect) -> str | None:
        if effort not in self._effort_trials:
            trial = Prompt([{"role": "user", "content": "Hello"}], chat_template_kwargs=_switches(effort))
            text = await self._try_to_render(trial, dialect)
            self._effort_trials = {**self._effort_trials, effort: text}
        return self._effort_trials[effort]

    async def _try_to_render(self, trial: Prompt, dialect: Dialect) -> str | None:
        try:
            return (await self.render(trial, dialect, Ledger())).text
        except ForkpointError as error:
            if not is_refusal(error):
                raise
            return None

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
            return await self._try_to_render(trial, dialect)

        self.chat_format = await derive(
            render, control_tokens, self.format_choice, end_tokens=end_tokens, has_dummy_space=has_dummy_space
        )
        return self.chat_format


def _switches(effort: str) -> dict[str, Any]:
    if effort in ("none", "default"):
        return {"enable_thinking": effort == "default"}
    return {"enable_thinking": True, "reasoning_effort": effort}


def token_fields(chat: ChatFormat, dialect: Dialect) -> dict[str, Any]:
    """The dialect's fields that say what a token's name means."""
    usual = [name for name in dialect.end_tokens if name not in chat.markup]
    return {"end_tokens": tuple(dict.fromkeys([*chat.model.end_tokens, *usual])), "markup": chat.markup}
