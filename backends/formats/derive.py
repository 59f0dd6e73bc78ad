"""Finds out how a model writes its turns. Its name is never looked at.

A user's setting comes first. Then comes what the chat template does with trial conversations, and last
the family whose markers the vocabulary holds.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from forkpoint.backends.formats.families import END_TOKENS, FAMILIES, HERMES, Family
from forkpoint.backends.formats.history import HistoryStyle
from forkpoint.backends.formats.trials import (
    ARGUMENTS,
    ID_PATTERN,
    NAME,
    Render,
    Trials,
    run_trials,
    style_with_reasoning,
)
from forkpoint.core.errors import unknown_name_error
from forkpoint.core.formats.calls import CALL_ID, TAG, CallFormat, JsonArguments, markup_pattern
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.formats.thinking import THINK_TAGS, ThinkingFormat
from forkpoint.core.settings import Settings, Text

SUSPECT_TOKEN = re.compile(r"think|thought|reason|channel|(tool|function).?call", re.IGNORECASE)
"""A control token with such a name shapes a reply, so it must not pass unseen."""

KNOWN_MARKUP = "".join(
    family.calls.markup + (family.thinking or THINK_TAGS).markup + "".join(family.end_tokens)
    for family in FAMILIES.values()
) + "".join(END_TOKENS)


FormatSetting = Text | dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class FormatChoice(Settings):
    """The `format` setting: a family's name, or a mapping of an optional `name` and what to override."""

    name: Text | None = None
    thinking: tuple[Text, Text] | None = None
    """The markers that open and close it."""
    calls: Text | None = None
    """The family whose form of calls it has."""
    end_tokens: tuple[Text, ...] = ()
    """Besides those that are found."""

    @classmethod
    def title(cls) -> str:
        return "format"

    @classmethod
    def of(cls, setting: str | Mapping[str, Any] | None) -> Self:
        choice = cls.parse({"name": setting} if isinstance(setting, str) else setting or {})
        for name in (choice.name, choice.calls):
            _family(name)
        return choice

    def without_template(self) -> ModelFormat:
        """The format for a chat API, which splits the reply itself. Only inline thinking is read here."""
        family = _family(self.name)
        thinking = ThinkingFormat(*self.thinking) if self.thinking else family and family.thinking
        return ModelFormat(thinking or THINK_TAGS)


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """How a model writes, and what its template can be given."""

    model: ModelFormat = field(default_factory=ModelFormat)
    lists_tools: bool = True
    writes_calls: bool = True
    """Whether the template shows the calls of earlier turns."""
    writes_results: bool = True
    writes_parallel_calls: bool = True
    takes_comments: bool = True
    style: HistoryStyle = field(default_factory=HistoryStyle)

    @property
    def markup(self) -> str:
        """Holds every control token that must keep its text. Emulated tools may yet be needed."""
        return self.model.markup + HERMES.markup

    def describe(self) -> dict[str, str]:
        """The facts about the format that `forkpoint doctor` prints."""
        model = self.model
        thinking = model.thinking
        alike = [row for row in FAMILIES.values() if row.calls == model.calls]
        family = next((row for row in alike if _thinks_like(model, row)), alike[0] if alike else None)
        facts = {
            "format": family.name if family else "of no known family",
            "thinking": f"{thinking.opener} ... {thinking.closer}" if model.thinks else "no markers found",
            "tool calls": repr(model.calls.write(("NAME", {"KEY": "VALUE"})))
            if model.calls
            else "no form found",
            "end tokens": " ".join(model.end_tokens),
            "unread tokens": " ".join(model.unread_tokens),
        }
        return {name: fact for name, fact in facts.items() if fact}


