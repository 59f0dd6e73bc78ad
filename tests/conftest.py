import gc
import os
import signal
from contextlib import AsyncExitStack, ExitStack, nullcontext

import pytest
from hypothesis import settings

import forkpoint as fp
from forkpoint.backends.local import LocalBackend
from forkpoint.core.contracts import ledger
from tests.support import real_servers
from tests.support.http_server import HttpServer

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0", TINKER_TELEMETRY="0")
# Tests run one to a core. Threads that spin while they wait for each other would slow everything down.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", LLAMA_ARG_THREADS="1", TOKENIZERS_PARALLELISM="false")
# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


SHARED_SERVERS = ("llama_url", "ollama_url")


def pytest_configure(config):
    """Only `-m cuda` sees a GPU. Other tests would default to it, where bfloat16 fails their checks."""
    if config.getoption("markexpr") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send every test of a shared server to one worker, so that each server starts once in a run.

    Tests that ran on one server at the same time would change each other's caches and logprobs.
    A test names a server as a fixture, or as a parameter for `getfixturevalue`.
    """
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = [*item.fixturenames, *(value for value in parameters if isinstance(value, str))]
        if any(server in names for server in SHARED_SERVERS):
            item.add_marker(pytest.mark.xdist_group("servers"))
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Otherwise every full garbage collection would walk all that torch and the frameworks have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _quick_unless_marked(request, monkeypatch):
    def refuse(*_):
        pytest.fail("This test needs a real server or a download. Mark it with pytest.mark.slow.")

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(real_servers, "alone", refuse)
        monkeypatch.setattr(real_servers, "program", refuse)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test sees the developer's keys or config, or a warning that another test used up."""
    for name in list(os.environ):
        if name.startswith("FORKPOINT_") or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    ledger._warn_once.cache_clear()


@pytest.fixture
async def serve():
    """Starts a server for a handler, and returns it with a client."""
    async with AsyncExitStack() as stack:

        async def start(handler, **settings):
            server = await stack.enter_async_context(HttpServer(handler))
            client = fp.connect(server.url, **{"retry_wait": 0.001, **settings})
            return server, await stack.enter_async_context(client)

        yield start


def _real(start):
    with ExitStack() as stack:
        try:
            url = stack.enter_context(start())
        except real_servers.Unavailable as reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
        yield url


@pytest.fixture(scope="session")
def local_backend():
    """The test model, loaded once for each worker."""
    return LocalBackend(real_servers.MODEL)


@pytest.fixture(scope="session")
def llama_url():
    yield from _real(real_servers.llama_server)


@pytest.fixture(scope="session")
def ollama_url():
    yield from _real(real_servers.ollama_server)


@pytest.fixture(scope="session")
def llama_program():
    yield from _real(lambda: nullcontext(real_servers.program("llama-server")))
