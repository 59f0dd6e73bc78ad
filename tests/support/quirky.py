"""The toy backend with what real ones add: tool calls, reasoning sent apart, steps without logprobs."""

from dataclasses import dataclass, replace

import forkpoint as fp
from forkpoint.backends import Draft
from forkpoint.testing import END, ToyBackend
from forkpoint.testing.toy import _ToyCursor


@dataclass
class QuirkyBackend(ToyBackend):
    marker: str = "<tool_call>"
    arguments: str = "{}"
    reasoning_tokens: int = 0
    """How many of the first tokens it sends apart from the answer."""
    unlisted_pieces: tuple = ()
    """A draft that is one of these comes without logprobs."""
    unlisted_positions: tuple = ()

    async def capabilities(self, needs):
        return replace(await super().capabilities(needs), tools=True)

    async def open(self, prompt, ledger):
        return _QuirkyCursor(self, prompt, ledger)


class _QuirkyCursor(_ToyCursor):
    def __init__(self, backend, prompt, ledger):
        super().__init__(backend, prompt, ledger)
        self.call_openers = (backend.marker.encode(),)

    async def tokenize(self, text):
        return [self._backend.toy.token(character) for character in text]

    async def fetch(self, ask):
        backend = self._backend
        if ask.form == "call":
            return self._call_step()
        has_no_logprobs = self.position in backend.unlisted_positions
        if has_no_logprobs and ask.sampling is None:
            ask = replace(ask, sampling=fp.Sampling())  # a server writes a token whatever it is asked for
        step = await super().fetch(ask)
        channel = "reasoning" if self.position < backend.reasoning_tokens else "answer"
        if has_no_logprobs or (step.draft and step.draft.token.text in backend.unlisted_pieces):
            return fp.Step(draft=Draft(step.draft.token, sampling=step.draft.sampling), channel=channel)
        step.channel = channel
        return step

    def _call_step(self):
        if self.channels[-1:] == ["tool"]:
            return fp.Step(draft=Draft(self._backend.toy.token(END), behavior_logprob=0.0))
        call = fp.ToolCall(0, "id", "get_weather", self._backend.arguments)
        draft = Draft(fp.Token(call.arguments.encode()), behavior_logprob=0.0)  # its grammar leaves no choice
        return fp.Step(draft=draft, channel="tool", tool_calls=(call,))
