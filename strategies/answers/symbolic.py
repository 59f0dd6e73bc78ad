"""Whether two answers are equal: as text, as numbers, or as expressions, through math-verify.

math-verify times out by a signal, which works only on a main thread and would stall an event loop there.
So it has a process of its own, which is killed if it takes too long.
"""

from __future__ import annotations

import asyncio
import atexit
import functools
import importlib.util
import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from forkpoint.core.errors import missing_extra
from forkpoint.strategies.answers.forms import is_math, value_of

_SECONDS = 5.0
_LONGEST = 500  # characters

# It is not a module of this package, so that it starts without loading that, or the user's main script.
_PROGRAM = """
import json, logging, sys
logging.disable()
from math_verify import LatexExtractionConfig, parse, verify
def read(answer):
    return parse(f"${answer}$", [LatexExtractionConfig()], parsing_timeout=None)
read("x")
print("ready", flush=True)
for line in sys.stdin:
    print(verify(*map(read, json.loads(line)), timeout_seconds=None), flush=True)
"""

log = logging.getLogger("forkpoint")


def are_equal(expected: str, given: str) -> bool:
    """Whether two answers in their canonical forms are equal. It blocks if they need algebra."""
    if _need_algebra(expected, given):
        return bool(_are_equivalent(expected, given))
    value = value_of(expected)
    return expected == given or (value is not None and value == value_of(given))


async def compare(expected: str, given: str) -> bool | None:
    """As `are_equal`, without blocking. None if the comparison has run out of time."""
    if not _need_algebra(expected, given):
        return are_equal(expected, given)
    return await asyncio.get_running_loop().run_in_executor(_THREAD, _are_equivalent, expected, given)


def _need_algebra(first: str, second: str) -> bool:
    """Whether they differ, and one is an expression that might be the other."""
    if first == second or max(len(first), len(second)) > _LONGEST:
        return False
    are_numbers = [value_of(answer) is not None for answer in (first, second)]
    are_math = [
        is_number or is_math(answer) for is_number, answer in zip(are_numbers, (first, second), strict=True)
    ]
    return all(are_math) and not all(are_numbers)


@functools.lru_cache(maxsize=4096)
def _are_equivalent(expected: str, given: str) -> bool | None:
    if importlib.util.find_spec("math_verify") is None:
        _warn_of_missing_extra()
        return False
    return _VERIFIER.verify(expected, given)


@functools.cache
def _warn_of_missing_extra() -> None:
    error = missing_extra(
        "math", "Comparing answers as expressions", ImportError("math-verify is not installed")
    )
    log.warning("%s Until then, they are compared as text.", error)


class _Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def verify(self, expected: str, given: str) -> bool | None:
        with self._lock:
            verdict = self._ask(json.dumps([expected, given]))
            if not verdict:
                self._stop()
                log.warning("math-verify could not compare two answers in time, so they count as different.")
                return None
            return verdict == "True"

    def _ask(self, line: str) -> str:
        """Empty if the process has ended."""
        is_new = self._process is None
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert process.stdin is not None
        assert process.stdout is not None
        if is_new:
            process.stdout.readline()  # loading does not count towards the limit
        watchdog = threading.Timer(_SECONDS, process.kill)
        watchdog.start()
        try:
            print(line, file=process.stdin, flush=True)
            return str(process.stdout.readline().strip())
        except OSError:
            return ""
        finally:
            watchdog.cancel()

    def _stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()
            self._process = None


_VERIFIER = _Verifier()
# Comparisons wait for each other here, so that nothing else waits for them.
_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="forkpoint-math")
