"""A file of phrases. One that is laid out in another way would ban nothing, so it is refused."""

import csv
import json
import re
from pathlib import Path

from forkpoint.core.errors import ConfigError
from forkpoint.core.files import decode

_LONGEST_LINE = 200
_DECORATED = re.compile(r"""([-*•]|\d+[.)])\s.*|["“'].*["”'],?|.*,""")
_FIX = "Put one bare phrase on each line, or use a .json list."


def read_phrases(file: str) -> list[str]:
    """A phrase on each line, where # starts a comment. Or a JSON list, of phrases or of [phrase, weight]."""
    text = _read(file)
    suffix = Path(file).suffix.lower()
    if suffix == ".json":
        return _from_json(text, file)
    lines = [line.strip() for line in text.replace("\ufeff", "").split("\n")]
    lines = [line for line in lines if line and not line.startswith("#")]
    if suffix in (".csv", ".tsv"):
        lines = _only_column(lines, file)
    has_long_line = any(len(line) > _LONGEST_LINE for line in lines)
    is_one_listing = len(lines) == 1 and re.search("[,;].*[,;]", lines[0])
    if has_long_line or is_one_listing:
        raise ConfigError(f"{file} seems to have several phrases on one line. {_FIX}")
    if len(lines) > 2 and sum(bool(_DECORATED.fullmatch(line)) for line in lines) > 0.8 * len(lines):
        raise ConfigError(f"{file} has bullets, numbers, quotes or commas around its phrases. {_FIX}")
    return lines


def _read(file: str) -> str:
    try:
        text = decode(Path(file).expanduser().read_bytes())
    except OSError as error:
        fix = "Check the path." if file.isprintable() else "A backslash began an escape; use / in the path."
        raise ConfigError(f"Cannot read the phrases in {file}: {error.strerror}. {fix}") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{file} is not plain text. Save it as UTF-8, with a phrase on each line.")
    return text


def _only_column(lines: list[str], file: str) -> list[str]:
    delimiter = next((mark for mark in "\t;" if lines and all(mark in line for line in lines)), ",")
    rows = [
        [cell for cell in next(csv.reader([line], delimiter=delimiter)) if cell.strip()] for line in lines
    ]
    if any(len(row) > 1 for row in rows):
        raise ConfigError(f"{file} has more than one column. {_FIX}")
    return [cell for row in rows for cell in row]


def _from_json(text: str, file: str) -> list[str]:
    try:
        entries = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{file} is not a valid JSON list: {error}.") from None
    if isinstance(entries, list):
        phrases = [entry[0] if entry and isinstance(entry, list) else entry for entry in entries]
        if all(isinstance(phrase, str) for phrase in phrases):
            return phrases
    raise ConfigError(f'{file} must be a JSON list of phrases, like ["a testament to", "delve"].')
