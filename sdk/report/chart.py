"""The axes of a chart in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from forkpoint.report.page import text

ROUND_NUMBERS = [base * 10**power for power in range(12) for base in (1, 2, 5)]


@dataclass(frozen=True, slots=True)
class Axes:
    """Converts values to the coordinates of an SVG chart."""

    x_ticks: Sequence[float]
    y_ticks: Sequence[float]
    height: int
    log_x: bool = False
    width: int = 860

    def x(self, value: float) -> float:
        at, low, high = (
            math.log(it) if self.log_x else it for it in (value, self.x_ticks[0], self.x_ticks[-1])
        )
        return round(40 + (self.width - 60) * (at - low) / (high - low), 1)

    def y(self, value: float) -> float:
        return round(
            8 + (self.height - 30) * (self.y_ticks[-1] - value) / (self.y_ticks[-1] - self.y_ticks[0]), 1
        )

    def figure(self, marks: str, caption: str) -> str:
        left, right = self.x(self.x_ticks[0]), self.x(self.x_ticks[-1])
        rows = "".join(
            f'<path class="grid" d="M{left} {self.y(it)}H{right}"/>'
            f'<text x="{left - 8}" y="{self.y(it) + 4}" text-anchor="end">{it:,g}</text>'
            for it in self.y_ticks
        )
        columns = "".join(
            f'<text x="{self.x(it)}" y="{self.height - 4}" text-anchor="middle">{it:,.0f}</text>'
            for it in self.x_ticks
        )
        return (
            f'<figure><figcaption>{text(caption)}</figcaption><svg role="img" aria-label="{text(caption)}" '
            f'viewBox="0 0 {self.width} {self.height}">{rows}{columns}{marks}</svg></figure>'
        )


def ticks(most: float, count: int) -> list[float]:
    """Whole round numbers from 0 to at least `most`, in about `count` steps."""
    step = next(it for it in ROUND_NUMBERS if it * count >= most)
    return [it * step for it in range(max(1, math.ceil(most / step)) + 1)]
