"""What makes the server safe to leave running."""

import asyncio
import json
import logging
import os
import re
import signal
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.core import json_schema
from forkpoint.openai_api import Limits
from tests.support.agents import QUESTION, events_of, served
from tests.support.helpers import constant, toy
from tests.support.http_server import HttpServer, eventually
from tests.support.simulated import UNPROBED, Simulated, error

ENDLESS = constant({"a": 1.0})
CHAT = "/chat/completions"


@asynccontextmanager
async def http(llm=None, **options):
    async with served(llm or toy(ENDLESS), **options) as url, httpx.AsyncClient(base_url=url) as client:
        yield client


def body(**fields):
    return {"messages": QUESTION, "max_tokens": 2, **fields}


def tool(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@dataclass(frozen=True)
class Plugin(fp.Rule):
    plain_text = ("words",)
    words: tuple[str, ...] = ()
    path: str = ""

    def review(self, kept, run):
        return None


@pytest.fixture(autouse=True)
def _plugin(monkeypatch):
    monkeypatch.setitem(specs._BUILT_IN, "plugin", Plugin)


@pytest.mark.parametrize(
    ("limit", "most", "fields"),
    [
        ("n", 256, lambda size: {"n": size}),
        ("max_tokens", 131_072, lambda size: {"max_completion_tokens": size, "stop": "a"}),
        ("nesting", 64, lambda size: {"metadata": nested(size - 1)}),
        ("messages", 10_000, lambda size: {"messages": QUESTION * size}),
        (
            "schema_properties",
            1000,
            lambda size: {"tools": tool({"default": {"properties": dict.fromkeys(map(str, range(size)))}})},
        ),
        ("pattern_repeats", 200, lambda size: {"tools": tool({"pattern": f"(a{{100}}){{{size}}}"})}),
        ("stops", 64, lambda size: {"stop": ["x"] * size}),
        ("phrase_length", 1000, lambda size: {"stop": "x" * size}),
        ("phrase_length", 1000, lambda size: {"strategy": {"name": "plugin", "words": ["x" * size]}}),
        ("phrases", 20_000, lambda size: {"strategy": {"name": "plugin", "words": ["x"] * size}}),
        (
            "phrase_characters",
            1000,
            lambda size: {"strategy": {"name": "plugin", "words": ["x" * 1000] * size}},
        ),
        ("ranks", 128, lambda size: {"logprobs": True, "top_logprobs": size}),
        ("ranks", 128, lambda size: {"strategy": {"name": "deepconf", "ranks": size}}),
        ("n", 256, lambda size: {"strategy": {"name": "vote", "width": size}}),
        ("rules", 16, lambda size: {"strategy": ["plugin"] * size}),
        ("max_requests", 20_000, lambda size: {"max_requests": size}),
        ("max_billed_tokens", 50_000_000, lambda size: {"max_billed_tokens": size}),
    ],
)
async def test_a_request_passes_at_each_limit_and_fails_past_it(limit, most, fields):
    async with http(limits=Limits(schema_patterns=True, grammar_seconds=60)) as client:
        at, past = [await client.post(CHAT, json=body(**fields(size))) for size in (most, most + 1)]
    assert (at.status_code, past.status_code) == (200, 400)
    assert f"({limit})" in past.json()["error"]["message"]


DOUBLING = {f"d{depth}": {"allOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2} for depth in range(30)}


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        ("body_values", {"metadata": [[]] * 300_000}),
        ("body_values", {"metadata": ['\\"', ""] * 260_000}),
        ("total_logprobs", {"n": 256, "max_tokens": 4096, "logprobs": True, "top_logprobs": 20}),
        ("total_logprobs", {"max_tokens": 30_000, "strategy": "deepconf"}),
        ("schema_parts", {"tools": tool({"$defs": DOUBLING, "$ref": "#/$defs/d0"})}),
        ("schema_parts", {"json_schema": {"anyOf": [{"$ref": "#"}]}}),
        ("schema_characters", {"strategy": {"name": "constrain", "schema": {"const": "a" * 1_000_000}}}),
        ("marked_phrases", {"banned_strings": ["a* b"] * 1001}),
        ("marked_phrases", {"banned_strings": [" a", "b*"] * 501}),
        ("pattern_repeats", {"regex": "(x|y)((a{1000}){1000}){1000}"}),
    ],
)
async def test_a_request_that_would_hold_the_server_is_refused_by_a_limit(limit, fields):
    async with http() as client:
        reply = await client.post(CHAT, json=body(**fields))
    assert (reply.status_code, f"({limit})" in reply.text) == (400, True)


async def test_punctuation_in_a_text_is_no_value():
    async with http(limits=Limits(body_values=50)) as client:
        messages = [{"role": "user", "content": '[{\\", ' * 100}]
        assert (await client.post(CHAT, json=body(messages=messages))).is_success


async def test_a_grammar_that_is_slow_to_compile_is_refused():
    async with http(limits=Limits(grammar_seconds=1e-9)) as client:
        assert (
            "(grammar_seconds)" in (await client.post(CHAT, json=body(tools=tool({"type": "object"})))).text
        )


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"^(a|aa)+$"}, "a" * 80 + "."),
        ({"patternProperties": {r"^(a|aa)+$": {}}, "additionalProperties": False}, {"a" * 80 + ".": 1}),
        ({"$defs": {**DOUBLING, "d30": {}}, "$ref": "#/$defs/d0"}, {}),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"allOf": [{"$ref": "#"}] * 2}},
            nested(40),
        ),
    ],
)
async def test_checking_a_reply_ends_in_time(schema, value, monkeypatch):
    monkeypatch.setattr(json_schema, "_CHECK_SECONDS", 0.05)
    assert "took over" in await json_schema.violation(json.dumps(value), schema)


