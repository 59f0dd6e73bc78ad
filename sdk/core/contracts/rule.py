"""Rules: decisions about one step, made synchronously and without I/O."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, cast

from forkpoint.core.contracts.backend import Fallback, Needs
from forkpoint.core.contracts.run import Force, Rewind, Run, State, Stop
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.samplers import Correction, Sampler
from forkpoint.core.sampling.step import ALL, Step
from forkpoint.core.sampling.tokens import Kept, Token
from forkpoint.core.settings import Settings

HOOKS = ("exclude", "force", "reshape", "review", "ending", "rewound", "reach")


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
    """Whether its `review` or `ending` judges `run.text`, which lacks reasoning that a server sends apart."""
    steers_answer: ClassVar[bool] = True
    """False if it acts on thinking alone, and so misses nothing where a schema or a call binds the answer."""
    gives_up_as: ClassVar[FinishReason] = "rejected"
    """The finish reason of a reply that is cut, since no way was found round what the rule rewinds."""

    @property
    def needs(self) -> Needs:
        """The safe guess, from the hooks in use. Naming fewer ranks makes a rule cheaper and exact."""
        reads_window = self.uses("reshape") or self.uses("exclude")
        steps_in = self.uses("force") or self.uses("reach") or self._may_rewind
        return Needs(ranks=ALL if reads_window else 0, prefill=reads_window or steps_in)

    @property
    def native(self) -> Sampling | None:
        """Settings that do exactly what `reshape` does, so that a backend can do it instead."""
        return None

    @property
    def server_samplers(self) -> Sequence[Sampler] | None:
        """Stages of a server's own chain that do what `reshape` does, but for any `correction`."""
        return None

    @property
    def draft_hint(self) -> Sampling | None:
        """The settings that come closest to this rule. It affects cost, never the output."""
        return self.native

    def start(self) -> State | None:
        """A fresh `run.state`. A fork gets a deep copy."""
        return None

    def exclude(self, step: Step, run: Run[State]) -> Collection[Token]:
        """Tokens that must not come next. Exclusions apply before any rule forces or reshapes.

        A candidate that the backend did not list is put at the end of `step.tokens`. It is asked again
        within a step if there is another candidate or a wider window, so it should change nothing.
        """
        return ()

    def force(self, step: Step, run: Run[State]) -> Force | Stop | None:
        """Settle the step without a draw. The first rule to do so wins."""
        return None

    def reshape(self, distribution: Distribution, step: Step, run: Run[State]) -> Distribution:
        """Change the distribution that the rules before this one left."""
        return distribution

    def correction(self, incoming: Callable[[], Distribution], step: Step, run: Run[State]) -> Correction:
        """Called in place of `reshape` where `server_samplers` have drawn the draft.

        `incoming` gives the distribution that `reshape` would have been given.
        """
        return None

    def review(self, kept: Kept, run: Run[State]) -> Rewind | Stop | None:
        """Look at the token just added. To rewind past that one, also override `reach`."""
        return None

    def ending(self, run: Run[State]) -> Rewind | None:
        """The prose is about to end, for whatever reason. If a budget ends it, a rewind only cuts it."""
        return None

    def rewound(self, position: int, own: bool, run: Run[State]) -> None:
        """The output was cut back to `position`, by this rule if `own`."""

    def reach(self, position: int, run: Run[State]) -> int:
        """The earliest position it might later rewind to, were the output cut back to `position`."""
        return position

    def objects_to(self, text: str) -> bool:
        """Whether it would not have let this text stand.

        It is asked about the arguments of tool calls, which no rule steers. True puts a note in `fidelity`.
        """
        return False

    @property
    def avoids(self) -> Sequence[str]:
        """Texts that it would reject as a token. An API that cannot exclude tokens may bias against them."""
        return ()

    @property
    def native_constraint(self) -> str | Mapping[str, Any] | None:
        """The regular expression or the JSON schema that is all it asks of an answer.

        Where no other rule steers, a backend that can enforce this takes the rule's place.
        """
        return None

    @property
    def fallback(self) -> Fallback | None:
        """The one that its `needs` name. A rule that only reviews text has one without naming it."""
        needs = self.needs
        acts_on_steps = needs.ranks > 0 or any(map(self.uses, ("exclude", "force", "reshape")))
        rewinds = needs.prefill and (self.uses("review") or self.uses("ending"))
        return needs.fallback or ("whole_reply" if rewinds and not acts_on_steps else None)

    @property
    def ranks_read(self) -> int:
        """The window to show it. A `force` that names no needs gets all there is, and runs on any."""
        is_guess = type(self).needs is Rule.needs
        return ALL if is_guess and self.uses("force") else self.needs.ranks

    @property
    def reads_logprobs(self) -> bool:
        """Whether its methods name a kept token's `logprob`, which must then be known."""
        return "logprob" in _names_used(cast(Any, type(self)))

    @property
    def _may_rewind(self) -> bool:
        """Whether its methods name a rewind. A rule that only watches or stops must run without prefill.

        One that hides its rewind elsewhere meets the same error later, when it first rewinds.
        """
        return not _names_used(cast(Any, type(self))).isdisjoint({"Rewind", "cut", "splice"})

    @property
    def intervenes(self) -> bool:
        """Whether it can overrule a draw that the backend made."""
        return any(self.uses(hook) for hook in ("exclude", "force", "review", "ending"))

    @classmethod
    def uses(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Rule, hook)


AnyRule = Rule[Any]


@functools.cache
def _names_used(rule: type[AnyRule]) -> frozenset[str]:
    """The globals and attributes that its own methods name."""
    own_classes = [cls for cls in rule.__mro__ if cls not in Rule.__mro__]
    code = [
        member.__code__ for cls in own_classes for member in vars(cls).values() if inspect.isfunction(member)
    ]
    for block in code:  # it grows by the comprehensions and lambdas within
        code += [constant for constant in block.co_consts if inspect.iscode(constant)]
    return frozenset(name for block in code for name in block.co_names)
