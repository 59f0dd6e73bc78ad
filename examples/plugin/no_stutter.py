"""A rule in a package of its own. pyproject.toml registers it."""

from dataclasses import dataclass

import forkpoint as fp


@dataclass(frozen=True)
class NoStutter(fp.Rule[None]):
    """Make the last token less likely to come again."""

    name = "no_stutter"

    factor: float = 0.5

    def reshape(self, distribution: fp.Distribution, step: fp.Step, run: fp.Run[None]) -> fp.Distribution:
        last = run.tokens[-1].token if run.tokens else None
        return distribution.scale(lambda token: token == last, self.factor)