async def derive(
    render: Render,
    control_tokens: Callable[[str], Awaitable[Collection[str]]],
    choice: FormatChoice,
    *,
    end_tokens: Collection[str] = (),
    has_dummy_space: bool = False,
    styles: Sequence[HistoryStyle] = (HistoryStyle(),),
) -> ChatFormat:
    """Find a model's format.

    Args:
        render: Applies the chat template.
        control_tokens: Gives the model's control tokens: at least those that occur in the text.
        choice: What the user has said.
        end_tokens: Those that the tokenizer or the server names.
        has_dummy_space: Whether the tokenizer puts a space before a text.
        styles: The shapes of history to try on the template.
    """
    trials = await run_trials(render, styles)
    tokens = set(await control_tokens(trials.text + KNOWN_MARKUP + "".join(choice.end_tokens)))

    family = _family(choice.name) or _family_shown(trials) or _family_in(tokens, trials)
    thinking = _thinking(choice, family, trials, tokens)
    ends = [*END_TOKENS, *trials.end_of_turn, *(family.end_tokens if family else ())]
    ends = [*choice.end_tokens, *end_tokens, *(end for end in ends if end in tokens)]
    calls_from = _family(choice.calls) or family
    calls = calls_from.calls if calls_from else _json_calls(trials, ends)

    model = ModelFormat(thinking or THINK_TAGS, thinking is not None, calls, has_dummy_space=has_dummy_space)
    markup = model.markup + HERMES.markup
    ends = [end for end in dict.fromkeys(ends) if end not in TAG.findall(markup)]
    suspects = {*filter(SUSPECT_TOKEN.search, tokens), *trials.around_thought}
    unread = sorted(token for token in suspects if token not in markup and token not in ends)
    return ChatFormat(
        model=replace(model, end_tokens=tuple(ends), unread_tokens=tuple(unread)),
        lists_tools=trials.lists_tools,
        writes_calls=trials.writes_calls,
        writes_results=trials.writes_results,
        writes_parallel_calls=trials.writes_parallel_calls,
        takes_comments=family is None or family.takes_comments,
        style=await style_with_reasoning(render, trials, thinking) if thinking else trials.style,
    )


def _family(name: str | None) -> Family | None:
    if name is not None and name.lower() not in FAMILIES:
        raise unknown_name_error("model family", name, FAMILIES)
    return FAMILIES[name.lower()] if name else None


def _family_shown(trials: Trials) -> Family | None:
    """The first whose calls the template writes, or whose headers it does."""
    for family in FAMILIES.values():
        thinking = family.thinking
        if thinking and thinking.has_headers and thinking.answer_header in trials.text:
            return family
        calls = family.calls
        call = calls.before + NAME + calls.between + calls.arguments.write(ARGUMENTS)
        if re.match(markup_pattern(call), trials.calls):
            return family
    return None


def _family_in(tokens: Collection[str], trials: Trials) -> Family | None:
    """The one family that the control tokens point to, for a template that shows no calls."""
    if trials.calls:
        return None
    own_thinking = [row for row in FAMILIES.values() if row.thinking and row.thinking != THINK_TAGS]
    found = [row for row in own_thinking if row.thinking and _has_tokens_of(row.thinking, tokens)]
    if found:
        return found[0] if len(found) == 1 else None
    for family in FAMILIES.values():
        calls = family.calls
        tags = TAG.findall(calls.before + calls.between + calls.after)
        # Many families have the tags of Hermes, in which tools are emulated anyway.
        if tags and tags[0] not in HERMES.markup and all(tag in tokens for tag in tags):
            return family
    return None


def _thinking(
    choice: FormatChoice, family: Family | None, trials: Trials, tokens: Collection[str]
) -> ThinkingFormat | None:
    if choice.thinking:
        return ThinkingFormat(*choice.thinking)
    if family and (choice.name or (family.thinking and family.thinking.has_headers)):
        return family.thinking

    own = [family.thinking] if family and family.thinking else []
    known = [
        *own,
        *(row.thinking for row in FAMILIES.values() if row.thinking and not row.thinking.has_headers),
    ]
    for thinking in known:
        if thinking.opener in trials.text or thinking.closer in trials.text:
            return thinking
    if trials.around_thought:
        opener, closer = trials.around_thought
        return ThinkingFormat(opener, closer) if closer.replace("/", "", 1) == opener else None
    return next((thinking for thinking in known if _has_tokens_of(thinking, tokens)), None)


def _has_tokens_of(thinking: ThinkingFormat, tokens: Collection[str]) -> bool:
    return all(tag in tokens for tag in TAG.findall(thinking.opener + thinking.closer))


def _json_calls(trials: Trials, end_tokens: Sequence[str]) -> CallFormat | None:
    """The markup around calls of no known family, provided that their arguments are JSON."""
    end = min((trials.calls.find(token) for token in end_tokens if token in trials.calls), default=None)
    if end is None:
        return None
    turn = re.sub(ID_PATTERN, CALL_ID, trials.calls[:end].strip())
    call = NAME + "(.*?)" + markup_pattern(JsonArguments().write(ARGUMENTS)).removeprefix(r"\s*")
    found = re.fullmatch(rf"(.+?){call}(?:(.+?){call})?(.*)", turn, re.DOTALL)
    if found is None or NAME in found[2] + found[5]:
        return None
    return CallFormat(before=found[1], between=found[2], after=found[5], joint=found[3])


def _thinks_like(model: ModelFormat, family: Family) -> bool:
    return family.thinking == (model.thinking if model.thinks else None)
