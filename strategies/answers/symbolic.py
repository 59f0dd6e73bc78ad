"""Whether two answers are equal: as text, as numbers, or as expressions, through math-verify.

math-verify times out by a signal, which works only on a main thread and would stall an event loop there.
So it has a process of its own, which ends itself if it takes too long, even once its parent has gone.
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
import faulthandler, json, logging, os, sys
logging.disable()
import sympy
from math_verify import LatexExtractionConfig, parse, verify

def read(answer):
    return parse(f"${answer}$", [LatexExtractionConfig()], parsing_timeout=None)

def terms(answer):
    if isinstance(answer, sympy.Eq) and answer.lhs.is_Symbol:
        return terms(answer.rhs)
    if isinstance(answer, sympy.MatrixBase | sympy.Tuple | sympy.FiniteSet):
        return [term for item in answer for term in terms(item)]
    return [answer.start, answer.end] if isinstance(answer, sympy.Interval) else [answer]

def sizes(answer):
    any_value = sympy.Rational(7, 11)
    points = [term.subs(dict.fromkeys(term.free_symbols, any_value)) for term in terms(answer)]
    return sorted({abs(point.evalf(30, maxn=1000)) for point in points})

def differ_in_size(first, second):
    # math-verify rounds small values to zero, so it finds any two of them equal.
    try:
        pairs = list(zip(sizes(first[0]), sizes(second[0]), strict=True))
        tolerance = 1e-3 if first[0].has(sympy.Float) or second[0].has(sympy.Float) else 1e-9
        return any(abs(a - b) > tolerance * max(a, b) for a, b in pairs if max(a, b) < 1e-3)
    except (AttributeError, TypeError, ValueError):  # a relation, a set or a text has no size
        return False

read("x")
print("ready", flush=True)
nowhere = open(os.devnull, "w")
for line in sys.stdin:
    seconds, *answers = json.loads(line)
    faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
    first, second = map(read, answers)
    print(verify(first, second, timeout_seconds=None) and not differ_in_size(first, second), flush=True)
    faulthandler.cancel_dump_traceback_later()
"""

log = logging.getLogger("forkpoint")


def are_equal(expected: str, given: str) -> bool:
    """Whether two answers in their canonical forms are equal. It blocks if they need algebra."""
    if _need_algebra(expected, given):
        return bool(_are_equivalent(expected, given))
    value = value_of(expected)
    return expected == given or (value is not None and value == value_of(given))


async def compare(expected: str, given: str) -> bool | None:
    """Compare as `are_equal` does, without blocking. None if the comparison has run out of time."""
    if not _need_algebra(expected, given):
        return are_equal(expected, given)
    return await asyncio.get_running_loop().run_in_executor(_THREAD, _are_equivalent, expected, given)


def _need_algebra(first: str, second: str) -> bool:
    """Whether the answers differ, and one is an expression that might equal the other."""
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
            verdict = self._ask(json.dumps([_SECONDS, expected, given]))
            if not verdict:
                self._stop()
                log.warning("math-verify could not compare two answers in time, so they count as different.")
                return None
            return verdict == "True"

    def _ask(self, line: str) -> str:
        """Send a line to the process, and return its answer. That is empty if the process has ended."""
        is_new = self._process is None
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert process.stdin is not None
        assert process.stdout is not None
        if is_new:
            process.stdout.readline()  # loading does not count towards the limit
        try:
            print(line, file=process.stdin, flush=True)
            return str(process.stdout.readline().strip())
        except OSError:
            return ""

    def _stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()
            self._process = None


_VERIFIER = _Verifier()
# Comparisons wait for each other here, so that nothing else waits for them.
_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="forkpoint-math")
