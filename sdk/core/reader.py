"""From a transcript's bytes to whole characters.

Bytes that never make a character, such as one cut short by `max_tokens`, are left out of the text.
The tokens keep them.
"""

import codecs
from collections import defaultdict
from collections.abc import Iterator

from forkpoint.core.result import SampleToken
from forkpoint.core.tokens import Channel
from forkpoint.core.transcript import Transcript


def _decoders() -> dict[Channel, codecs.IncrementalDecoder]:
    return defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("ignore"))


class Reader:
    """Hands out each piece of final text once."""

    def __init__(self) -> None:
        self._decoders = _decoders()
        self._position = 0
        self._offsets: dict[Channel, int] = defaultdict(int)

    def read(self, transcript: Transcript, finished: bool) -> Iterator[tuple[Channel, str]]:
        final = len(transcript.kept) if finished else transcript.final
        for kept in transcript.kept[self._position : final]:
            if kept.channel != "answer" and (text := self._decoders[kept.channel].decode(kept.token.bytes)):
                yield kept.channel, text
        self._position = final

        for channel, span in transcript.visible(finished).items():
            if span and (start := max(span.start, self._offsets[channel])) < span.stop:
                self._offsets[channel] = span.stop
                if text := self._decoders[channel].decode(transcript.text[start : span.stop]):
                    yield channel, text


def sample_tokens(transcript: Transcript) -> Iterator[SampleToken]:
    """Each token with its share of the text. A character belongs to the token that completes it."""
    spans, decoders = transcript.visible(finished=True), _decoders()
    answer_from = spans["answer"].start
    for kept, start, end in zip(transcript.kept, transcript.offsets, transcript.offsets[1:], strict=False):
        channel, shown = kept.channel, kept.token.bytes
        if channel == "answer":
            channel = "reasoning" if start < answer_from >= end else "answer"
            shown = bytes(transcript.text[max(start, spans[channel].start) : min(end, spans[channel].stop)])
        yield SampleToken(
            text=decoders[channel].decode(shown),
            bytes=kept.token.bytes,
            id=kept.token.id,
            logprob=kept.logprob,
            behavior_logprob=kept.behavior_logprob,
            origin=kept.origin,
            channel=channel,
            labels=kept.labels or {},
            top_logprobs=kept.top_logprobs,
        )
