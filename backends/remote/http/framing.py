"""Bytes in, JSON payloads out: server-sent events and JSON lines, wherever the bytes are split."""

import json

from forkpoint.core.errors import BackendError

MAX_EVENT_BYTES = 8 << 20

_OTHER_FIELDS = (b":", b"event:", b"id:", b"retry:")


class EventParser:
    def __init__(self, longest: int = MAX_EVENT_BYTES) -> None:
        self._longest = longest
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        is_one_event = chunk.startswith(b"data: {") and chunk.endswith(b"}\n\n")
        if is_one_event and chunk.find(b"\n") == len(chunk) - 2 and not (self._line or self._data):
            return [chunk[6:-2]]  # as nearly every chunk is
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line + lines[0])
            self._line.clear()
        self._line += rest

        events = []
        for line in lines:
            line = line.removesuffix(b"\r")
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif not line:
                if (data := bytes(self._data).strip()) and data != b"[DONE]":
                    events.append(data)
                self._data.clear()
            elif line.startswith(b"error:"):  # older llama.cpp
                events.append(b'{"error":' + line[6:] + b"}")
            elif not line.startswith(_OTHER_FIELDS):
                events.append(line)
        if len(self._line) + len(self._data) > self._longest:
            raise BackendError(f"The server sent an event of over {self._longest >> 20} MB. Check the URL.")
        return events

    def close(self) -> list[bytes]:
        """A last event that lacks its line end. Half of one is dropped, as part of a broken stream."""
        return [event for event in self.feed(b"\n\n") if _is_whole_json(event)]


def _is_whole_json(event: bytes) -> bool:
    try:
        return isinstance(json.loads(event.decode(errors="replace")), dict)
    except (ValueError, RecursionError):
        return False
