"""Preference data: each rejected text beside the text that took its place."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from forkpoint.core.errors import CapabilityError
from forkpoint.core.results.sample import Pair, Rejection, Sample
from forkpoint.core.sampling.kept import Kept, PieceLength
from forkpoint.core.sampling.tokens import Token, ends_inside_character, is_whole


class TakenBack(NamedTuple):
    """A rejection, while its sample is being written."""

    rejection: Rejection
    path: Sequence[Token] = ()
    """The tokens up to the end of the rejected text. It is empty if the rule prefers no other text."""
    piece_length: PieceLength | None = None
    """It is given if a whole line, sentence, call or reply was rejected, and not a phrase."""
    blames_first_token: bool = False
    """Whether the rule objects to the text's first token, so that other likely tokens would pass there."""


def with_rejections(sample: Sample, taken_back: Sequence[TakenBack], kept: Sequence[Kept]) -> Sample:
    tokens = [each.token for each in kept] if taken_back else []
    partings = [_shared_length(each.path, tokens) for each in taken_back]
    tried = {
        (at, each.path[at]) for each, at in zip(taken_back, partings, strict=True) if at < len(each.path)
    }
    rejections = tuple(
        replace(each.rejection, pair=_pair(each, parting, tried, tokens, kept))
        for each, parting in zip(taken_back, partings, strict=True)
    )
    has_pairs = any(rejection.pair for rejection in rejections)
    return replace(sample, rejections=rejections, sampled_text=_spelled(tokens) if has_pairs else "")


def to_preferences(
    prompt_text: str | None, sampled_text: str, rejections: Iterable[Rejection]
) -> list[dict[str, Any]]:
    """A row for each rejection that other text has replaced."""
    rows = []
    for rejection in rejections:
        if (pair := rejection.pair) is None:
            continue
        if prompt_text is None:
            raise CapabilityError(
                "A preference needs the rendered prompt, and only the server renders it on a chat route. "
                "Give the endpoint a tokenizer, or use a local model, Tinker, llama.cpp, vLLM or SGLang."
            )
        prompt = prompt_text + sampled_text[: pair.offset]
        rows.append(
            {
                "prompt": prompt,
                "chosen": pair.chosen,
                "rejected": pair.rejected,
                "context_with_chat_template": prompt + pair.before_token,
                "rejected_decoded": pair.rejected_token,
                "multi_chosen_decoded": list(pair.chosen_tokens),
                "rule": rejection.rule,
                "reason": rejection.reason,
            }
        )
    return rows


def _pair(
    taken: TakenBack,
    parting: int,
    tried: Set[tuple[int, Token]],
    tokens: Sequence[Token],
    kept: Sequence[Kept],
) -> Pair | None:
    """The pair begins at the rejection. If the text before that was lost too, it begins where that was.

    `parting` is the position at which the sample leaves the rejected path. `tried` has the token with which
    each rejected path leaves the sample.
    """
    path = taken.path
    if not path or parting == len(tokens):
        return None
    start = min(taken.rejection.position, parting)
    while ends_inside_character(b"".join(token.bytes for token in tokens[max(0, start - 3) : start])):
        start -= 1
    rejected = _spelled(path[start:])
    chosen = _spelled(tokens[start : _end_of_replacement(taken, kept, start, parting)])
    if chosen in ("", rejected):
        return None

    # A token is at fault only if it lies in the rejected text.
    culprit = max(parting, taken.rejection.position)
    choices: list[Token] = []
    if culprit == parting < len(path) and is_whole(path[culprit].bytes):
        candidates = (tokens[culprit], *kept[culprit].alternatives)
        choices = [token for token in candidates if (culprit, token) not in tried]
    spellings = (_spelled([token]) for token in choices if is_whole(token.bytes))
    return Pair(
        offset=len(_spelled(tokens[:start])),
        chosen=chosen,
        rejected=rejected,
        before_token=_spelled(path[start:culprit]),
        rejected_token=_spelled(path[culprit : culprit + 1]),
        chosen_tokens=tuple(dict.fromkeys(filter(None, spellings))),
    )


def _end_of_replacement(taken: TakenBack, kept: Sequence[Kept], start: int, parting: int) -> int:
    """The chosen text is a whole piece, or as many tokens as a rejected phrase, so no length is learned."""
    if taken.piece_length and parting < taken.rejection.position:
        return len(kept)  # the earlier text differs too, so no one piece has taken the rejected one's place
    if taken.piece_length:
        return taken.rejection.position + taken.piece_length(kept[taken.rejection.position :])
    end = len(taken.path)
    while end < len(kept) and ends_inside_character(b"".join(each.token.bytes for each in kept[start:end])):
        end += 1
    return end


def _shared_length(first: Sequence[Token], second: Sequence[Token]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _spelled(tokens: Iterable[Token]) -> str:
    """The text with the names of special tokens, but for end-of-text, which a trainer adds itself."""
    return b"".join(token.bytes or token.name.encode() for token in tokens if not token.is_end).decode(
        errors="ignore"
    )
