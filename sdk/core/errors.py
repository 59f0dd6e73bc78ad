"""The errors that Forkpoint raises.

ForkpointError
├── ConfigError          a setting, strategy, prompt or file is wrong
├── CapabilityError      the backend cannot do what was asked
└── BackendError         the server or the model failed
    └── ContextLengthError
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class ForkpointError(Exception):
    """Base of every error here."""

    partial: Any = None
    """A `Result` with what was generated before the error, if decoding had begun."""


class ConfigError(ForkpointError, ValueError):
    """A setting, strategy, prompt or file is wrong."""


class CapabilityError(ForkpointError):
    """The backend cannot do what was asked, or cannot do it exactly under `strict=True`."""

    @classmethod
    def invalid_reply(cls, fault: str) -> CapabilityError:
        return cls(
            f"The reply did not keep to the schema: {fault}. The error's `partial` has the reply. Ask again, "
            "state the rule in the prompt, or use a backend that can enforce it."
        )


class BackendError(ForkpointError):
    """The server or the model failed. `status` is the HTTP status, where there was one."""

    code = "backend_error"
    """The name of this kind of error in OpenAI's API."""

    def __init__(self, message: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.wait = wait
        """The least number of seconds until another attempt, if the server has said."""


class ContextLengthError(BackendError):
    """The prompt does not fit the model's context."""

    code = "context_length_exceeded"

    @classmethod
    def over(cls, prompt_tokens: int, context: int) -> ContextLengthError:
        return cls(
            f"The prompt has {prompt_tokens} tokens, which leaves no room in a context of {context}. "
            "Shorten the prompt, or use a larger context."
        )


class Closed(ForkpointError):
    def __str__(self) -> str:
        return "The client was closed. Make a new one, and keep it open until its calls return."


def nearest_name(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(str(name).strip().lower(), known, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def unknown_name_error(what: str, name: object, known: Iterable[str]) -> ConfigError:
    """The error for a name that does not exist, with the nearest one that does."""
    choices = sorted(known)
    nearest = nearest_name(name, choices)
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    return ConfigError(f"Unknown {what} {name!r}.{hint} {listing}")


def missing_extra(extra: str, purpose: str, cause: ImportError) -> ConfigError:
    return ConfigError(
        f"{purpose} needs the {extra!r} extra ({cause}). "
        f'Add it to this installation with: pip install "forkpoint[{extra}]"'
    )
