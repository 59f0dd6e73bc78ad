"""A ban list, as people keep one. It is read as it was meant, or refused with the line and the cause."""

import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from forkpoint.core.errors import ConfigError
from forkpoint.core.files import decode
from forkpoint.core.results.usage import counted
from forkpoint.strategies.phrase_layouts import REGEX, Line, entries_of
from forkpoint.strategies.phrases import Pattern

_UNCLEAR = re.compile(r"\\[bswd]|[\0-\x08]|^\^\w|\w\[\w+\]|s\? [a-z]")
_SAY_WHICH = 'Say which in a .json file: {"phrases": [...], "patterns": [...]}.'


class BanList(NamedTuple):
    phrases: list[str]
    patterns: list[str]


def read_ban_list(file: str) -> BanList:
    text = _read(file)
    suffix = Path(file).suffix.lower()
    if suffix == ".json" or re.match(r'\s*[\[{]\s*["\[]', text):
        listed = _from_json(text, file)
    else:
        numbered = enumerate(text.replace("\ufeff", "").split("\n"), 1)
        lines = [Line(f"{file}, line {number}", line.strip(" ")) for number, line in numbered if line.strip()]
        listed = _sorted_out(
            entries_of([line for line in lines if not line.text.lstrip().startswith("#")], suffix)
        )
    counts = counted(len(listed.phrases), "phrase"), counted(len(listed.patterns), "pattern")
    logging.getLogger("forkpoint.files").info("Read %s and %s from %s.", *counts, file)
    return listed


def _read(file: str) -> str:
    try:
        text = decode(Path(file).expanduser().read_bytes())
    except OSError as error:
        fix = "Check the path." if file.isprintable() else "A backslash began an escape; use / in the path."
        raise ConfigError(f"Cannot read the phrases in {file}: {error.strerror}. {fix}") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not UTF-8. Save it as text or CSV, in UTF-8.") from None
    if "\0" in text or text.startswith(("{\\rtf", "<!DOCTYPE", "<html")):
        raise ConfigError(f"{file} is not plain text. Save it as UTF-8, with a phrase on each line.")
    return text


def _from_json(text: str, file: str) -> BanList:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{file} is not a valid JSON list: {error}.") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deep. Write it as one flat list of phrases.") from None
    if isinstance(document, dict) and document.keys() <= set(BanList._fields):
        phrases, patterns = (_json_entries(document.get(name, []), file) for name in BanList._fields)
        return BanList([entry.text for entry in phrases], [_checked_pattern(entry) for entry in patterns])
    if isinstance(document, dict):
        document = [list(item) for item in document.items()]
    return _sorted_out(_json_entries(document, file))


def _json_entries(document: object, file: str) -> list[Line]:
    entries = []
    for number, entry in enumerate(document if isinstance(document, list) else [None], 1):
        where = f"{file}, entry {number}"
        match entry:
            case str(phrase) | [str(phrase)] | [str(phrase), int() | float() | None, *_]:
                entries.append(Line(where, phrase))
            case _:
                fix = 'It must be a JSON list of phrases, like ["a testament to", "delve"].'
                raise Line(where, json.dumps(entry)).error("is not a phrase, or one with a weight", fix)
    return entries


def _sorted_out(entries: list[Line]) -> BanList:
    """An entry with syntax that only a regular expression has is one."""
    listed = BanList([], [])
    for entry in entries:
        if REGEX.search(entry.text):
            listed.patterns.append(_checked_pattern(entry))
        elif _UNCLEAR.search(entry.text):
            raise entry.error("may be a pattern or a phrase", _SAY_WHICH)
        else:
            listed.phrases.append(entry.text)
    return listed


def _checked_pattern(entry: Line) -> str:
    slashed = re.fullmatch(r"/(.+)/[gimsu]*", entry.text)
    source = slashed[1] if slashed else entry.text
    if "\b" in source:
        raise entry.error("has a backspace", r"In JSON, write \b as \\b.")
    try:
        Pattern(source, ignore_case=False)
    except ConfigError as error:
        raise ConfigError(f"{entry.where}: {error} If it is a phrase: {_SAY_WHICH}") from None
    return source
