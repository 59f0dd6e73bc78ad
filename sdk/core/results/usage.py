"""What a call cost, and why a sample ended."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal[
    "stop",  # end-of-text, a stop string, or a rule's Stop
    "tool_calls",
    "length",  # max_tokens, or a full context
    "budget",  # max_requests, max_billed_tokens, or the cap on steps
    "deadline",
    "content_filter",
    "rejected",  # cut before text that a rule objects to, such as a banned phrase, with no way round it
    "repetition",  # cut where it began to repeat itself
    "prompt_truncated",  # a placeholder, for a prompt over max_prompt_tokens
    "error",  # only in an error's `partial`
]


@dataclass(frozen=True, slots=True)
class Usage:
    requests: int = 0
    """Generation requests, retries included."""
    prompt_tokens: int = 0
    """Summed over requests, cached ones included."""
    cached_tokens: int = 0
    kept_tokens: int = 0
    discarded_tokens: int = 0
    """Drafted or drawn, and then rejected, rewound or pruned."""
    billed_tokens: int = 0
    """Prompt tokens and all that were generated, of which a prefix that samples share counts once."""
    rewinds: int = 0
    estimated: bool = False
    """True if the server left some prompt's length unreported, so that it was counted here."""

    def __str__(self) -> str:
        about = "~" if self.estimated else ""
        return (
            f"{counted(self.requests, 'request')}, {about}{self.prompt_tokens} prompt tokens "
            f"({self.cached_tokens} cached), {self.kept_tokens} kept, {self.discarded_tokens} discarded, "
            f"{counted(self.rewinds, 'rewind')}"
        )


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 request" or "2 requests"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
