"""A distant server's connections are opened before a rejected draft needs them."""

import asyncio
import ssl

import pytest
import trustme

import forkpoint as fp
from forkpoint.backends.remote.http import endpoint, senders, spares
from forkpoint.testing import ToyModel
from tests.support.http_server import HttpServer, eventually
from tests.support.simulated import UNPROBED, Simulated

pytestmark = pytest.mark.slow

OPTIONS = {"strategy": "creative", "max_tokens": 12, "seed": 0}


@pytest.fixture(params=["http", "https"])
async def server(request, monkeypatch):
    """It notes how many connections it had accepted when each request came."""
    authority = trustme.CA()
    ours = ssl.create_default_context()
    authority.configure_trust(ours)
    theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    monkeypatch.setattr(senders, "ssl_context", lambda: ours)
    simulated = Simulated(ToyModel.random("abc"))

    async def handler(request):
        await asyncio.sleep(0.03)
        server.open_at_request.append(len(server.connections))
        return simulated(request)

    async with HttpServer(handler, ssl=theirs if request.param == "https" else None) as server:
        server.open_at_request = []
        yield server


async def test_spares_are_used_change_nothing_and_close_with_the_client(server, monkeypatch):
    async with fp.connect(server.url, **UNPROBED) as llm:
        result = await llm.generate("x", **OPTIONS)
    assert result.usage.requests > 4
    assert max(server.open_at_request) >= 3
    assert server.accepted <= len(server.requests) + 4  # were they not used, each request would add its own
    await eventually(lambda: not server.connections)

    monkeypatch.setattr(endpoint, "_FAR", 60)
    server.accepted = 0
    async with fp.connect(server.url, **UNPROBED) as llm:
        assert await llm.generate("x", **OPTIONS) == result
    assert server.accepted <= result.usage.requests


async def test_a_spare_that_is_not_needed_is_closed(server, monkeypatch):
    monkeypatch.setattr(spares, "_LIFETIME", 0.2)
    async with fp.connect(server.url, **UNPROBED) as llm:
        await llm.generate("x", **OPTIONS)
        await eventually(lambda: len(server.connections) <= 1)
        assert (await llm.generate("x", **OPTIONS)).text


async def test_a_spare_that_the_server_has_dropped_costs_only_a_retry(server):
    async with fp.connect(server.url, retry_wait=0.001, **UNPROBED) as llm:
        first = await llm.generate("x", **OPTIONS)
        for connection in server.connections.copy():
            connection.cancel()
        await eventually(lambda: not server.connections)
        assert len((await llm.generate("x", **OPTIONS)).text) == len(first.text)
