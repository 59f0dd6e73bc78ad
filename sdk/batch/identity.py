"""What makes a run the same run: its input, its model and its settings."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import logging
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from forkpoint.batch.journal import Journal
from forkpoint.batch.lines import LIMITS, Stamp
from forkpoint.batch.rows import FINGERPRINT_BYTES, Row, Source
from forkpoint.client import specs
from forkpoint.client.client import Client
from forkpoint.client.keywords import DefaultSeed, Keywords
from forkpoint.core.contracts.backend import Needs
from forkpoint.core.errors import ConfigError
from forkpoint.core.request.options import Options
from forkpoint.core.search.search import Independent, Strategy

_MAY_CHANGE = frozenset(
    [
        *("model", "base_url", "headers", "probe", "delegate", "device", "trust_remote_code"),
        *("timeout", "max_retries", "retry_wait", "max_concurrency", "requests_per_minute"),
        *("tokens_per_minute", "max_batch", "batch_tokens", "cache_tokens", "cuda_graphs"),
    ]
)
"""A backend's settings for where and how fast it runs. Any other counts as shaping a result."""
_LONGEST_SHOWN = 100  # bytes of a setting; a longer one is stored as its digest


def unchanged(source: Source, fingerprints: bytes) -> Iterator[Row]:
    expected = (
        fingerprints[at : at + FINGERPRINT_BYTES] for at in range(0, len(fingerprints), FINGERPRINT_BYTES)
    )
    for row, fingerprint in itertools.zip_longest(source, expected):
        if row is None or row.fingerprint != fingerprint:
            raise ConfigError(
                f"{source.path} changed during the run. Restore it and run again, or start a new output."
            )
        yield row


def survey(source: Source) -> bytes:
    """Check the whole source, and return the fingerprints of its rows, joined end to end."""
    fingerprints = bytearray()
    total = bad = 0
    first = ""
    for row in source:
        fingerprints += row.fingerprint
        total += 1
        if row.problem:
            bad += 1
            first = first or f"Line {row.line}: {row.problem}"
    if bad == total:
        raise ConfigError(f"{source.path} has no usable rows. {first}".strip())
    if bad:
        logging.getLogger("forkpoint").warning(
            "%s: %d of %d rows cannot be used. %s", source.path, bad, total, first
        )
    return bytes(fingerprints)


async def settings_of(
    llm: Client, keywords: Keywords, fingerprints: bytes, experiences: bool
) -> dict[str, Any]:
    """The settings that shape a row's result. The model's address and speed may change between runs."""
    given: dict[str, Any] = dict(keywords)
    strategy = specs.parse(given.pop("strategy"))
    options = Options.parse(given)
    options.prompt("A mistake in the options would otherwise fail every row.")
    if not llm.backend.model:
        await llm.backend.capabilities(Needs())
    settings = {"model": llm.backend.model, "strategy": specs.describe(strategy), **options.changed()}
    of_backend = llm._recipe.settings if llm._recipe else {}
    settings |= {name: it for name, it in of_backend.items() if name not in _MAY_CHANGE}
    if code := _own_code(strategy):
        settings["code"] = _digest(code.encode())
    settings["input"] = _digest(fingerprints)
    if options.stops:
        settings["stop"] = options.stops  # one string and a list of it are the same
    if experiences:
        settings["experiences"] = True
    settings.pop("deadline", None)  # a row that meets it counts as failed
    return {name: _shortened(name, value) for name, value in settings.items()}


def _own_code(strategy: Strategy) -> str:
    """The source of the classes that no package has installed, which their author edits between runs.

    A class counts with its whole module, where its helpers are. A class in the running script counts alone,
    so that the script can be mended after a crash, and still resume.
    """
    installed = specs.names()
    sources = []
    for part in (strategy.search, *strategy.rules):
        if part.title() not in installed and not isinstance(part, Independent):
            with suppress(OSError, TypeError, KeyError):  # a class that was typed into a shell has no source
                module = sys.modules[type(part).__module__]
                sources.append(inspect.getsource(type(part) if module.__name__ == "__main__" else module))
    return "".join(sources)


def _shortened(name: str, value: Any) -> Any:
    """What goes into a request's body is never shown, since it may hold a gateway's key."""
    value = int(value) if isinstance(value, DefaultSeed) else value
    data = msgspec.json.encode(value, enc_hook=_name_of, order="sorted")
    is_body = name == "extra_body" or (name == "dialect" and not isinstance(value, str))
    is_shown = len(data) <= _LONGEST_SHOWN and not is_body
    return msgspec.json.decode(data) if is_shown else _digest(data)


def _name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def continuing(
    journal: Journal, settings: Mapping[str, Any], fingerprints: bytes, redo_cut: bool
) -> dict[str, Any]:
    """The stamp to go on with, if the finished rows were made from this input and with these settings.

    Any other row may have been mended since. The stamp keeps the digest of the input as it first was.
    """
    earlier = journal.earlier_run()
    if earlier is None:
        return {"seed": secrets.randbits(31), **settings}
    run = {"seed": earlier.get("seed"), **settings, "input": earlier.get("input")}
    has_gained_format = "format" in run and "format" not in earlier
    if has_gained_format and any(stamp.run_version == 1 for stamp in journal.finished()):
        del run["format"]  # such lines do not say which format they were made under
    is_same_input = settings["input"] == earlier.get("input")
    has_these_limits = redo_cut
    for stamp in journal.finished():
        if _differences(stamp.run, earlier).keys() - LIMITS:
            raise ConfigError(f"{journal.path} holds lines of more than one run. Choose another file.")
        if not (redo_cut and stamp.met_limit):
            _require_same_row(stamp, fingerprints, is_same_input, journal)
        has_these_limits |= _differences(stamp.run, run).keys().isdisjoint(LIMITS)

    changes = _differences(earlier, run)
    if changes.keys() - LIMITS or not has_these_limits:
        fix = "Restore them, or choose another output."
        if changes.keys() <= set(LIMITS):
            fix += " With --redo-cut, only the rows that were cut are done again, under the new limits."
        raise ConfigError(
            f"{journal.name} was made with other settings: {'; '.join(changes.values())}. {fix}"
        )
    return run


def _require_same_row(stamp: Stamp, fingerprints: bytes, is_same_input: bool, journal: Journal) -> None:
    start = stamp.row * FINGERPRINT_BYTES
    now = fingerprints[start : start + FINGERPRINT_BYTES].hex() if stamp.row >= 0 else ""
    if stamp.fingerprint is None and not (is_same_input and now):
        raise ConfigError(
            f"{journal.name} was made from another input. Restore that, or choose another output."
        )
    if stamp.fingerprint not in (None, now):
        raise ConfigError(
            f"{journal.name} was made from another input: row {stamp.row}, counting from 0, has a result "
            "and is no longer the same. Change only rows without one, and keep each in its place. Or choose "
            "another output."
        )


def _differences(earlier: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, str]:
    names = (
        []
        if earlier == run
        else sorted(name for name in {*run, *earlier} if run.get(name) != earlier.get(name))
    )
    return {
        name: f"{name} was {earlier.get(name, 'unset')}, and is now {run.get(name, 'unset')}"
        for name in names
    }
