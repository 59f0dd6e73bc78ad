"""A rule of your own: write without one letter."""

from dataclasses import dataclass

import forkpoint as fp


@dataclass(frozen=True)
class Lipogram(fp.Rule[None]):
    letter: str = "e"

    @property
    def needs(self) -> fp.Needs:
        return fp.Needs(ranks=64, prefill=True)

    def exclude(self, step: fp.Step, run: fp.Run[None]) -> list[fp.Token]:
        return [token for token in step.tokens if self.letter in token.text.lower()]


with fp.connect_blocking() as llm:
    print(llm.generate("Say what a cat is.", strategy=[Lipogram(), "entropy"], max_tokens=24, seed=0).text)
