"""A toy model that writes one free string inside a tool call or typed output."""

import json

from forkpoint.testing import END, ToyModel

TEXT = {"type": "string"}
FILE = {
    "type": "object",
    "properties": {"path": TEXT, "content": TEXT},
    "required": ["path", "content"],
    "additionalProperties": False,
}
WRITE_FILE = {"type": "function", "function": {"name": "write_file", "parameters": FILE}}
FILE_FORMAT = {"type": "json_schema", "json_schema": {"name": "file", "schema": FILE}}

FORMS = {
    "typed": {"response_format": FILE_FORMAT},
    "required": {"tools": [WRITE_FILE], "tool_choice": "required"},
    "chosen": {"tools": [WRITE_FILE]},
}


def writing(form, inside, path="a.md"):
    """`inside` maps the content so far, as it is spelled, to the odds of its next piece. END closes it."""
    head = [f'{{"path": "{path}",', ' "content": "']
    tail = ['"}']
    if form != "typed":
        head = ["<tool_call>", '\n{"name": "write_file", "arguments": ', *head]
        tail = [*tail, "}\n</tool_call>"]

    def table(data):
        text = data.decode(errors="ignore")
        for index, piece in enumerate(head):
            if text == "".join(head[:index]):
                return {piece: 1}
        for index in range(len(tail), 0, -1):
            if text.endswith("".join(tail[:index])):
                return {[*tail, END][index]: 1}
        row = inside(text.removeprefix("".join(head)))
        return {piece or tail[0]: weight for piece, weight in row.items()}

    return ToyModel(table)


def following(*pieces, otherwise="!"):
    """The content is these pieces. Each has a second choice, after which the content ends."""
    rows = {"".join(pieces[:index]): {piece: 0.9, otherwise: 0.1} for index, piece in enumerate(pieces)}
    return lambda text: rows.get(text, {END: 1})


def document(sample):
    return json.loads(sample.tool_calls[0].arguments if sample.tool_calls else sample.text)
