"""The app on uvicorn, in one process or in several."""

from __future__ import annotations

import asyncio
import functools
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.supervisors import Multiprocess

from forkpoint.core.errors import ConfigError
from forkpoint.openai_api.api import log
from forkpoint.openai_api.asgi import App, is_loopback
from forkpoint.openai_api.metrics import SHARED_FOLDER_VARIABLE

_SHORTEST_KEY = 8


def run(build_app: Callable[..., App], host: str, port: int, drain: int, workers: int) -> None:
    """Serve until SIGTERM or Ctrl-C, after which running requests get `drain` seconds to finish.

    `build_app` is pickled for each worker, and takes the keyword `store_file`.
    """
    app = build_app()  # a mistake in the setup shows here, and not in every worker
    if not is_loopback(host) and len(app.key or b"") < _SHORTEST_KEY:
        raise ConfigError(
            f"Anyone who can reach {host!r} could spend your backend. Set FORKPOINT_SERVE_KEY to a key of at "
            f"least {_SHORTEST_KEY} characters, or leave --host at 127.0.0.1."
        )
    settings: dict[str, Any] = {
        "interface": "asgi3",
        "lifespan": "on",
        "http": functools.partial(_TimedProtocol, app.limits.body_seconds),
        "ws": "none",
        "log_config": None,
        "access_log": False,  # it prints query strings, where some clients put their key
        "server_header": False,
        "timeout_graceful_shutdown": drain,
    }
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        # uvicorn raises the signal again once it has drained, and an orderly end is no failure.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        shown = f"[{host}]" if ":" in host else host
        log.info("Serving http://%s:%d/v1", shown, listener.getsockname()[1])
        if workers == 1:
            uvicorn.Server(uvicorn.Config(app, **settings)).run([listener])
            return
        with tempfile.TemporaryDirectory(prefix="forkpoint-") as folder:  # only this user can open it
            os.environ[SHARED_FOLDER_VARIABLE] = folder
            factory = functools.partial(build_app, store_file=os.path.join(folder, "responses.sqlite"))
            Multiprocess(uvicorn.Config(factory, factory=True, workers=workers, **settings), [listener]).run()


class _TimedProtocol(H11Protocol):
    """uvicorn's clock stops at a request's first byte, so half a header would hold its socket for ever."""

    def __init__(self, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.transport.is_closing():
            self._timer = self.loop.call_later(self._seconds, self._close_unless_answering)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
