"""A line of output: one row's input with its result or its error, as JSON."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from forkpoint.batch import parquet
from forkpoint.batch.rows import Row
from forkpoint.core.errors import ConfigError
from forkpoint.core.results.experience import Experience
from forkpoint.core.results.plain import sample_fields
from forkpoint.core.results.preferences import to_preferences
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Rejection

VERSION = 1
OPENING = b'{"version":'

LIMITS = ("max_tokens", "max_requests", "max_billed_tokens")
"""The settings of a run that can cut a reply, and that `--redo-cut` may change."""

_WHOLE = ("stop", "tool_calls")
_AT_A_LIMIT = ("length", "budget")


class _Ending(msgspec.Struct, gc=False):
    finish_reason: str


class Stamp(msgspec.Struct, gc=False):
    """The part of a line that a resumed run reads."""

    version: int
    row: int
    run: dict[str, Any]
    error: dict[str, Any] | None = None
    fingerprint: str | None = None
    """The fingerprint of the input row that this line was made from. Older lines have none."""
    samples: list[_Ending] = []
    run_version: int = 1
    """The version of `run`. From version 2 on, `run` holds the setting `format` if that was given."""

    @property
    def cut_by(self) -> set[str]:
        """The finish reasons of those of its samples that are not whole."""
        return {sample.finish_reason for sample in self.samples}.difference(_WHOLE)

    @property
    def met_limit(self) -> bool:
        return not self.cut_by.isdisjoint(_AT_A_LIMIT)


def result_line(row: Row, run: Mapping[str, Any], result: Result) -> bytes:
    samples = [sample_fields(sample) for sample in result.samples]
    body = {"text": result.text, "samples": samples, "usage": result.usage, "fidelity": result.fidelity}
    if result.model != run["model"]:  # the server has changed its model during the run
        body["model"] = result.model
    if result.details:
        body["details"] = result.details
    if any(sample.sampled_text for sample in result.samples):
        body["prompt_text"] = result.prompt_text
    if run.get("experiences"):
        body["experiences"] = [record.to_json() for record in result.to_experiences()]
    return _line(row, run, {**body, "fingerprint": row.fingerprint.hex(), "run_version": 2})


def error_line(row: Row, run: Mapping[str, Any], kind: str, message: str) -> bytes:
    message = message.encode(errors="backslashreplace").decode()
    return _line(row, run, {"error": {"type": kind, "line": row.line, "message": message}})


def _line(row: Row, run: Mapping[str, Any], body: Mapping[str, Any]) -> bytes:
    return line_of({"version": VERSION, "row": row.number, "input": row.fields, **body, "run": run})


def line_of(fields: Mapping[str, Any]) -> bytes:
    """A table has a null where a line has no field."""
    data = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
    for separator in "\x85\u2028\u2029":  # Python's splitlines, among others, would cut the line there
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data + b"\n"


def read_stamp(line: bytes, where: str) -> Stamp:
    try:
        stamp = msgspec.json.decode(line, type=Stamp)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ConfigError(
            f"{where} is not a line of batch output. Mend it, or choose another file."
        ) from None
    if stamp.version > VERSION:
        raise ConfigError(f"{where} has format version {stamp.version}. Upgrade Forkpoint to read it.")
    return stamp


def read_experiences(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], list[Experience]]]:
    """Yield each finished row's input and its records, from the output of `batch --experiences`."""
    for where, document in _documents(Path(path)):
        if document.get("error"):
            continue
        if not document.get("experiences"):
            raise ConfigError(
                f"{where} has no experiences. Run the batch with --experiences and a new output."
            )
        yield document["input"], [Experience.from_json(record) for record in document["experiences"]]


def read_preferences(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The rows of `Result.to_preferences`, for every finished row of a batch's output."""
    older = 0
    for _, document in _documents(Path(path)):
        for sample in document.get("samples") or ():
            if sample["rewinds"] and sample.get("rejections") is None:
                older += 1
            rejections = msgspec.convert(sample.get("rejections") or [], list[Rejection])
            yield from to_preferences(
                document.get("prompt_text"), sample.get("sampled_text") or "", rejections
            )
    if older:
        message = (
            "%s: %d samples are from a release that kept no rejections. Run those rows again to get them."
        )
        logging.getLogger("forkpoint").warning(message, path, older)


def _documents(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's place in the file, for use in an error message, and the row's fields."""
    try:
        if parquet.is_parquet(path):
            for number, row in enumerate(parquet.read_rows(path), 1):
                yield f"{path}, row {number},", row
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                where = f"{path}, line {number},"
                if line.strip() and not is_torn(line):
                    read_stamp(line, where)
                    yield where, msgspec.json.decode(line)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def is_torn(line: bytes) -> bool:
    """Whether a crash cut it short. After a power cut, a file can hold zeros where data was never written."""
    if not OPENING.startswith(line.partition(b"\0")[0][: len(OPENING)]):
        return False
    if b"\0" in line or line.endswith(b"\n"):
        return b"\0" in line
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return True
    return False
