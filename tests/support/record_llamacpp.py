"""Check a newer llama.cpp than conda-forge has, and record it for tests/servers/test_llamacpp_current.py.

Serve the test model from its own folder, since the replies name the file by the path that it was given.

python -m tests.support.record_llamacpp http://127.0.0.1:8080/v1
"""

import asyncio
import sys
from pathlib import Path

import httpx

import forkpoint as fp
from forkpoint.testing import check_backend
from tests.support.agents import CITY_FORMAT, QUESTION
from tests.support.http_server import HttpServer
from tests.support.recording import Recorder

RECORDING = Path(__file__).parents[1] / "servers" / "llamacpp_replies.json"

_CAPITAL = "What is the capital of France?"
# The server's own penalty looks back 64 tokens, which is not as far as "Paris".
_FAR_BACK = "The capital of France is Paris." + " 1 2 3 4 5" * 10 + " The capital of France is"

CALLS = {
    "greedy": {"prompt": _CAPITAL, "strategy": "greedy", "max_tokens": 12},
    "ban": {
        "prompt": _CAPITAL,
        "strategy": [{"name": "ban", "phrases": ["Paris"], "ranks": 3}, "greedy"],
        "max_tokens": 8,
    },
    # The target is greedy and the drafts are hot, so that they get rejected.
    "rejections": {
        "prompt": _CAPITAL,
        "strategy": ["greedy", {"name": "sample", "temperature": 2}],
        "max_tokens": 7,
    },
    "penalty": {
        "raw": _FAR_BACK,
        "strategy": {"name": "sample", "temperature": 0, "repetition_penalty": 5},
        "max_tokens": 1,
    },
    "typed": {"prompt": QUESTION, "response_format": CITY_FORMAT, "strategy": "greedy", "max_tokens": 20},
}

TRIED_FOR_LIMITS = [
    *("n_predict", "n_probs", "seed", "id_slot", "temperature", "top_k", "top_p", "min_p", "dynatemp_range"),
    *("mirostat", "repeat_last_n", "dry_penalty_last_n", "presence_penalty", "frequency_penalty"),
]
"""Each is sent once as −2. A refusal states the field's range."""


async def main(url):
    for dialect in ("llamacpp", "generic"):
        async with fp.connect(url, dialect=dialect) as llm:
            await check_backend(llm.backend)
            print(f"conforms: {await llm.backend.describe()}")

    recorder = Recorder(url)
    async with HttpServer(recorder) as proxy, fp.connect(proxy.url) as llm, httpx.AsyncClient() as http:
        for name, call in CALLS.items():
            result = await llm.generate(seed=0, **call)
            print(name, repr(result.text), result.fidelity)
        for field in TRIED_FOR_LIMITS:
            body = {"prompt": "a", "n_predict": 1, "response_fields": ["stop"], field: -2}
            reply = await http.post(proxy.url.removesuffix("/v1") + "/completion", json=body)
            print(field, reply.text)
    recorder.save(RECORDING)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
