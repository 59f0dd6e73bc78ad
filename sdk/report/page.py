"""A self-contained page. Everything that comes from a model, a server or a user goes through `text`."""

import html
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from forkpoint.core.errors import ConfigError

# Invisible, or able to reorder the text around them.
_HIDDEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def text(value: object) -> str:
    return html.escape(_HIDDEN.sub(lambda match: ascii(match[0])[1:-1], str(value)))


@dataclass(frozen=True, slots=True, repr=False)
class Page:
    html: str

    @classmethod
    def of(cls, title: str, body: str) -> "Page":
        style = (resources.files("forkpoint.report") / "page.css").read_text("utf-8")
        return cls(
            f'<!doctype html><html lang="en"><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            f'<meta name="viewport" content="width=device-width">'
            f"<title>{text(title)}</title><style>{style}</style>{body}</html>"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.html, "utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None

    def _repr_html_(self) -> str:
        """For notebooks. In a frame, so that neither's styles reach the other."""
        size = "width:100%;height:600px;border:0"
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="{size}"></iframe>'


@dataclass(frozen=True, slots=True)
class Axes:
    """From values to the coordinates of an SVG chart."""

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
    steps = (base * 10**power for power in range(12) for base in (1, 2, 5))
    step = next(it for it in steps if it * count >= most)
    return [it * step for it in range(max(1, math.ceil(most / step)) + 1)]
