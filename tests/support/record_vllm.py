"""Check a real vLLM that serves the test model, and record its replies for tests/servers/test_vllm.py.

Start it with --enable-auto-tool-choice --tool-call-parser hermes --chat-template tests/support/tools.jinja.

python -m tests.support.record_vllm http://127.0.0.1:8000/v1
"""

import asyncio
import sys
from pathlib import Path

import forkpoint as fp
from forkpoint.testing import check_backend
from tests.support.agents import CITY_FORMAT, PRIMED, QUESTION, WEATHER
from tests.support.helpers import Avoid
from tests.support.http_server import HttpServer
from tests.support.recording import Recorder

RECORDING = Path(__file__).parents[1] / "servers" / "vllm_replies.json"

_WITH_TOOLS = {"tools": [WEATHER], "strategy": [Avoid("Paris"), "greedy"], "max_tokens": 40}

CALLS = {
    "greedy": {"prompt": "What is the capital of France?", "strategy": "greedy", "max_tokens": 12},
    "characters": {"raw": " café 你好 🐉" * 6, "strategy": "greedy", "max_tokens": 9},
    "diverse": {
        "prompt": "Tell a story.",
        "strategy": "diverse",
        "n": 2,
        "prefill": "Once upon a",
        "max_tokens": 3,
    },
    # The target is greedy and the drafts are hot, so that they get rejected.
    "rejections": {
        "prompt": "What is the capital of France?",
        "strategy": ["greedy", {"name": "sample", "temperature": 2}],
        "max_tokens": 7,
    },
    "call": {"prompt": PRIMED, **_WITH_TOOLS},
    "required": {"prompt": QUESTION, "tool_choice": "required", **_WITH_TOOLS},
    "named": {"prompt": QUESTION, "tool_choice": "get_weather", **_WITH_TOOLS},
    "typed": {"prompt": QUESTION, "response_format": CITY_FORMAT, **_WITH_TOOLS},
    "prose": {"prompt": QUESTION, **_WITH_TOOLS, "max_tokens": 8},
}
SCORED = [504, 3575, 282, 4649, 314, 7042]


def is_vocabulary_page(request):
    """These are too large to record, and the replay answers them from the tokenizer."""
    return request.path == "/detokenize" and len(request.body["tokens"]) > 10_000


async def main(url):
    for dialect in ("vllm", "generic"):
        async with fp.connect(url, dialect=dialect) as llm:
            await check_backend(llm.backend)
            print(f"conforms: {await llm.backend.describe()}")

    recorder = Recorder(url, is_left_out=is_vocabulary_page)
    async with HttpServer(recorder) as proxy, fp.connect(proxy.url) as llm:
        for name, call in CALLS.items():
            result = await llm.generate(seed=0, **call)
            print(name, [it.to_message() for it in result.samples], result.fidelity)
        print(await llm.score(SCORED))
        try:
            await llm.generate(token_ids=[60_000])
        except fp.BackendError as error:
            print(error)
    recorder.save(RECORDING)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
