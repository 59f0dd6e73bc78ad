"""From a transcript's bytes to whole characters.

Bytes that never make a character, such as one cut short by `max_tokens`, are left out of the text.
The tokens keep them.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence

from forkpoint.core.results.sample import Chunk, Sample, SampleToken, answer_tokens
from forkpoint.core.results.usage import FinishReason
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.tokens import Channel, ids_of
from forkpoint.core.text.channels import Span
from forkpoint.core.text.transcript import Transcript


class Detokenizer:
    """Hands out each piece of final output once."""

    def __init__(self, index: int, with_tokens: bool) -> None:
        self._index = index
        self._tokens = TokenReader() if with_tokens else None
        self._apart_decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self.position = 0
        """How many tokens have been read."""
        self.has_sent = False
        self._offset = 0
        self._ids_sent = 0
        self._calls: list[tuple[ToolCall, ...]] = []

    def read(self, transcript: Transcript, finished: bool) -> list[Chunk]:
        """What has become final since the last reading."""
        final = len(transcript.kept) if finished else transcript.final
        newly_final = transcript.kept[self.position : final]
        self.position = final
        chunks = []
        for kept in newly_final:
            text = self._apart_decoder.decode(kept.token.bytes) if kept.channel == "reasoning" else ""
            if text:
                chunks.append(Chunk(self._index, reasoning=text))

        spans = transcript.visible(finished)
        for channel, offsets in spans[:-1]:
            text = self._new_text(transcript, offsets) if offsets.stop > self._offset else ""
            if text:
                chunks.append(
                    Chunk(self._index, text) if channel == "answer" else Chunk(self._index, reasoning=text)
                )
        answer = self._new_text(transcript, spans[-1].offsets)
        # At the end, tokens can come without text: the last may have been shown up to a stop string.
        tokens: tuple[SampleToken, ...] = ()
        if self._tokens and (answer or finished):
            tokens = self._whole_tokens(self._tokens, transcript, spans, finished)
        if answer or tokens:
            chunks.append(Chunk(self._index, answer, tokens=tokens))

        # Prose that may begin a stop string is held back, and the calls must not overtake it.
        self._calls += [kept.tool_calls for kept in newly_final if kept.tool_calls]
        if self._calls and (finished or transcript.start_of_stop(final) == final):
            chunks += [Chunk(self._index, tool_calls=calls) for calls in self._calls]
            self._calls = []
        if chunks and transcript.prompt_ids is not None:
            chunks[0] = self._with_ids(chunks[0], transcript)
        if chunks:
            self.has_sent = True
        return chunks

    def _with_ids(self, chunk: Chunk, transcript: Transcript) -> Chunk:
        ids = tuple(ids_of(kept.token for kept in transcript.kept[self._ids_sent : self.position]))
        prompt_ids = None if self.has_sent else transcript.prompt_ids
        self._ids_sent = self.position
        return Chunk(
            chunk.index, chunk.text, chunk.reasoning, chunk.tool_calls, chunk.tokens, ids, prompt_ids
        )

    def _new_text(self, transcript: Transcript, span: range) -> str:
        """The whole characters of `span` that have not been handed out."""
        start = max(span.start, self._offset)
        if start >= span.stop:
            return ""
        text, length = codecs.utf_8_decode(transcript.text[start : span.stop], "ignore", False)
        self._offset = start + length
        return text

    def _whole_tokens(
        self, reader: TokenReader, transcript: Transcript, spans: Sequence[Span], finished: bool
    ) -> tuple[SampleToken, ...]:
        shown = transcript.position_of(spans[-1].offsets.stop)
        until = self.position if finished else min(self.position, shown)
        tokens = [token for token in reader.read(transcript, spans, until) if token.channel == "answer"]
        return tuple(answer_tokens(tokens) if finished else tokens)


class TokenReader:
    """Gives each token its share of the text. A character belongs to the token that completes it."""

    def __init__(self) -> None:
        self._unfinished: dict[Channel, bytes] = {}
        """The start of a character that a later token may complete."""
        self._position = 0

    def read(self, transcript: Transcript, spans: Sequence[Span], until: int) -> Iterator[SampleToken]:
        answer = spans[-1].offsets
        offsets = transcript.offsets
        for position in range(self._position, until):
            kept = transcript.kept[position]
            channel = kept.channel
            shown: bytes = kept.token.bytes
            if channel == "answer":
                start = offsets[position]
                end = offsets[position + 1]
                if start < answer.start or end > answer.stop:  # unlike nearly every token
                    channel = _channel_of(start, end, spans)
                    inside = [Span(span.channel, _overlap(span.offsets, start, end)) for span in spans]
                    shown = transcript.text_of(inside, channel)
            self._position += 1
            yield SampleToken(
                text=self._decode(channel, shown),
                bytes=kept.token.bytes,
                id=kept.token.id,
                logprob=kept.recorded_logprob,
                behavior_logprob=kept.behavior_logprob,
                origin=kept.origin,
                channel=channel,
                labels=kept.labels or {},
                top_logprobs=kept.top_logprobs,
                is_end=kept.token.kind == "end",
                sampling=kept.sampling,
                sampling_mask=kept.sampling_mask,
            )

    def _decode(self, channel: Channel, data: bytes) -> str:
        data = self._unfinished.pop(channel, b"") + data
        text, length = codecs.utf_8_decode(data, "ignore", False)
        if length < len(data):
            self._unfinished[channel] = data[length:]
        return text


def _channel_of(start: int, end: int, spans: Sequence[Span]) -> Channel:
    """The channel of the token between two offsets. Markers and headers count as reasoning."""
    if start >= spans[-1].offsets.start:
        return "answer"
    is_in_answer = any(channel == "answer" and _overlap(offsets, start, end) for channel, offsets in spans)
    return "answer" if is_in_answer else "reasoning"


def _overlap(offsets: range, start: int, end: int) -> range:
    return range(max(start, offsets.start), min(end, offsets.stop))


def read_sample(transcript: Transcript, finish_reason: FinishReason, rewinds: int) -> Sample:
    spans = transcript.visible(finished=True)
    apart = b"".join(kept.token.bytes for kept in transcript.kept if kept.channel == "reasoning")
    return Sample(
        text=transcript.text_of(spans, "answer").decode(errors="ignore"),
        finish_reason=finish_reason,
        tokens=tuple(TokenReader().read(transcript, spans, len(transcript.kept))),
        reasoning=(apart + transcript.text_of(spans, "reasoning")).decode(errors="ignore"),
        rewinds=rewinds,
        tool_calls=transcript.calls(),
        stop_string=transcript.stop_string(),
    )
