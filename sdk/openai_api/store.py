"""The conversations that `previous_response_id` goes on from."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import msgspec

from forkpoint.core.request.prompt import Message
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.guard import Limits


class Store:
    """In memory, and bounded: the one that was used longest ago goes first."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._conversations: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def keep(self, id: str, messages: Sequence[Message]) -> None:
        encoded = msgspec.json.encode(messages)
        if len(encoded) > self._limits.stored_bytes:
            return  # it would only push all the others out
        self._conversations[id] = encoded
        self._size += len(encoded)
        while (
            len(self._conversations) > self._limits.stored_responses or self._size > self._limits.stored_bytes
        ):
            _, oldest = self._conversations.popitem(last=False)
            self._size -= len(oldest)

    def conversation(self, id: str) -> list[dict[str, Any]]:
        if id not in self._conversations:
            message = (
                f"The response {id!r:.80} is not stored. This server keeps the latest "
                f"{self._limits.stored_responses:,} in memory (stored_responses, stored_bytes), "
                "and none that had store=false. Send the whole conversation as input."
            )
            raise Refusal(400, message, "previous_response_not_found")
        self._conversations.move_to_end(id)
        return msgspec.json.decode(self._conversations[id], type=list[dict[str, Any]])
