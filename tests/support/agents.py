"""Tools for tests, a simulated server that calls them, and the API on a real socket."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from forkpoint.openai_api import make_app
from forkpoint.testing import END, ToyModel
from tests.support.http_server import streamed
from tests.support.simulated import Simulated, chunk

TOOL_TEMPLATE = Path(__file__).with_name("tools.jinja")

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": CITY}}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def after_call(result="sunny"):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'},
    }
    return [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


# The test model was not trained on tools, but it does copy a pattern.
PRIMED = [*(message for _ in range(4) for message in after_call()), *QUESTION]


def forecast(text):
    """Left alone it says that it is sunny in Paris. Its second choice is warm."""
    rows = {b"": {"It is": 1.0}, b"It is": {" sunny": 1 - 1e-6, " warm": 1e-6}}
    return rows.get(text) or ({END: 1.0} if text.endswith(b".") else {" in Paris.": 1.0})


def call_chunks(name, arguments='{"city": "Paris"}', index=0, id="call_1"):
    opening = {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}
    rest = [{"index": index, "function": {"arguments": part}} for part in (arguments[:5], arguments[5:])]
    return [chunk(tool_calls=[delta]) for delta in (opening, *rest)]


@dataclass
class ToolServer(Simulated):
    """Calls the first tool until it has a result, obeys a schema, and otherwise writes the forecast."""

    toy: ToyModel = ToyModel(forecast)  # noqa: RUF009

    def __call__(self, request):
        body = request.body or {"messages": []}
        answered = any(message["role"] == "tool" for message in body["messages"])
        if body.get("tools") and (not answered or "tool_choice" in body):
            return streamed(*call_chunks(body["tools"][0]["function"]["name"]), chunk(finish="tool_calls"))
        if "response_format" in body:
            return streamed(chunk('{"city": '), chunk('"Paris"}'), chunk(finish="stop"))
        return super().__call__(request)


@asynccontextmanager
async def served(llm, **options):
    """The base URL of the ASGI app, on uvicorn in this event loop."""
    config = uvicorn.Config(
        make_app(llm, **options), log_config=None, lifespan="off", ws="none", access_log=False
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server._serve([listener]))  # `serve` would take over the signals
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            await running


def events_of(text):
    return [
        line if line == "[DONE]" else json.loads(line)
        for line in text.replace("data: ", "").split("\n\n")[:-1]
    ]
