"""Running slow work beside the event loop, so that it holds up no other call."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The loop's default pool also looks up host names, which must never wait behind this work.
_POOL = ThreadPoolExecutor(max_workers=16, thread_name_prefix="forkpoint")


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Await `work` on another thread. It cannot be cancelled once it has begun, so it must end by itself."""
    return await asyncio.get_running_loop().run_in_executor(_POOL, functools.partial(work, *args, **kwargs))
