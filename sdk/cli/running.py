"""A command's work on the event loop."""

import asyncio
import signal
from collections.abc import Coroutine
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels the work. A second one ends the process at once, without a traceback."""

    async def main() -> T:
        cancel = signal.getsignal(signal.SIGINT)  # asyncio's
        if callable(cancel):

            def on_interrupt(number: int, frame: FrameType | None) -> None:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                cancel(number, frame)

            signal.signal(signal.SIGINT, on_interrupt)
        return await work

    return asyncio.run(main())
