"""Rules: decisions about one step, made synchronously and without I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple

import numpy as np

from forkpoint.core.contracts.backend import Needs
from forkpoint.core.contracts.run import Force, Rewind, Run, State, Stop, Wait
from forkpoint.core.contracts.where import checked_where
from forkpoint.core.request.prompt import Message
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.masks import PendingMask
from forkpoint.core.sampling.samplers import Correction, Sampler
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.settings import Settings

if TYPE_CHECKING:
    from forkpoint.core.grammars.vocabulary import Vocabulary

HOOKS = ("exclude", "force", "reshape", "review", "ending", "rewound", "reach")
STEP_HOOKS = frozenset({"exclude", "force", "reshape"})
"""The hooks that decide the next token."""
TEXT_HOOKS = frozenset({"review", "ending"})
"""The hooks that judge the tokens so far."""

Judges = Literal["strings", "calls", "replies", "format"]
"""What a rule is shown of tool calls and typed output: each string, each call, or the whole text.

A rule that judges the "format" only holds them to their grammar.
"""


class RefusedCall(NamedTuple):
    """A call that must not open the next turn."""

    name: str
    arguments: Any
    """The call's arguments, in the form that `arguments_value` gives."""
    reason: str
    tries: int


def default_needs(hooks: frozenset[str]) -> Needs:
    """The needs of a rule that declares none. They cover whatever these hooks could read or do."""
    if hooks & {"exclude", "reshape"}:
        return Needs(ranks=ALL, prefill=True)
    if "force" in hooks:
        return Needs(ranks=ALL, prefill=True, window_is_optional=True)
    if "reach" in hooks:
        return Needs(prefill=True)
    if hooks & TEXT_HOOKS:
        return Needs(prefill=True, fallback="auto")  # the rule may rewind, or may only stop
    return Needs()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Rule(Settings, Generic[State]):
    """Immutable configuration with hooks. Subclass it as a frozen dataclass and override what you need.

    At each step the hooks run in the order in which they stand here. Whatever changes during a
    generation belongs in `run.state`, so that one rule serves any number of calls at once.

    Example:
        >>> from dataclasses import dataclass
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> @dataclass(frozen=True)
        ... class NoDigits(fp.Rule[None]):
        ...     def exclude(self, step, run):
        ...         return [token for token in step.tokens if token.text.isdigit()]
        >>> with fp.connect_blocking(ToyBackend(ToyModel(lambda text: {"7": 0.9, "a": 0.1}))) as llm:
        ...     llm.generate("x", strategy=NoDigits(), max_tokens=3).text
        'aaa'
    """

    name: ClassVar[str] = ""
    reads_text: ClassVar[bool] = True
    """Whether `review` or `ending` judges `run.text`, which lacks reasoning that a server sends apart."""
    reads_logprobs: ClassVar[bool] = True
    """Whether `review` or `ending` reads `Kept.logprob`. If so, even `logprobs=False` asks for logprobs."""
    steers_answer: ClassVar[bool] = True
    """False if the rule acts only on thinking, so that typed output and required calls need no note."""
    skips_quotes: ClassVar[bool] = True
    """Whether the lines of a call that quote the user or a tool's result are kept from the rule."""
    gives_up_as: ClassVar[FinishReason] = "rejected"
    """The finish reason of a reply that is cut because no way was found round what the rule rewinds."""

    where: str | Sequence[str] | None = field(default=None, repr=False)
    """Some of "thinking", "answer" and "calls", or narrower paths such as "calls.write_file.content"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.where is not None:
            object.__setattr__(self, "where", checked_where(self.where, self.title()))

    @property
    def default_where(self) -> tuple[str, ...] | None:
        """The rule's `where` unless one is given. With none or an empty one, the rule applies only to prose.

        An empty one says that this is meant, so that a required call or typed output needs no note.
        """
        return () if self.uses("reshape") else None

    @property
    def judges(self) -> Judges:
        return "strings"

    @property
    def stands_for(self) -> AnyRule:
        """The rule to name for this rule's objections."""
        return self

    @property
    def needs(self) -> Needs:
        """What the hooks read and do. The default is safe; naming fewer ranks is cheaper, and more exact."""
        return default_needs(hooks_of(self))

    @property
    def native(self) -> Sampling | None:
        """Settings that do exactly what `reshape` does, so that a backend can do it instead."""
        return None

    @property
    def server_samplers(self) -> Sequence[Sampler] | None:
        """Stages of a server's own sampler chain that do what `reshape` does, apart from any `correction`."""
        return None

    @property
    def draft_hint(self) -> Sampling | None:
        """The settings that come closest to this rule. They affect the cost, and never the output."""
        return self.native

    def start(self) -> State | None:
        """Return a fresh `run.state`. A fork gets a deep copy."""
        return None

    def exclude(self, step: Step, run: Run[State]) -> Collection[Token]:
        """Return the tokens that must not come next. Exclusions apply before any rule forces or reshapes.

        A candidate that the backend did not list is put at the end of `step.tokens`. The hook is called
        again within a step if there is another candidate or a wider window, so it should change nothing.
        """
        return ()

    def allowed(self, vocabulary: Vocabulary, run: Run[State]) -> PendingMask:
        """Return a function that flags each id that may come next. Another thread may call it.

        If a rule overrides this, a backend that masks tokens calls it in place of `exclude` and `force`.
        """
        return lambda: np.ones(len(vocabulary.tokens), dtype=np.bool_)

    def force(self, step: Step, run: Run[State]) -> Force | Stop | None:
        """Decide the step without a draw. The first rule that does so wins."""
        return None

    def reshape(self, distribution: Distribution, step: Step, run: Run[State]) -> Distribution:
        """Change the distribution that the rules before this one left."""
        return distribution

    def correction(self, incoming: Callable[[], Distribution], step: Step, run: Run[State]) -> Correction:
        """Correct a draft that `server_samplers` drew. This hook then runs in place of `reshape`.

        `incoming` returns the distribution that `reshape` would have been given.
        """
        return None

    def review(self, kept: Kept, run: Run[State]) -> Rewind | Stop | Wait | None:
        """Judge the token that was just added. To rewind further than that token, also override `reach`."""
        return None

    def ending(self, run: Run[State]) -> Rewind | Wait | None:
        """Judge the prose as it is about to end. If a budget is ending it, a rewind only cuts the text."""
        return None

    def rewound(self, position: int, own: bool, run: Run[State]) -> None:
        """Update `run.state` after the output was cut back to `position`. `own` says that this rule asked."""

    def reach(self, position: int, run: Run[State]) -> int:
        """Return how far back this rule may still rewind, if the output ended at `position`.

        Forkpoint streams only the text before that point. A rule that checks whole lines returns the start
        of the current line.
        """
        return position

    async def review_call(self, call: ToolCall, before: str) -> str | None:
        """Return why this whole call must not be delivered, or None. It runs if the rule `judges` calls."""
        return None

    def refuses_call(self, messages: Sequence[Message]) -> RefusedCall | None:
        """Return a call that must not follow these messages. A turn that opens with it is asked for again."""
        return None

    def objects_to(self, text: str) -> bool:
        """Return whether the rule would have rejected this text as prose.

        A rule without a `where` or a `default_where` is asked this about a call's arguments, which it does
        not steer. True puts a note in `fidelity`.
        """
        return False

    @property
    def avoids(self) -> Sequence[str]:
        """Texts that the rule would reject as one token. An API without logprobs may bias against them."""
        return ()

    @property
    def native_constraint(self) -> str | Mapping[str, Any] | None:
        """The regular expression or the JSON schema that is all that the rule asks of an answer.

        Where no other rule steers, a backend that can enforce the constraint takes the rule's place.
        """
        return None

    @property
    def intervenes(self) -> bool:
        """Whether the rule can overrule a token that the backend drew."""
        return not hooks_of(self).isdisjoint({"exclude", "force", *TEXT_HOOKS})

    @classmethod
    def uses(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Rule, hook)


AnyRule = Rule[Any]


def hooks_of(rule: AnyRule | type[AnyRule]) -> frozenset[str]:
    """The names of the hooks that a rule overrides."""
    return frozenset(filter(rule.uses, HOOKS))
