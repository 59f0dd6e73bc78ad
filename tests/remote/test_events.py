import pytest
from hypothesis import given
from hypothesis import strategies as st

import forkpoint as fp
from forkpoint.backends.remote.http.framing import EventParser
from tests.support.http_server import Reply
from tests.support.simulated import UNPROBED

STREAM = (
    ': keep-alive\r\n\r\nevent: chunk\r\nid: 1\r\ndata: {"a": "é😊"}\r\n\r\n'
    'data:{"b":\ndata: 2}\n\n{"lines": true}\nerror: {"code": 500}\n\ndata: [DONE]\n\ndata: {"last": 1}'
).encode()
EVENTS = [
    '{"a": "é😊"}'.encode(),
    b'{"b":\n 2}',
    b'{"lines": true}',
    b'{"error": {"code": 500}}',
    b'{"last": 1}',
]


def parse(pieces):
    parser = EventParser()
    return [event for piece in pieces for event in parser.feed(piece)] + parser.close()


def test_whole_and_byte_by_byte():
    assert parse([STREAM]) == parse([bytes([byte]) for byte in STREAM]) == EVENTS


@given(st.lists(st.integers(0, len(STREAM))).map(sorted))
def test_any_split_gives_the_same_events(cuts):
    assert parse([STREAM[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]) == EVENTS


def test_half_an_event_is_dropped():
    assert parse([b'data: {"a": 1}\n\ndata: {"b']) == [b'{"a": 1}']


@pytest.mark.parametrize(
    ("piece", "status", "content_type", "message"),
    [
        (b"x", 200, "text/event-stream", "over 8 MB"),
        (b"data: x\n", 200, "text/event-stream", "over 8 MB"),
        (b": ping\n\n", 200, "text/event-stream", "without a token"),
        (b" ", 200, "application/json", "over 8 MB"),
        (b"x", 400, "text/plain", "answered 400"),
    ],
)
async def test_an_endless_reply_is_refused(serve, piece, status, content_type, message):
    sent = 0

    async def endless():
        nonlocal sent
        while sent < 200 << 20:
            sent += len(block := piece * 8192)
            yield block

    def handler(request):
        return Reply(endless(), status, {"content-type": content_type})

    _, llm = await serve(handler, **UNPROBED)
    with pytest.raises(fp.BackendError, match=message):
        await llm.generate("x")
    assert sent < 40 << 20
