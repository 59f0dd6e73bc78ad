"""A ban list, as people keep one. It is read as it was meant, or refused with the line and the cause."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from forkpoint.core.errors import ConfigError
from forkpoint.core.files import decode
from forkpoint.strategies.phrases import Pattern

_LONGEST_LINE = 200
_COMMENT = re.compile(r"^#.*|\s+#(?!\d).*|^//.*|\s+// .*")
_BULLET = re.compile(r"(?:[-+*\u2013]\s+|[•◦▪·]\s*|\(?\d{1,5}[.)]\s+)(?:\[[ xX]\]\s+)?(?=\S)")
_QUOTED = re.compile(
    r"""(?:"(.*?)"|[“„«](.*?)[”“»]|['\u2018](.*?)['\u2019]|`(.*?)`|\*\*(.*?)\*\*)(?:\s*[,;]\s*|$)"""
)
_HEADING = re.compile(
    r"(?:(?:list of|ban|banned|bad|blocked|forbidden|overused|slop)[ _])*"
    r"(?:word|phrase|term|text|token|entry|expression|pattern|regex|(?:n-?|bi|tri)gram|list)s?"
    r"(?:[ _]to[ _](?:avoid|ban))?:?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,\s]*\d(?:[eE][-+]?\d+)?%?")
_REMARK = re.compile(r"\s(?:--?|->|=>|→|=|/)\s|\w\s?\([^()]*\)$")
_POSSIBLE_REMARK = re.compile(r"\s[\u2013—]\s|\w:\s|\s[\d.]+$")
_REGEX = re.compile(r"\\[bswdBSWD](?![a-zA-Z])|\(\?|\[\^|\[\w+-\w+\]|[^.]\.[*+]\S|\w\|\w|[\].]\{\d")
_UNCLEAR = re.compile(r"\\[bswd]|^[^*]*\w\*$|[\0-\x08]|^\^\w|\w\[\w+\]")

_BARE = "Put one bare phrase on each line, in double quotes if it is meant just so."
_SAY_WHICH = 'Say which in a .json file: {"phrases": [...], "patterns": [...]}.'


class BanList(NamedTuple):
    phrases: list[str]
    patterns: list[str]


class _Line(NamedTuple):
    where: str
    text: str

    def error(self, problem: str, fix: str = _BARE) -> ConfigError:
        return ConfigError(f"{self.where}: {self.text!r:.80} {problem}. {fix}")


def read_ban_list(file: str) -> BanList:
    text = _read(file)
    suffix = Path(file).suffix.lower()
    if suffix == ".json" or re.match(r'\s*[\[{]\s*["\[]', text):
        listed = _from_json(text, file)
    else:
        numbered = enumerate(text.replace("\ufeff", "").split("\n"), 1)
        lines = [
            _Line(f"{file}, line {number}", line.strip(" ")) for number, line in numbered if line.strip()
        ]
        listed = _sorted_out(
            _entries([line for line in lines if not line.text.lstrip().startswith("#")], suffix)
        )
    counts = [
        f"{len(entries):,} {noun}{'s' * (len(entries) != 1)}"
        for entries, noun in zip(listed, ("phrase", "pattern"), strict=True)
    ]
    logging.getLogger("forkpoint.files").info("Read %s from %s.", " and ".join(counts), file)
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


def _entries(lines: list[_Line], suffix: str) -> list[_Line]:
    if _most(lines, lambda text: text.startswith("|")):  # a table in Markdown
        rows = [line for line in lines if line.text.startswith("|") and line.text.strip("|:- ")]
        return _from_notes(_from_table(rows, "|"))
    if suffix == ".tsv" or any(
        "\t" in _BULLET.sub("", _COMMENT.sub("", line.text.strip()), 1) for line in lines
    ):
        return _from_table(lines, "\t")
    if suffix == ".csv" or _most(lines, re.compile(r"[,;]\s?[\d.]+$").search):
        return _from_table(lines, ";" if _most(lines, lambda text: ";" in text) else ",")
    return _from_notes([line for line in lines if suffix != ".md" or line.text.strip("-=`")])


def _from_table(lines: list[_Line], delimiter: str) -> list[_Line]:
    """The column that a header names, or else the only cell of each row that is not a number."""
    rows = []
    for line in lines:
        try:
            cells = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise line.error("has a quote that is not closed, or text after one") from None
        if any(cell.strip() for cell in cells) and not line.text.startswith("sep="):
            rows.append((line, [cell.strip() for cell in cells]))

    column, first = _header([cells for _, cells in rows])
    entries = []
    for line, cells in rows[first:]:
        filled = [cell for cell in cells if cell]
        if column is not None:
            texts = [cell for cell in cells[column : column + 1] if cell]
        else:
            texts = [cell for cell in filled if not _NUMBER.fullmatch(cell)] or filled
        if len(texts) > 1:
            raise line.error("has more than one column of text", "Head the one to ban `phrase`.")
        entries += [line._replace(text=text) for text in texts]
    return entries


def _header(rows: list[list[str]]) -> tuple[int | None, int]:
    """The column of phrases, if a header picks it from several, and the first row below the header."""
    first = 0
    for index, cells in enumerate(rows[:4]):
        named = [number for number, cell in enumerate(cells) if _HEADING.fullmatch(cell)]
        if sum(map(bool, cells)) > 1:
            return (
                (named[0], index + 1)
                if len(named) == 1 and not any(map(_NUMBER.fullmatch, cells))
                else (None, first)
            )
        # Below the first row, a word such as "text" is a header only if the rows above it are sentences.
        is_below_title = all(" " in "".join(above) for above in rows[:index])
        if named and (
            index == 0 or (is_below_title and cells[named[0]].lower().startswith(("word", "phrase")))
        ):
            first = index + 1
    return None, first


def _from_notes(lines: list[_Line]) -> list[_Line]:
    """Without comments, titles, bullets, and the quotes and commas of a list in code."""
    lines = [line._replace(text=_without_comment(line.text.strip())) for line in lines]
    lines = [line for line in lines if line.text]
    has_bullets = 2 * sum(bool(_BULLET.match(line.text)) for line in lines) >= len(lines)
    has_commas = len(lines) > 1 and _most(lines[:-1], lambda text: text.endswith((",", ";")))
    has_remarks = has_bullets or (len(lines) > 1 and _most(lines, _POSSIBLE_REMARK.search))
    has_listings = _most(lines, re.compile(r"[,;].*[,;]." if len(lines) < 3 else r"[,;].").search)

    entries = []
    for index, line in enumerate(lines):
        bullet = _BULLET.match(line.text)
        if not bullet and has_bullets and (index == 0 or line.text.rstrip("*").endswith(":")):
            continue  # a title
        if not bullet and index == 0 and len(lines) > 1 and _HEADING.fullmatch(line.text):
            if line.text.isalpha():
                raise line.error("may be a title or a phrase", "Put # before it, or double quotes round it.")
            continue
        text = line.text[bullet.end() :] if bullet else line.text
        quoted = list(_quoted(text))
        if not quoted:
            text = text.rstrip(",;") if has_commas else text
            _check_bare(line._replace(text=text), has_remarks, has_listings)
        entries += [line._replace(text=phrase) for phrase in quoted or [text]]
    return entries


def _without_comment(text: str) -> str:
    return text if any(_quoted(text)) else _COMMENT.sub("", text)


def _quoted(text: str) -> Iterator[str]:
    """The items of a line that has nothing but items in quotes."""
    items = list(_QUOTED.finditer(text))
    if sum(len(item[0]) for item in items) == len(text):
        for item in items:
            yield (item[item.lastindex or 0]).replace("\\\\", "\\").replace('\\"', '"')


def _check_bare(line: _Line, has_remarks: bool, has_listings: bool) -> None:
    text = line.text
    if _REGEX.search(text):
        return
    if re.fullmatch(r"\[[\d, ]+\]", text):
        raise line.error("is a token id, and a ban works on text", "Write its text, or remove the line.")
    separators = len(re.findall("[,;].", text))
    if len(text) > _LONGEST_LINE or separators > 3 or (has_listings and separators):
        raise line.error("seems to have several phrases on one line")
    if _REMARK.search(text) or (has_remarks and _POSSIBLE_REMARK.search(text)):
        raise line.error("seems to have a remark beside its phrase", f"Begin a remark with #. {_BARE}")


def _from_json(text: str, file: str) -> BanList:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{file} is not a valid JSON list: {error}.") from None
    if isinstance(document, dict) and document.keys() <= set(BanList._fields):
        phrases, patterns = (_json_entries(document.get(name, []), file) for name in BanList._fields)
        return BanList([entry.text for entry in phrases], [_checked_pattern(entry) for entry in patterns])
    if isinstance(document, dict):
        document = [list(item) for item in document.items()]
    return _sorted_out(_json_entries(document, file))


def _json_entries(document: object, file: str) -> list[_Line]:
    entries = []
    for number, entry in enumerate(document if isinstance(document, list) else [None], 1):
        where = f"{file}, entry {number}"
        match entry:
            case str(phrase) | [str(phrase)] | [str(phrase), int() | float() | None, *_]:
                entries.append(_Line(where, phrase))
            case _:
                fix = 'It must be a JSON list of phrases, like ["a testament to", "delve"].'
                raise _Line(where, json.dumps(entry)).error("is not a phrase, or one with a weight", fix)
    return entries


def _sorted_out(entries: list[_Line]) -> BanList:
    """An entry with syntax that only a regular expression has is one."""
    listed = BanList([], [])
    for entry in entries:
        if _REGEX.search(entry.text):
            listed.patterns.append(_checked_pattern(entry))
        elif _UNCLEAR.search(entry.text):
            raise entry.error("may be a pattern or a phrase", _SAY_WHICH)
        else:
            listed.phrases.append(entry.text)
    return listed


def _checked_pattern(entry: _Line) -> str:
    slashed = re.fullmatch(r"/(.+)/[gimsu]*", entry.text)
    source = slashed[1] if slashed else entry.text
    if "\b" in source:
        raise entry.error("has a backspace", r"In JSON, write \b as \\b.")
    try:
        Pattern(source, ignore_case=False)
    except ConfigError as error:
        raise ConfigError(f"{entry.where}: {error} If it is a phrase: {_SAY_WHICH}") from None
    return source


def _most(lines: Sequence[_Line], holds: Callable[[str], object]) -> bool:
    return 2 * sum(bool(holds(line.text)) for line in lines) > len(lines)
