"""The entries of a ban list that is kept as notes or as a table, without what stands around them."""

import csv
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from forkpoint.core.errors import ConfigError

REGEX = re.compile(
    r"""
    \\[bswdBSWD](?![a-zA-Z]) | \\[ux][0-9a-f]{2}    # a class or a code, and not a word of LaTeX
    | \(\? | \[\^ | \[\w+-\w+\] | \w\|\w | [\].]\{\d
    | ^[^*]*[^.*]\.[*+]                             # not an action in asterisks that ends in a full stop
    """,
    re.VERBOSE,
)
"""Syntax that only a regular expression has."""

_LONGEST_LINE = 200
_COMMENT = re.compile(r"^(#|//).*|\s(#|//)(\s.*|$)|(\s\s|\t)#.*")
_BULLET = re.compile(
    r"(?:[-+*\u2013]\s+|[•◦▪·●○■‣☐☑\uf0b7\uf0a7]\s*|\(?(?:\d{1,5}[.)]|[a-z]\))\s+)(?:\[[ xX]\]\s+)?(?=\S)"
)
_POSSIBLE_BULLET = re.compile(r"(-|\d+\.|\d+\s+)[^\W\d]")
_QUOTED = re.compile(
    r"""(?:"(.*?)"|[“„«](.*?)[”“»]|['\u2018](.*?)['\u2019]|`(.*?)`|\*\*(.*?)\*\*)(?:\s*[,;]\s*|$)"""
)
_ITALIC = re.compile(r"([*_])([^*_]+)\1")
_HEADING = re.compile(
    r"(?:(?:list of|ban|banned|bad|blocked|forbidden|overused|slop)[ _])*"
    r"(?:word|phrase|term|text|token|entry|expression|pattern|regex|(?:n-?|bi|tri)gram|list)s?"
    r"(?:[ _]to[ _](?:avoid|ban))?:?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,\s]*\d(?:[eE][-+]?\d+)?%?")
_REMARK = re.compile(r"""\s(?:--?|->|=>|→|=|/)\s|\w\s?\([^()]*\)$|\s#\D|^(\*\*|`|").+?\1\s*[-:(\u2013—]""")
_POSSIBLE_REMARK = re.compile(r"\s[\u2013—]\s|\w:\s|\s[\d.]+$")
_SEPARATOR = re.compile(r"[,;].|\s\|\s|[，、\uff1b].")
_OPENERS = re.compile(r"^((ah|oh|well|yes|no|sure|okay|alas|now|so|however|indeed|of course), )+", re.I)
"""The comma after such a word belongs to its phrase."""
_LISTING = re.compile(r"\w+(\s?[,;|，、\uff1b]\s?\w+){2,}")

_BARE = "Put one bare phrase on each line, in double quotes if it is meant just so."


class Line(NamedTuple):
    where: str
    text: str

    def error(self, problem: str, fix: str = _BARE) -> ConfigError:
        return ConfigError(f"{self.where}: {self.text!r:.80} {problem}. {fix}")


def entries_of(lines: list[Line], suffix: str) -> list[Line]:
    if len(lines) > 2 and lines[0].text.startswith("```") and lines[-1].text == "```":  # pasted from a chat
        lines = lines[1:-1]
    if _share(lines, lambda text: text.startswith("|")) > 0.5:
        return _from_notes(_from_markdown_table(lines))
    if suffix == ".tsv" or any(
        "\t" in _without_bullet(_COMMENT.sub("", line.text.strip())) for line in lines
    ):
        delimiter = "\t"
    elif suffix == ".csv" or _share(lines, re.compile(r"[,;]\s?[\d.]+$").search) > 0.5:
        delimiter = ";" if _share(lines, lambda text: ";" in text) > 0.5 else ","
    else:
        return _from_notes([line for line in lines if suffix != ".md" or line.text.strip("-=`")])
    cells = [cell._replace(text=_without_bullet(cell.text)) for cell in _from_table(lines, delimiter)]
    _require_bare(cells, len(cells), has_bullets=False, may_have_commas=True)
    return cells


def _from_markdown_table(lines: list[Line]) -> list[Line]:
    rows = [line for line in lines if line.text.startswith("|")]
    has_header = len(rows) > 1 and not rows[1].text.strip("|:- ")
    if has_header and not any(_HEADING.fullmatch(cell.strip()) for cell in rows[0].text.split("|")):
        del rows[0]
    return _from_table([row for row in rows if row.text.strip("|:- ")], "|")


