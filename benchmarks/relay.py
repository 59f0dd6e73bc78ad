"""A TCP relay on loopback that delays everything, hang-ups included, by half a round trip each way."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


@asynccontextmanager
async def delayed(url, round_trip, handshake_trips=0):
    """Yields the URL to use instead. A new connection first waits `handshake_trips` round trips."""
    target, links = urlsplit(url), set()

    async def link(reader, writer):
        links.add(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(handshake_trips * round_trip)
            far_reader, far_writer = await asyncio.open_connection(target.hostname, target.port)
            await asyncio.gather(
                _carry(reader, far_writer, round_trip / 2), _carry(far_reader, writer, round_trip / 2)
            )
        links.discard(asyncio.current_task())

    server = await asyncio.start_server(link, "127.0.0.1", 0, backlog=1024)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{target.path}"
    finally:
        server.close()
        for task in links:
            task.cancel()
        await asyncio.gather(*links)


async def _carry(reader, writer, delay):
    in_flight = asyncio.Queue()

    async def receive():
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                in_flight.put_nowait((time.monotonic() + delay, data))
        in_flight.put_nowait((time.monotonic() + delay, b""))

    async def deliver():
        while True:
            due, data = await in_flight.get()
            await asyncio.sleep(due - time.monotonic())
            if not data or writer.is_closing():
                return
            writer.write(data)

    try:
        await asyncio.gather(receive(), deliver())
    finally:
        writer.close()
