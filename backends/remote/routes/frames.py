"""Guessing what a chat template will make of a prompt, from what it made of earlier ones.

A guess is only ever used once the server's own rendering has turned out to be the same.
"""

from forkpoint.backends.remote.routes.route import template_fields
from forkpoint.core.request.prompt import Prompt

_MOST_SEAMS = 256


class Frames:
    def __init__(self) -> None:
        self._seams: dict[tuple[str, str], str] = {}
        """The text that the template puts between the contents of two roles."""

    def guess(self, prompt: Prompt) -> str | None:
        places = _places(prompt)
        if not all(place in self._seams for place in places):
            return None
        contents = [*(message["content"] for message in prompt.messages or ()), ""]
        return "".join(self._seams[place] + content for place, content in zip(places, contents, strict=True))

    def learn(self, prompt: Prompt, text: str) -> None:
        if len(self._seams) > _MOST_SEAMS:
            self._seams.clear()
        *places, last = _places(prompt)
        for place, message in zip(places, prompt.messages or (), strict=True):
            if not message["content"] or message["content"] not in text:
                return
            self._seams[place], _, text = text.partition(message["content"])
        self._seams[last] = text


def _places(prompt: Prompt) -> list[tuple[str, str]]:
    """The roles on either side of each seam. Tools and switches mostly show at the two ends."""
    end = str(hash(repr(template_fields(prompt))))
    roles = [message["role"] for message in prompt.messages or ()]
    return list(zip([end, *roles], [*roles, end], strict=True))