@pytest.mark.parametrize(("value", "is_valid"), [({"é1": 1}, True), ({"é1": ""}, False), ({"1": 1}, False)])
async def test_patterns_of_keys_are_checked(value, is_valid):
    schema = {"patternProperties": {r"^\p{L}": {"type": "integer"}}, "additionalProperties": False}
    assert (await json_schema.violation(json.dumps(value), schema) is None) == is_valid


@pytest.mark.parametrize("limits", [Limits(max_requests=3), Limits(max_billed_tokens=20)])
async def test_the_upstream_budget_holds_unasked(limits):
    async with http(toy(ENDLESS, draft_length=1), limits=limits) as client:
        reply = (await client.post(CHAT, json=body(strategy="entropy", max_tokens=50))).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert 0 < reply["forkpoint"]["usage"]["requests"] <= 3


async def test_a_body_that_is_too_large_too_deep_too_slow_or_not_json():
    async def pieces(count, pause=0.0):
        for _ in range(count):
            yield b" " * 100_000
            await asyncio.sleep(pause)

    async with http(limits=Limits(body_bytes=300_000, body_seconds=0.5)) as client:
        contents = [
            b" " * 300_001,
            pieces(4),
            pieces(1, 0.8),
            b'{"a":' * 50_000,
            b"{",
            b"[]",
            b'{"a": "\xff"}',
        ]
        replies = [await client.post(CHAT, content=content) for content in contents]
        assert [reply.status_code for reply in replies] == [413, 413, 408, 400, 400, 400, 400]
        assert all(reply.json()["error"]["message"] for reply in replies)
        assert (await client.post(CHAT, content=b"\xef\xbb\xbf" + json.dumps(body()).encode())).is_success
        assert (await client.get(CHAT)).status_code == 405


async def test_a_full_queue_is_a_429_until_there_is_room():
    llm = toy(ENDLESS, token_seconds=0.05)
    async with http(llm, limits=Limits(queue=2)) as client:
        calls = [asyncio.create_task(client.post(CHAT, json=body(max_tokens=1000))) for _ in range(2)]
        await eventually(lambda: len(llm._running) == 2)
        refused = await client.post(CHAT, json=body())
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for call in calls:
            call.cancel()
        await eventually(lambda: not llm._running)
        assert (await client.post(CHAT, json=body())).is_success


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backend": "http://127.0.0.1:1/v1", "strict": True}, "'backend' is not applied"),
        ({"extra_body": {"grammar": "x"}, "strict": True}, "'extra_body' is not applied"),
        ({"strategy": {"name": "plugin", "path": "words.txt"}}, "cannot set path"),
        ({"strategy": "os:system"}, "Unknown strategy"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "takes only"),
        ({"tools": tool({"properties": {"a": {"$ref": "other.json"}}})}, "within the schema"),
        ({"tools": tool({"properties": {"enum": {"anyOf": [{"pattern": "a+"}]}}})}, "no regular expressions"),
        ({"tools": tool({"$ref": "#/default", "default": {"pattern": "a+"}})}, "no regular expressions"),
    ],
)
async def test_a_request_cannot_name_a_url_a_file_a_pattern_or_code(fields, message):
    async with http(limits=Limits()) as client:
        reply = await client.post(CHAT, json=body(**fields))
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


