"""From a finished transcript to a sample."""

from forkpoint.core.ledger import FinishReason
from forkpoint.core.reader import TokenReader
from forkpoint.core.result import Sample
from forkpoint.core.tools import join_calls
from forkpoint.core.transcript import Transcript


def read_sample(transcript: Transcript, finish_reason: FinishReason) -> Sample:
    spans = transcript.visible(finished=True)
    inline = {channel: transcript.text[span.start : span.stop] for channel, span in spans.items()}
    apart = b"".join(kept.token.bytes for kept in transcript.kept if kept.channel == "reasoning")
    return Sample(
        text=inline["answer"].decode(errors="ignore"),
        finish_reason=finish_reason,
        tokens=tuple(TokenReader().read(transcript, spans, len(transcript.kept))),
        reasoning=(apart + inline["reasoning"]).decode(errors="ignore"),
        tool_calls=join_calls(part for kept in transcript.kept for part in kept.tool_calls),
    )
