"""A ban list, as people keep one, bans what they meant or is refused with the line."""

import logging
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban


def read(name, text):
    Path(name).write_text(text)
    return Ban(file=name).changed()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "delve  # too common\n\ta rich tapestry   #this too"),
        ("a.txt", "- delve\n- a rich tapestry"),
        ("a.txt", "Things that I hate\n\n1. delve\nNouns:\n2)\ta rich tapestry"),
        ("a.md", "# Slop\n---\n* [ ] **delve**\n* [x] `a rich tapestry`"),
        (
            "a.md",
            "Mine\n| Count | Phrase | Why |\n|--|:--|--|\n| 3 | delve | old |\n| 1 | `a rich tapestry` | |",
        ),
        ("a.txt", '"delve",\n“a rich tapestry”'),
        ("a.txt", "['delve', 'a rich tapestry']"),
        ("a.txt", "● *delve*\n**Nouns**\n\uf0b7 _a rich tapestry_"),
        ("a.txt", "delve\n- a rich tapestry"),
        ("a.md", "| Avoid |\n|---|\n| delve |\n| a rich tapestry |"),
        ("a.csv", "```csv\ndelve,2\na rich tapestry,1\nTotal,3\n```"),
        ("a.csv", "- delve\n- a rich tapestry"),
        ("a.txt", "delve,\na rich tapestry"),
        ("a.txt", "Words to avoid:\ndelve\na rich tapestry"),
        ("a.txt", "delve\t120\na rich tapestry\t80"),
        ("a.txt", "delve, 0.5\na rich tapestry, 0.25"),
        ("a.txt", '["delve", "a rich tapestry"]'),
        ("a.yaml", "phrases:\n  - delve\n  - 'a rich tapestry'"),
        ("a.csv", "WORD\ndelve\n\na rich tapestry"),
        ("a.csv", "My own list\nphrase\ndelve\na rich tapestry"),
        ("a.CSV", "sep=;\nBanned words;;\n;;\nNote;Phrase;Weight\nold;delve;0,5\n;a rich tapestry;1"),
        ("a.csv", ",phrase\n0,delve\n1,a rich tapestry"),
        ("a.tsv", "note\tterm\nold\tdelve\n\ta rich tapestry"),
        ("a.json", '{"delve": 0.5, "a rich tapestry": 1}'),
        ("a.json", '[["delve"], ["a rich tapestry", 3]]'),
    ],
)
def test_layouts(name, text):
    assert read(name, text) == {"phrases": ("delve", "a rich tapestry")}


def test_a_long_plain_list_may_have_a_phrase_that_looks_like_a_remark():
    phrases = (*(f"word{'a' * count}" for count in range(1, 150)), "else - something")
    assert read("a.txt", "\n".join(phrases)) == {"phrases": phrases}


def test_a_wildcard_between_words_makes_a_pattern():
    assert read("a.txt", "not only .* but\n*He nods.*") == {
        "phrases": ("*He nods.*",),
        "patterns": ("not only .* but",),
    }


def test_a_plain_list_keeps_its_punctuation():
    phrases = (
        "However,",
        "the #1 choice",
        "C#",
        "*nods*",
        "'tis",
        "Note:",
        "voice, a low, resonant",
        "...",
        "2024",
    )
    assert read("a.txt", "\n".join(phrases)) == {"phrases": phrases}
    openings = ("Ah, yes", "Oh, no", "Well, well, well", "delve")
    assert read("a.txt", "\n".join(openings)) == {"phrases": openings}
    assert read("a.csv", '"well, well",\n"delve",\n') == {"phrases": ("well, well", "delve")}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '"(?i)not [^.]{3,9}\\s+but",\n"delve"'),
        ("a.txt", "/(?i)not [^.]{3,9}\\s+but/g\ndelve"),
        ("a.json", '["(?i)not [^.]{3,9}\\\\s+but", "delve"]'),
        ("a.json", '{"phrases": ["delve"], "patterns": ["(?i)not [^.]{3,9}\\\\s+but"]}'),
    ],
)
def test_patterns_are_told_from_phrases_and_both_are_counted(name, text, caplog):
    caplog.set_level(logging.INFO, "forkpoint.files")
    assert read(name, text) == {"phrases": ("delve",), "patterns": (r"(?i)not [^.]{3,9}\s+but",)}
    assert caplog.messages == [f"Read 1 phrase and 1 pattern from {name}."]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "delve, tapestry, a testament to", "line 1: .* several phrases on one line"),
        ("a.txt", "delve\n" + "tapestry " * 30, "line 2: .* several phrases on one line"),
        pytest.param("a.json", "[" * 100_000, "nested too deep", id="nested"),
        ("a.txt", "delve, realm\nfoster, embark\nunlock", "line 1: .* several"),
        ("a.txt", '"delve"\n\n[1234]', "line 3: .* token id"),
        ("a.txt", "realm\ndelve (as a verb)", "line 2: .* remark"),
        ("a.txt", "- realm\n- delve: use explore", "line 2: .* remark"),
        ("a.txt", "delve 120\nrealm 7", "line 1: .* remark"),
        ("a.txt", "realm\nwe are #blessed", "line 2: .* remark"),
        ("a.txt", "- realm\n- **delve**: overused", "line 2: .* remark"),
        ("a.txt", "Sure,\nWell,\ndelve", "line 1: .* comma"),
        ("a.txt", "12 delve\n7 realm", "line 1: .* count"),
        ("a.txt", "realm\nfoster | embark | unlock\ndelve", "line 2: .* several"),
        ("a.txt", "首先、其次、总之", "line 1: .* several"),
        ("a.txt", "realm\nshivers? down", "line 2: .* pattern or a phrase"),
        ("a.csv", "realm\ndelve (verb)", "line 2: .* remark"),
        ("a.txt", "word\ndelve", "line 1: .* title or a phrase"),
        ("a.txt", "realm\n^delve", "line 2: .* pattern or a phrase"),
        ("a.txt", "realm\n(?i)(not", "line 2: .* not a regular expression"),
        ("a.csv", "delve,often\ntapestry,rare", "line 1: .* more than one column"),
        ("a.csv", "delve;often\ntapestry;rare", "line 1: .* more than one column"),
        ("a.csv", 'realm\n"delve\ninto"', "line 2: .* quote"),
        ("a.json", '["realm", ["deep", "breath"]]', "entry 2: .* not a phrase"),
        ("a.json", '["\\bdelve\\b"]', "entry 1: .* pattern or a phrase"),
    ],
)
def test_what_is_ambiguous_is_refused(name, text, message):
    with pytest.raises(fp.ConfigError, match=message):
        read(name, text)
