"""Fireworks' completions route, with token ids in and out."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from forkpoint.backends.remote.servers._hosted_ids import HostedIdRoute, without_ids
from forkpoint.backends.remote.wire.chunks import Choice, Drafted, Logprobs, top_logprobs
from forkpoint.backends.remote.wire.entries import Entry, Listing, is_listed
from forkpoint.backends.remote.wire.request import DraftRequest
from forkpoint.backends.windows import IMPOSSIBLE


class FireworksRoute(HostedIdRoute):
    def _id_fields(self, request: DraftRequest) -> Mapping[str, Any]:
        return {"logprobs": True, "top_logprobs": request.ranks}  # only this form has ids in its top list

    def entries(self, choice: Choice) -> Iterator[Entry]:
        content = choice.logprobs.content if isinstance(choice.logprobs, Logprobs) else None
        if choice.text and not content:
            raise without_ids()
        for drafted in content or ():
            listing = functools.partial(self._listing, drafted) if is_listed(drafted.top_logprobs) else None
            yield Entry(self._token(drafted.token_id, drafted.token), drafted.logprob, listing)

    def _listing(self, drafted: Drafted) -> Listing:
        top = top_logprobs(drafted)
        tokens = [self._token(listed.token_id, listed.token) for listed in top]
        return tokens, [IMPOSSIBLE if listed.logprob is None else listed.logprob for listed in top]


ROUTE = FireworksRoute
