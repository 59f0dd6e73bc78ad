"""The contract between strategies and backends."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError, CapabilityError
from forkpoint.core.fidelity import Note
from forkpoint.core.formats.model_format import ModelFormat
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.request.tools import ReplyFormat
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.distribution import SETTINGS, Sampling
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.masks import PendingMask
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Channel, Token, ids_of

if TYPE_CHECKING:
    from forkpoint.core.grammars.vocabulary import Vocabulary

Form = Literal[
    "prose",  # which the rules may steer
    "any",  # prose or tool calls, as the backend writes them
    "call",  # tool calls
    "typed",  # output to the prompt's schema
]

Fallback = Literal[
    "whole_reply",  # ask for the whole reply again
    "edit",  # put the rule's text in, and read on in the reply that the model is writing
    "cut",  # end the reply before the text that the rule objects to
    "auto",  # stream the reply; then "whole_reply" if nothing has been streamed yet, and otherwise "cut"
]

Enforces = Literal[
    "none",
    "schema",  # the common keywords of a JSON schema
    "regex",  # those, and a regular expression
    "all",  # whatever llguidance does
]

_WIDEST_REMEMBERED = 1024  # a window of all logits is cheaper to compute again than to hold


@dataclass(frozen=True, slots=True)
class Needs:
    """What a strategy asks of a backend."""

    ranks: int = 0
    """How many of the likeliest tokens it reads. A narrower window gets a fidelity note."""
    prefill: bool = False
    """Whether the backend must be able to continue from given output."""
    attention: bool = False
    """Whether the strategy reads attention signals. Without attention they are 0, with a note."""
    fallback: Fallback | None = None
    """What replaces the rewinds of a rule that only judges text, on a backend without prefill.

    Such a rule runs on every backend. It uses `ranks` only to exclude a token after a rewind.
    """
    tries: int = 16
    """How many whole replies to ask for, or how often to draw at one position, before giving up."""
    all_logits: bool = False
    """Whether the strategy must be refused on a backend that lists only some tokens."""
    window_is_optional: bool = False
    """Whether a rule that names `ranks` should also run, with a note, on a backend without logprobs."""

    def __or__(self, other: Needs) -> Needs:
        """What both require. The fields that describe a single rule go back to their defaults."""
        return Needs(
            ranks=max(self.ranks, other.ranks),
            prefill=self.prefill or other.prefill,
            attention=self.attention or other.attention,
            all_logits=self.all_logits or other.all_logits,
        )


@dataclass(frozen=True, slots=True)
class Capabilities:
    ranks: int = ALL
    """The widest window; 0 without logprobs."""
    prefill: Literal["ids", "text", "emulated", "none"] = "ids"
    """How the backend continues from given output. Emulation serves only for a short opening."""
    attention: bool = False
    settings: frozenset[str] = SETTINGS
    """The fields of `Sampling` that it can apply itself."""
    tools: bool = False
    """Whether the backend takes tools and response formats."""
    extra_body: bool = False
    """Whether the backend sends a request that `extra_body` can go into."""
    advice: str = ""
    """Why something is missing, and the fix where one is known."""
    media: bool = False
    """Whether the backend takes messages with images and other parts that are not text."""
    biases_tokens: bool = False
    """Whether the backend can bias against the texts of `Ask.avoid`, to keep them out of a reply."""
    enforces: Enforces = "none"
    """The kinds of constraint that the backend can be trusted to enforce on a whole reply."""
    runs_samplers: Callable[[Sequence[Sampler]], bool] | None = None
    """Says whether the backend can draw under a chain of samplers, in order and on its full logits."""
    masks_tokens: bool = False
    """Whether the backend applies the mask of `Ask.allowed`."""

    @property
    def resumes(self) -> bool:
        return self.prefill in ("ids", "text")

    def lacks(self, needs: Needs) -> list[str]:
        """The names of what is needed and missing."""
        missing = []
        if needs.all_logits and self.ranks < ALL:
            missing.append("full logits")
        elif needs.ranks and not self.ranks:
            missing.append("logprobs")
        if needs.prefill and not self.resumes:
            missing.append("prefill")
        return missing


@dataclass(frozen=True, slots=True, eq=False)
class Ask:
    """What the decode loop wants from the steps ahead."""

    ranks: int
    limit: int
    """The position past which it will not read."""
    rng: Rng
    sampling: Sampling | None = None
    """How to draft. None asks for the window alone."""
    binding: bool = False
    """If True, drafts are kept unverified, so they must follow `sampling` exactly. Otherwise it is a hint."""
    attention: bool = False
    watched: bool = False
    """Whether a rule or a stop string may cut a binding draft short."""
    form: Form = "prose"
    """What to write. Outside prose, every drafted token is kept until the reply ends or starts again."""
    avoid: tuple[str, ...] = ()
    """Texts that a rule would reject. Keeping a token that is one of them out of the draft spares tries."""
    may_share: bool = False
    """Whether no rule will drop the draft, so that it can share a request with those of other branches."""
    samplers: Sequence[Sampler] = ()
    """A chain that its `runs_samplers` has accepted, to draft under in place of `sampling`."""
    reads_windows: bool = True
    """Whether each window is read. If only a rewind reads one, the backend may leave it to `Step.decode`."""
    constraint: ReplyFormat | None = None
    """A grammar that a rule will hold the prose to. A backend may hold its first draft to it as well."""
    allowed: Callable[[Vocabulary], PendingMask] | None = None
    """Gives the mask of the ids that the rules allow next, and the draft must be drawn from those alone.

    The window must list the `ranks` likeliest of those too, after the `ranks` likeliest of all.
    """


class Node:
    """A position in the tree of outputs that a cursor and its forks have visited."""

    __slots__ = ("children", "step")

    def __init__(self) -> None:
        self.step: Step | None = None
        self.children: dict[Token, Node] = {}

    def child(self, token: Token) -> Node:
        node = self.children.get(token)
        if node is None:
            node = self.children[token] = Node()
        return node


class Cursor(ABC):
    """A position in a generation. A backend writes `fetch` and `tokenize`; the moves are shared.

    Windows are remembered across rewinds and forks. Drafts are not: each is seen at one visit by one
    cursor, or forks would be copies.
    """

    format: ModelFormat = ModelFormat()
    """How the model marks its thinking and its calls."""
    call_openers: tuple[bytes, ...] = ()
    """Text with which the model begins a tool call, where the backend shows that unparsed."""
    is_raw: bool = False
    """Whether every form of reply comes as the model's own tokens, and can go on from any of them.

    Calls are then parsed here, by `format`, and the model may think before a call or a schema binds it.
    """
    binds_calls: bool = True
    """Whether a call that the model chose is held to a grammar. If not, the model writes it freely."""
    calls_beside_schema: bool = False
    """Whether typed output may turn out to be a tool call instead. Most grammars rule that out."""
    context: int | None = None
    """How many tokens the prompt and the output may have together, if that is known."""
    weights: str | None = None
    """The name of the weights, on a backend whose weights can change."""
    drawn_notes: tuple[Note, ...] = ()
    """What a token misses if it is drawn from a window and not by the backend, such as a logit bias."""

    def __init__(self, prompt_text: str | None, prompt_ids: tuple[int, ...] | None) -> None:
        self.prompt_text = prompt_text
        """The prompt with the chat template and the prefill, if the backend knows that text."""
        self.prompt_ids = prompt_ids
        self.tokens: list[Token] = []
        self.channels: list[Channel] = []
        self.node = Node()
        """The present position in the tree of outputs."""
        self._path = [self.node]

    @abstractmethod
    async def fetch(self, ask: Ask) -> Step:
        """Get the next step from the model: at least `ask.ranks` of the likeliest tokens, if it can.

        A draft is optional for prose, and saves work: without one, the token is drawn from the window.
        Raise `Halt` if the model can go no further.
        """

    @abstractmethod
    async def tokenize(self, text: str) -> list[Token]:
        """Tokens whose bytes are exactly `text`."""

    def expect_draft(self, group: Hashable) -> None:  # noqa: B027
        """Hear that a first draft is about to be asked for. Cursors of one `group` will ask alike."""

    async def release(self) -> None:  # noqa: B027
        """Let go of streams and memory. The cursor stays usable."""

    @property
    def position(self) -> int:
        return len(self.tokens)

    @property
    def ids(self) -> list[int]:
        """The ids of the prompt and the output, for a backend whose tokens have them."""
        return [*(self.prompt_ids or ()), *ids_of(self.tokens)]

    @property
    def attachments(self) -> Mapping[str, Any]:
        """Fields that the provider has put on this turn, and wants back with it."""
        return {}

    def node_at(self, position: int) -> Node:
        return self._path[position]

    async def peek(self, ask: Ask) -> Step:
        """The next step: from memory and without a draft if this position has been seen."""
        node = self.node
        if node.step is not None:
            node.step = node.step.decoded()
            if self.can_reuse(node.step, ask):
                return node.step.without_draft()
        step = await self.fetch(ask)
        if step.decode or (0 < len(step.tokens) <= _WIDEST_REMEMBERED and not ask.allowed):
            node.step = step
        return step

    def remembered(self, step: Step) -> bool:
        """Whether `peek` gave this step from memory, which is why it has no draft."""
        return self.node.step is not None and self.node.step is not step

    def forget(self) -> None:
        """Drop the window remembered here, so that the next `peek` brings a new draft."""
        self.node.step = None

    def forget_between(self, start: int, stop: int) -> None:
        """Drop the windows at those positions, since nothing will return to them."""
        for node in self._path[start:stop]:
            node.step = None

    def can_reuse(self, step: Step, ask: Ask) -> bool:
        has_attention = step.attention is not None or not ask.attention
        return has_attention and not step.lacks(self.min_window(ask))

    def min_window(self, ask: Ask) -> int:
        """The narrowest remembered window that saves a request."""
        return ask.ranks

    def advance(self, token: Token, channel: Channel = "answer") -> None:
        self.tokens.append(token)
        self.channels.append(channel)
        self.node = self.node.child(token)
        self._path.append(self.node)

    def rewind(self, position: int) -> None:
        """Keep the first `position` tokens."""
        del self.tokens[position:]
        del self.channels[position:]
        del self._path[position + 1 :]
        self.node = self._path[-1]

    def fork(self) -> Self:
        """An independent cursor at the same position."""
        twin = copy.copy(self)
        twin.tokens = self.tokens.copy()
        twin.channels = self.channels.copy()
        twin._path = self._path.copy()
        return twin


class Backend(ABC):
    """A source of next-token windows and drafts. It knows nothing of strategies.

    Example:
        >>> import numpy as np
        >>> import forkpoint as fp
        >>> from forkpoint.backends import Backend, Cursor
        >>> class CoinCursor(Cursor):
        ...     async def fetch(self, ask):
        ...         return fp.Step([fp.Token(b"H"), fp.Token(b"T")], np.log([0.6, 0.4]), vocabulary=2)
        ...     async def tokenize(self, text):
        ...         return [fp.Token(bytes([byte])) for byte in text.encode()]
        >>> class Coin(Backend):
        ...     async def capabilities(self, needs):
        ...         return fp.Capabilities()
        ...     async def open(self, prompt, ledger):
        ...         return CoinCursor(prompt_text=None, prompt_ids=None)
        >>> with fp.connect_blocking(Coin()) as llm:
        ...     llm.generate("Toss.", strategy="greedy", max_tokens=3).text
        'HHH'
    """

    model: str = ""
    """The model's name; known at the latest once `capabilities` has answered."""
    weights_name: str | None = None
    """What the caller has named the model's present weights."""
    url: str = ""
    """The address of its server, if it has one. It holds no key."""

    @property
    def fault(self) -> BackendError | None:
        """The failure that it is retrying, for a call whose deadline passes meanwhile to name."""
        return None

    @abstractmethod
    async def capabilities(self, needs: Needs) -> Capabilities:
        """Return what the backend can do. Only the capabilities that `needs` names must be verified."""

    async def capabilities_for(self, prompt: Prompt, needs: Needs) -> Capabilities:
        """Return what the backend can do for this prompt, if tools or `extra_body` change that."""
        return await self.capabilities(needs)

    @abstractmethod
    async def open(self, prompt: Prompt, ledger: Ledger) -> Cursor:
        """A cursor just after the prompt and its prefill, which books its costs in `ledger`."""

    async def runs_calls(self) -> bool:
        """Whether the backend may be able to run a whole call, so that `delegate` is worth trying."""
        return False

    async def delegate(self, call: Mapping[str, Any], emit: Callable[[Chunk], None] | None) -> Result | None:
        """Have a whole call run beside the model, strategy and all. None leaves it to be run here."""
        return None

    async def score(self, token_ids: Sequence[int]) -> Sequence[float]:
        """The raw logprob of each token but the first, given those before it."""
        scored = await self.score_tokens(token_ids, ranks=0)
        return [kept.logprob for kept in scored if kept.logprob is not None]

    async def score_tokens(self, token_ids: Sequence[int], ranks: int) -> Sequence[Kept]:
        """Return each token with its raw logprob and its `ranks` top alternatives. The first has neither."""
        raise CapabilityError(
            "This backend cannot score given tokens. Use a local model, Tinker, vLLM or SGLang."
        )

    async def score_positions(
        self, token_ids: Sequence[int], positions: Sequence[int]
    ) -> tuple[list[Kept], Usage]:
        """Score the tokens at these positions as `score_tokens` does, and return the cost too."""
        scored = await self.score_tokens(token_ids, ranks=0)
        return [scored[position] for position in positions], Usage(requests=1, prompt_tokens=len(token_ids))

    def name_weights(self, name: str) -> None:
        """Calls that begin from now on carry this name, unless their cursor has its own."""
        self.weights_name = name

    async def ping(self) -> None:
        """Raise if it is down, as far as that can be told without paying for a token."""
        await self.capabilities(Needs())

    async def describe(self) -> dict[str, str]:
        """Facts about itself, for `forkpoint doctor`."""
        return {}

    async def aclose(self) -> None:  # noqa: B027
        """Free connections and memory."""