async def test_an_argument_may_be_named_pattern():
    async with http(limits=Limits()) as client:
        reply = await client.post(
            CHAT, json=body(tools=tool({"properties": {"pattern": {"type": "string"}}}))
        )
    assert reply.status_code == 200


async def test_the_key_guards_everything_but_health():
    async with http(key="sesame-open") as client:
        for given, status in [
            ("", 401),
            ("Bearer sesame", 401),
            ("Basic sesame-open", 401),
            ("Bearer sesame-open", 200),
        ]:
            headers = {"authorization": given, "host": "llm.example"}
            assert (await client.post(CHAT, json=body(), headers=headers)).status_code == status
            assert (await client.get("/models", headers=headers)).status_code == status
        assert (await client.get(client.base_url.join("/health"))).json() == {"status": "ok"}


async def test_without_a_key_a_web_page_cannot_use_it():
    cases = [
        ({"host": "page.example"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
    ]
    async with http() as client:
        for headers, status in [*cases, ({"host": "[::1]:80", "origin": "http://localhost:3000"}, 200)]:
            assert (await client.post(CHAT, json=body(), headers=headers)).status_code == status


@pytest.mark.parametrize("log_prompts", [False, True])
async def test_logs_hold_no_keys_and_no_prompts_unless_asked(serve, caplog, log_prompts):
    @dataclass(frozen=True)
    class Buggy(fp.Rule):
        def review(self, kept, run):
            raise KeyError(QUESTION)

    caplog.set_level(logging.DEBUG, "forkpoint")
    _, llm = await serve(
        lambda it: error(400, f"{it.body} {it.headers}"), api_key="sk-upstream-key", **UNPROBED
    )
    for backend, status in (
        (llm, 400),
        (fp.Client(toy(ENDLESS).backend, strategy=Buggy()), 500),
        (None, 200),
    ):
        async with http(backend, key="sk-served-key", log_prompts=log_prompts) as client:
            await client.post(CHAT, json=body(), headers={"authorization": "Bearer sk-wrong-key"})
            reply = await client.post(CHAT, json=body(), headers={"authorization": "Bearer sk-served-key"})
        assert (reply.status_code, "sk-" in reply.text) == (status, False)
    assert "in review" in caplog.text
    assert ("Paris" in caplog.text, "sk-" in caplog.text) == (log_prompts, False)


async def forkpoint_serve(*arguments, **env):
    command = [sys.executable, "-m", "forkpoint", "serve", "--port", "0", *arguments]
    return await asyncio.create_subprocess_exec(
        *command, stderr=asyncio.subprocess.PIPE, env={**os.environ, **env}
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], b"FORKPOINT_SERVE_KEY"),
        (["--limit", "qeue=2"], b"Did you mean 'queue'"),
        (["--backend", "local:", "--workers", "2"], b"its own copy of the local model"),
    ],
)
async def test_it_refuses_to_start(arguments, message):
    process = await forkpoint_serve("--backend", "http://127.0.0.1:1/v1", *arguments)
    assert message in (await process.communicate())[1]
    assert process.returncode == 2


@pytest.mark.parametrize(("drain", "workers"), [("60", "1"), ("0", "1"), ("0", "2")])
async def test_sigterm_drains(drain, workers):
    async with HttpServer(Simulated(constant({"a": 0.6, "b": 0.4}), token_seconds=0.02)) as upstream:
        options = ["--strategy", "greedy", "--drain", drain, "--workers", workers]
        process = await forkpoint_serve("--backend", upstream.url, *options)
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", (await process.stderr.readline()).decode())[0]
            async with (
                httpx.AsyncClient(timeout=60) as client,
                client.stream(
                    "POST", url + CHAT, json=body(stream=True, max_tokens=50 if int(drain) else 5000)
                ) as reply,
            ):
                process.send_signal(signal.SIGTERM)
                *chunks, done = events_of((await reply.aread()).decode())
            assert await asyncio.wait_for(process.wait(), 10) == 0
        finally:
            if process.returncode is None:
                process.kill()
    assert done == "[DONE]"
    if int(drain):
        assert "".join(it["choices"][0]["delta"].get("content", "") for it in chunks) == "a" * 50
    else:
        assert chunks[-1]["error"]["code"] == "shutting_down"
