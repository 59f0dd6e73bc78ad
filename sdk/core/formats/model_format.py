"""All that is known of how one model writes a turn."""

from collections.abc import Iterable
from dataclasses import dataclass

from forkpoint.core.formats.calls import CallFormat
from forkpoint.core.formats.thinking import THINK_TAGS, ThinkingFormat


@dataclass(frozen=True, slots=True)
class ModelFormat:
    """The default is for a model of which nothing is known, such as one behind a chat API."""

    thinking: ThinkingFormat = THINK_TAGS
    thinks: bool = False
    """Whether the model is known to use the thinking markers. They are recognised in any case."""
    calls: CallFormat | None = None
    """How the model writes calls. It is None if the template has no form for calls that can be parsed."""
    end_tokens: tuple[str, ...] = ()
    has_dummy_space: bool = False
    """Whether its tokenizer puts a space before a text, and drops it on decoding, as SentencePiece does."""
    unread_tokens: tuple[str, ...] = ()
    """Control tokens that seem to mark thinking or calls, in a way that is not known."""

    def call_openers(self, tool_names: Iterable[str]) -> tuple[bytes, ...]:
        return self.calls.openers(tool_names) if self.calls else ()

    @property
    def markup(self) -> str:
        """Holds every control token that must keep its text, so that it can be found in a reply."""
        return self.thinking.markup + (self.calls.markup if self.calls else "") + "".join(self.unread_tokens)


def unread_marker_message(token: str) -> str:
    return f"The model wrote {token}, whose meaning is not known. Set `format` to say what it marks."
