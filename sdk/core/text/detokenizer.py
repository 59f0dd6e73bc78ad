"""From a transcript's bytes to whole characters.

Bytes that never make a character, such as one cut short by `max_tokens`, are left out of the text.
The tokens keep them.
"""

import codecs
from collections import defaultdict
from collections.abc import Iterator, Mapping

from forkpoint.core.results.sample import Chunk, Sample, SampleToken, answer_tokens
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import join_calls
from forkpoint.core.sampling.tokens import Channel
from forkpoint.core.text.transcript import Transcript


def _decoders() -> dict[Channel, codecs.IncrementalDecoder]:
    return defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("ignore"))


class Detokenizer:
    """Hands out each piece of final output once."""

    def __init__(self, index: int, with_tokens: bool) -> None:
        self._index = index
        self._tokens = TokenReader() if with_tokens else None
        self._decoders = _decoders()
        self._position = 0
        self._offsets: dict[Channel, int] = defaultdict(int)

    def read(self, transcript: Transcript, finished: bool) -> Iterator[Chunk]:
        final = len(transcript.kept) if finished else transcript.final
        settled, self._position = transcript.kept[self._position : final], final
        for kept in settled:
            if kept.channel == "reasoning" and (text := self._decoders["reasoning"].decode(kept.token.bytes)):
                yield Chunk(self._index, reasoning=text)

        spans = transcript.visible(finished)
        for channel, span in spans.items():
            if span and (start := max(span.start, self._offsets[channel])) < span.stop:
                self._offsets[channel] = span.stop
                text = self._decoders[channel].decode(transcript.text[start : span.stop])
                if text and channel == "reasoning":
                    yield Chunk(self._index, reasoning=text)
                elif text:
                    yield Chunk(self._index, text, tokens=self._whole_tokens(transcript, spans, finished))

        # The last of them may have been shown only in part, up to a stop string.
        if finished and (tokens := self._whole_tokens(transcript, spans, finished)):
            yield Chunk(self._index, tokens=tokens)

        for kept in settled:
            if kept.tool_calls:
                yield Chunk(self._index, tool_calls=kept.tool_calls)

    def _whole_tokens(
        self, transcript: Transcript, spans: Mapping[Channel, range], finished: bool
    ) -> tuple[SampleToken, ...]:
        if self._tokens is None:
            return ()
        shown = transcript.position_of(spans["answer"].stop)
        until = self._position if finished else min(self._position, shown)
        tokens = [it for it in self._tokens.read(transcript, spans, until) if it.channel == "answer"]
        return tuple(answer_tokens(tokens) if finished else tokens)


class TokenReader:
    """Each token with its share of the text. A character belongs to the token that completes it."""

    def __init__(self) -> None:
        self._decoders = _decoders()
        self._position = 0

    def read(
        self, transcript: Transcript, spans: Mapping[Channel, range], until: int
    ) -> Iterator[SampleToken]:
        answer_from = spans["answer"].start
        for position in range(self._position, until):
            kept, start, end = transcript.kept[position], *transcript.offsets[position : position + 2]
            channel, shown = kept.channel, kept.token.bytes
            if channel == "answer":
                channel = "reasoning" if start < answer_from >= end else "answer"
                shown = bytes(
                    transcript.text[max(start, spans[channel].start) : min(end, spans[channel].stop)]
                )
            self._position += 1
            yield SampleToken(
                text=self._decoders[channel].decode(shown),
                bytes=kept.token.bytes,
                id=kept.token.id,
                logprob=kept.logprob,
                behavior_logprob=kept.behavior_logprob,
                origin=kept.origin,
                channel=channel,
                labels=kept.labels or {},
                top_logprobs=kept.top_logprobs,
            )


def read_sample(transcript: Transcript, finish_reason: FinishReason, rewinds: int) -> Sample:
    spans = transcript.visible(finished=True)
    inline = {channel: transcript.text[span.start : span.stop] for channel, span in spans.items()}
    apart = b"".join(kept.token.bytes for kept in transcript.kept if kept.channel == "reasoning")
    return Sample(
        text=inline["answer"].decode(errors="ignore"),
        finish_reason=finish_reason,
        tokens=tuple(TokenReader().read(transcript, spans, len(transcript.kept))),
        reasoning=(apart + inline["reasoning"]).decode(errors="ignore"),
        rewinds=rewinds,
        tool_calls=join_calls(part for kept in transcript.kept for part in kept.tool_calls),
    )
