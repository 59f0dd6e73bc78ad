"""Files as people save them."""

import json
from pathlib import Path

import pytest

import forkpoint as fp
from forkpoint.batch.rows import Source

CLEAN = [{"id": "1", "prompt": "Café, s'il vous plaît"}, {"id": "2", "prompt": 'Say "hi";\nthen go'}]
CSV = 'id,prompt\n1,"Café, s\'il vous plaît"\n2,"Say ""hi"";\nthen go"\n'
SEMICOLONS = 'id;prompt\n1;Café, s\'il vous plaît\n2;"Say ""hi"";\nthen go"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


def rows(name, data, **options):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(Source(Path(name), **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", SEMICOLONS),
        (
            "a.csv",
            "sep=;\nPrompts, for May;\n;\n" + SEMICOLONS.replace("id;prompt", ' ID ; "Prompt"') + ";\n\n",
        ),
        ("a.csv", CSV.replace("\n2,", "\n\n\ufeffid,prompt\n2,").rstrip()),
        ("a.txt", SEMICOLONS.replace("id;", "id\t").replace("1;", "1\t").replace("2;", "2\t")),
        ("a.jsonl", "\n" + JSONL.replace('"prompt"', '"Prompt"').replace("}\n", "}\n \n")),
        ("a", JSONL),
    ],
)
def test_the_same_rows_however_they_were_saved(name, text, newline, encoding):
    read = rows(name, text.replace("\n", newline).encode(encoding))
    assert [(row.number, row.fields, row.prompt) for row in read] == [
        (i, it, it["prompt"]) for i, it in enumerate(CLEAN)
    ]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "One, two\n\n Three\n"), ("a.csv", "Prompt\nOne, two\nThree")]
)
def test_a_lone_column_keeps_its_commas(name, text):
    assert [row.prompt for row in rows(name, text)] == ["One, two", "Three"]


def test_messages_in_a_cell_another_column_and_a_long_cell():
    assert rows("a.csv", 'messages\n"[{""role"": ""user""}]"')[0].prompt == [{"role": "user"}]
    assert rows("a.csv", "Q,a\n" + "x" * 200_000 + ",1", columns=("q",))[0].prompt == "x" * 200_000


@pytest.mark.parametrize(
    ("name", "data", "line", "problem"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": ', 3, "not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', 2, "no 'prompt' or 'messages'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "messages": [1]}', 2, "both"),
        ("a.jsonl", '{"prompt": "a"}\n7', 2, "must be an object"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "\\ud800"}', 2, "not valid Unicode"),
        ("a.csv", b'id,prompt\n1,"a\nb"\n2,caf\xe9', 4, "Save the file as UTF-8"),
        ("a.csv", "id,prompt\n1,a\n2,b, c", 3, "3 cells"),
        ("a.csv", "prompt,id\na,1\nTotal: 1", 3, "1 cells"),
    ],
)
def test_a_bad_row_has_its_line_and_cause(name, data, line, problem):
    good, bad = rows(name, data)
    assert (good.problem, bad.number, bad.line) == (None, 1, line)
    assert problem in bad.problem


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,question\n1,a", "no header with a column"),
        ("a.csv", "text,kind\nHi,question\nA poem,prompt\nYo,question", "no header"),
        ("a.csv", "prompt,Prompt\na,b", "twice"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quote"),
        ("a.json", '[\n{"prompt": "a"},\n]', "neither one JSON list"),
        ("a.xlsx", b"PK\x03\x04\0\0", "not plain text"),
        ("a.csv", "prompt\na".encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, data, message):
    with pytest.raises(fp.ConfigError, match=message):
        rows(name, data)


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", "One\nWhich: cue, prompt, hint\nTwo", ["One", "Which: cue, prompt, hint", "Two"]),
        ("a.csv", "Prompt\nid,prompt\n1,Hi", ["Hi"]),
        ("a.csv", "prompt\nWhich: cue, prompt, hint?\nTwo", ["Which: cue, prompt, hint?", "Two"]),
        ("a.txt", '{ "prompt": "Hi" }', ["Hi"]),
        ("a.csv", 'prompt\n"[{""role"": ""user""}]"', [[{"role": "user"}]]),
    ],
)
def test_a_header_and_a_format_are_not_mistaken(name, text, prompts):
    assert [row.prompt for row in rows(name, text)] == prompts