def _from_table(lines: list[Line], delimiter: str) -> list[Line]:
    """The column that a header names, or else the only cell of each row that is not a number."""
    rows = []
    for line in lines:
        try:
            cells = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise line.error("has a quote that is not closed, or text after one") from None
        if any(cell.strip() for cell in cells) and not line.text.startswith("sep="):
            rows.append((line, [cell.strip() for cell in cells]))

    if rows and re.fullmatch(r"(grand )?total:?( [-\d.,]+)+", " ".join(filter(None, rows[-1][1])).lower()):
        del rows[-1]  # a spreadsheet's sum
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
            is_header = len(named) == 1 and not any(map(_NUMBER.fullmatch, cells))
            return (named[0], index + 1) if is_header else (None, first)
        # Below the first row, a lone word is a header only under what looks like a title.
        is_below_title = all(" " in "".join(above) for above in rows[:index])
        is_usual = "".join(cells).lower().startswith(("word", "phrase"))
        if named and (index == 0 or (is_below_title and is_usual)):
            first = index + 1
    return None, first


def _from_notes(lines: list[Line]) -> list[Line]:
    """Strip comments, titles, bullets, and the quotes and commas of a list in code."""
    lines = [line._replace(text=_without_comment(line.text.strip())) for line in lines]
    lines = [line for line in lines if line.text]
    has_bullets = _share(lines, _BULLET.match) >= 0.5
    has_commas = _share(lines[:-1], lambda text: text.endswith((",", ";"))) > 0.5

    entries = []
    bare = []
    for index, line in enumerate(lines):
        if _is_title(line, index == 0 and len(lines) > 1, has_bullets):
            continue
        text = _without_bullet(line.text)
        italic = _ITALIC.fullmatch(text) if text != line.text else None
        quoted = [italic[2]] if italic else _quoted(text)
        if not quoted and has_commas and text.endswith((",", ";")):
            if text[0].isupper():  # as "Sure," is
                raise line.error("ends in a comma, which may or may not be part of it")
            text = text[:-1]
        if not quoted:
            bare.append(line._replace(text=text))
        entries += [line._replace(text=phrase) for phrase in quoted or [text]]
    _require_bare(bare, len(lines), has_bullets, may_have_commas=False)
    return entries


def _is_title(line: Line, is_first: bool, has_bullets: bool) -> bool:
    text = line.text
    if _BULLET.match(text):
        return False
    if has_bullets:
        is_opening = is_first and (text[0].isupper() or _HEADING.fullmatch(text) is not None)
        return is_opening or text.endswith((":", "**"))
    if not (is_first and _HEADING.fullmatch(text)):
        return False
    if text.isalpha():
        raise line.error("may be a title or a phrase", "Put # before it, or double quotes round it.")
    return True


def _require_bare(lines: list[Line], total: int, has_bullets: bool, may_have_commas: bool) -> None:
    """A mark that a phrase may hold counts against a line only where the list shows a habit of it."""
    lines = [line for line in lines if not REGEX.search(line.text)]

    def is_habit(pattern: re.Pattern[str], share: float) -> bool:
        return sum(bool(pattern.search(line.text)) for line in lines) > share * total

    has_remarks = is_habit(_REMARK, 0.01)
    has_any_remarks = has_bullets or (total > 1 and is_habit(_POSSIBLE_REMARK, 0.5))
    has_listings = total > 2 and not may_have_commas and is_habit(_SEPARATOR, 0.5)
    has_word_listings = is_habit(re.compile(f"^{_LISTING.pattern}$"), 0.01)
    has_odd_bullets = total > 1 and _share(lines, _POSSIBLE_BULLET.match) > 0.5
    for line in lines:
        text = line.text
        if re.fullmatch(r"\[[\d, ]+\]", text):
            raise line.error("is a token id, and a ban works on text", "Write its text, or remove the line.")
        if "\x1b" in text:
            raise line.error("has a terminal's colour codes", "Remove them.")
        if has_odd_bullets and _POSSIBLE_BULLET.match(text):
            raise line.error("seems to have a bullet or a count before its phrase")
        most_separators = 1 if total == 1 else 3
        rest = _OPENERS.sub("", text)
        is_listing = len(_SEPARATOR.findall(rest)) > (0 if has_listings else most_separators)
        if len(text) > _LONGEST_LINE or is_listing or (has_word_listings and _LISTING.fullmatch(rest)):
            raise line.error("seems to have several phrases on one line")
        if (has_remarks and _REMARK.search(text)) or (has_any_remarks and _POSSIBLE_REMARK.search(text)):
            raise line.error(
                "seems to have a remark beside its phrase", f"Begin a remark with ' # '. {_BARE}"
            )


def _without_bullet(text: str) -> str:
    bullet = _BULLET.match(text)
    return text[bullet.end() :] if bullet else text


def _without_comment(text: str) -> str:
    return text if _quoted(text) else _COMMENT.sub("", text).strip()


def _quoted(text: str) -> list[str]:
    """The items of a line that has nothing but items in quotes, perhaps within brackets."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].strip()
    items = list(_QUOTED.finditer(text))
    if sum(len(item[0]) for item in items) < len(text):
        return []
    return [item[item.lastindex or 0].replace("\\\\", "\\").replace('\\"', '"') for item in items]


def _share(lines: Sequence[Line], holds: Callable[[str], object]) -> float:
    return sum(bool(holds(line.text)) for line in lines) / max(1, len(lines))
