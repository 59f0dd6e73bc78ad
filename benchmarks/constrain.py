"""How many of 200 outputs of `constrain` are valid on real backends, and what they cost.

    python -m benchmarks.constrain

Of the 200, four in five have the constraint alone, and the others a ban beside it.
"""

import asyncio
import json
import re
import statistics
import sys

import jsonschema

import forkpoint as fp
from benchmarks.common import report
from tests.support.real_servers import MODEL, llama_server, ollama_server

PROMPT = "Invent a robot. Give its name and its age in JSON, or its serial number such as AB-12."
SERIAL = r"[A-Z]{2}-\d{2}"
ROBOT = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
BAN = {"name": "ban", "phrases": ["AB", "Robot"]}


def is_valid(text, constraint):
    if "regex" in constraint:
        return re.fullmatch(constraint["regex"], text) is not None
    try:
        return jsonschema.Draft202012Validator(constraint["schema"]).is_valid(json.loads(text))
    except ValueError:
        return False


async def measure(name, target, **settings):
    row = [name, 0]
    async with fp.connect(target, **settings) as llm:
        for constraint in ({"regex": SERIAL}, {"schema": ROBOT}):
            for beside, n in (([], 80), ([BAN], 20)):
                strategy = [{"name": "constrain", **constraint}, *beside]
                outcomes = llm.batch([PROMPT] * n, strategy=strategy, seed=0, max_tokens=96, concurrency=8)
                results = [outcome.result async for outcome in outcomes if outcome.result]
                row[1] += sum(is_valid(result.text, constraint) for result in results)
                row.append(f"{statistics.fmean(result.usage.requests for result in results):.1f}")
    print(row, file=sys.stderr)
    return row


if __name__ == "__main__":
    rows = [asyncio.run(measure("local", f"local:{MODEL}"))]
    with llama_server() as url:
        rows.append(asyncio.run(measure("llama.cpp", url)))
    with ollama_server() as url:
        rows.append(asyncio.run(measure("Ollama", url, model="continuing")))
    report("constrain", [["", "valid", "requests: regex", "with a ban", "schema", "with a ban"], *rows])
