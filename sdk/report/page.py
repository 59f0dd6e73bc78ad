"""A self-contained page. Everything that comes from a model, a server or a user goes through `text`."""

import html
import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from forkpoint.core.errors import ConfigError
from forkpoint.core.escapes import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def text(value: object) -> str:
    return html.escape(printable(str(value)))


@dataclass(frozen=True, slots=True, repr=False)
class Page:
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.html, "utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Check the path.") from None

    def _repr_html_(self) -> str:
        """Show the page in a notebook. A frame keeps the page's and the notebook's styles apart."""
        size = "width:100%;height:600px;border:0"
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="{size}"></iframe>'


def framed(title: str, body: str) -> Page:
    style = (resources.files("forkpoint.report") / "page.css").read_text("utf-8")
    return Page(
        f'<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width">'
        f"<title>{text(title)}</title><style>{style}</style>{body}</html>"
    )
