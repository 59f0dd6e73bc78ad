"""The app on uvicorn."""

import signal
import socket
from contextlib import suppress

from forkpoint.core.errors import ConfigError, missing_extra
from forkpoint.openai_api.api import log
from forkpoint.openai_api.asgi import App, is_loopback

_SHORTEST_KEY = 8


def run(app: App, host: str, port: int, drain: int) -> None:
    """Until SIGTERM or Ctrl-C, after which running requests get `drain` seconds to finish."""
    try:
        import uvicorn
    except ImportError as error:
        raise missing_extra("serve", "forkpoint serve", error) from None
    if not is_loopback(host) and len(app.key or b"") < _SHORTEST_KEY:
        raise ConfigError(
            f"Anyone who can reach {host!r} could spend your backend. Set FORKPOINT_SERVE_KEY to a key of at "
            f"least {_SHORTEST_KEY} characters, or leave --host at 127.0.0.1."
        )
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,  # it prints query strings, where some clients put their key
        server_header=False,
        timeout_graceful_shutdown=drain,
    )
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        # uvicorn raises the signal again once it has drained, and an orderly end is no failure.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        shown = f"[{host}]" if ":" in host else host
        log.info("Serving http://%s:%d/v1", shown, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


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
