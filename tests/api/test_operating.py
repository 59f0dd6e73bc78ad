"""What an operator leans on: readiness, metrics, spans, model names, and limits on a whole request."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.openai_api import Limits
from forkpoint.openai_api.request import ChatRequest
from forkpoint.openai_api.routes import ROUTES
from forkpoint.openai_api.sampler_fields import SamplerFields
from forkpoint.testing import ToyModel
from tests.support.agents import QUESTION, WEATHER, ToolServer, after_call, served
from tests.support.helpers import constant, toy
from tests.support.http_server import Reply
from tests.support.simulated import UNPROBED, Simulated, error

CHAT = "/v1/chat/completions"
HI = ToyModel.script("Hi")


@asynccontextmanager
async def http(llm, **options):
    async with served(llm, **options) as url, httpx.AsyncClient(base_url=url.removesuffix("/v1")) as client:
        yield client


@pytest.mark.parametrize("lists_models", [True, False])
async def test_readiness_follows_the_backend(serve, lists_models):
    simulated = Simulated(HI)
    is_down = False

    def handler(request):
        still_answers = lists_models and request.method == "GET"
        return error(503, "Down") if is_down and not still_answers else simulated(request)

    server, llm = await serve(handler, max_retries=0, **UNPROBED)
    async with http(llm, key="sesame-open") as client:
        assert [(await client.get("/ready")).status_code for _ in range(3)] == [200] * 3
        assert len(server.bodies) == 1  # only the first costs a token
        is_down = True
        if lists_models:  # then only a call shows it
            await client.post(
                CHAT, json={"messages": QUESTION}, headers={"authorization": "Bearer sesame-open"}
            )
        assert [(await client.get(path)).status_code for path in ("/ready", "/health")] == [503, 200]
        is_down = False
        assert (await client.get("/ready")).status_code == 200


@pytest.mark.parametrize("listing", [Reply([{"id": "m"}]), error(401, "Bad bearer token")])
async def test_readiness_does_not_rest_on_the_form_of_a_model_list(serve, listing):
    simulated = Simulated(HI)
    _, llm = await serve(
        lambda it: listing if it.method == "GET" else simulated(it), model="m", dialect="together"
    )
    async with http(llm) as client:
        assert (await client.get("/ready")).status_code == 200


@pytest.mark.parametrize(
    ("message", "headers", "expected"),
    [
        ("You exceeded your current quota.", {}, (None, "false", "insufficient_quota")),
        ("Slow down.", {"retry-after": "600"}, ("600", "false", "backend_error")),
        ("Slow down.", {"retry-after": "7"}, ("7", "true", "backend_error")),
    ],
)
async def test_a_backends_429_keeps_its_meaning(serve, message, headers, expected):
    _, llm = await serve(
        lambda _: Reply({"error": {"message": message}}, 429, headers), max_retries=0, **UNPROBED
    )
    async with http(llm) as client:
        refused = await client.post(CHAT, json={"messages": QUESTION})
    advice = refused.headers.get("retry-after"), refused.headers["x-should-retry"]
    assert (*advice, refused.json()["error"]["code"]) == expected


@pytest.mark.parametrize(
    "fault", ['strategy = { name = "ban", file = "secret.txt" }', 'api_key_env = "SECRET"']
)
async def test_a_broken_profile_is_logged_at_the_start_and_is_no_fault_of_the_callers(
    tmp_path, caplog, fault
):
    config = tmp_path / "forkpoint.toml"
    config.write_text(f'[profiles.clean]\nbackend = "http://127.0.0.1:1/v1"\n{fault}')
    async with http(fp.connect(toy(HI).backend, config=config)) as client:
        assert "secret" in caplog.text.lower()
        refused = await client.post(CHAT, json={"model": "clean", "messages": QUESTION})
    assert (refused.status_code, "secret" in refused.text.lower()) == (503, False)


async def test_metrics():
    async with http(toy(HI, window=0)) as client:
        await client.post(
            CHAT, json={"messages": QUESTION, "stream": True, "strategy": {"name": "ban", "phrases": "x"}}
        )
        await client.post("/v1/responses", json={"input": 1})
        await client.get("/v1/anything-at-all")
        families = text_string_to_metric_families((await client.get("/metrics")).text)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("forkpoint_requests_total", "/chat/completions", "200"): 1,
        ("forkpoint_requests_total", "/responses", "400"): 1,
        ("forkpoint_requests_total", "other", "404"): 1,
        ("forkpoint_first_chunk_seconds_count", "/chat/completions"): 1,
        ("forkpoint_backend_requests_total",): 1,
        ("forkpoint_tokens_total", "kept"): 2,
        ("forkpoint_fidelity_notes_total", "redrawn"): 1,
        ("forkpoint_requests_running",): 0,
    }
    assert {key: values.get(key) for key in expected} == expected


async def test_metrics_need_the_key():
    async with http(toy(HI), key="sesame-open") as client:
        assert (await client.get("/metrics")).status_code == 401


@pytest.mark.parametrize(("model", "status"), [("forkpoint", 200), ("toy", 200), ("gpt-4o", 404)])
async def test_unknown_models_are_refused_only_if_asked(model, status):
    for only_known, expected in ((True, status), (False, 200)):
        async with http(toy(HI), only_known_models=only_known) as client:
            reply = await client.post(CHAT, json={"model": model, "messages": QUESTION})
            assert (reply.status_code, (await client.get(f"/v1/models/{model}")).status_code) == (
                expected,
            ) * 2


@pytest.mark.parametrize(("key", "status"), [(None, 200), ("sesame-open", 400)])
async def test_a_pattern_is_taken_where_only_the_user_can_ask(serve, key, status):
    _, llm = await serve(ToolServer(), **UNPROBED)
    schema = {"properties": {"city": {"type": "string", "pattern": "^P"}}}
    body = {
        "messages": QUESTION,
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
    }
    async with http(llm, key=key) as client:
        assert (
            await client.post(CHAT, json=body, headers={"authorization": f"Bearer {key}"})
        ).status_code == status


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": QUESTION, "n": 3}),
        (CHAT, {"messages": QUESTION, "strategy": {"name": "vote", "width": 3}}),
        ("/v1/completions", {"prompt": ["a", "b", "c"]}),
    ],
)
async def test_samples_times_their_length_is_bounded(route, fields):
    async with http(toy(HI), limits=Limits(total_tokens=30)) as client:
        replies = [await client.post(route, json={**fields, "max_tokens": length}) for length in (10, 11)]
    assert [reply.status_code for reply in replies] == [200, 400]
    assert "total_tokens" in replies[1].text


ODD_VALUES = [
    10**400,
    -(10**30),
    1e308,
    1e-308,
    10**6,
    0,
    -1,
    True,
    "",
    "x",
    [],
    [None],
    [{}],
    [[]],
    {"type": []},
]
BODIES = {
    "/chat/completions": {"messages": QUESTION},
    "/completions": {"prompt": "x"},
    "/fim/completions": {"prompt": "x"},
    "/messages": {"messages": QUESTION},
    "/responses": {"input": "x"},
}
OWN_FIELDS = [
    *("prompt", "suffix", "echo", "input", "instructions", "previous_response_id", "store"),
    *("max_output_tokens", "text", "reasoning", "include", "metadata"),
    *("system", "thinking", "output_config", "stop_sequences"),
    *("n_predict", "n_probs", "stop_sequence", "trim_stop", "enable_thinking", "custom_params"),
    *("structured_outputs", "json_schema", "repeat_last_n"),
]


async def statuses(llm, bodies):
    async with llm.http_client() as client:
        return {json.dumps(body): (await client.post(route, json=body)).status_code for route, body in bodies}


@pytest.mark.parametrize("route", ROUTES)
async def test_no_value_of_a_field_gives_a_500(route):
    llm = fp.connect(toy(constant({"a": 0.6, "b": 0.3, "": 0.1})).backend, max_tokens=3)
    names = [*ChatRequest.__struct_fields__, *SamplerFields.__struct_fields__, *OWN_FIELDS]
    bodies = [(route, {**BODIES[route], name: value}) for name in names for value in ODD_VALUES]
    assert [body for body, status in (await statuses(llm, bodies)).items() if status == 500] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", specs.names())
async def test_no_number_for_a_strategys_setting_gives_a_500(name):
    llm = fp.connect(toy(constant({"a": 0.6, "b": 0.4})).backend, max_tokens=4, max_requests=50)
    example = {key: value for key, value in specs.example(name).items() if not callable(value)}
    strategies = [
        {**example, setting: value} for setting in specs.lookup(name).fields() for value in ODD_VALUES[:7]
    ]
    bodies = [
        ("/chat/completions", {"messages": QUESTION, "seed": 0, "strategy": strategy})
        for strategy in strategies
    ]
    assert [body for body, status in (await statuses(llm, bodies)).items() if status == 500] == []


async def test_a_socket_that_never_finishes_a_header_is_dropped(serve):
    upstream, _ = await serve(Simulated(constant({"a": 1}), token_seconds=0.1))
    flags = ["--backend", upstream.url, "--port", "0", "--limit", "body_seconds=0.3"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "forkpoint", "serve", *flags, stderr=asyncio.subprocess.PIPE
    )
    try:
        async with asyncio.timeout(60):
            port = int(re.search(rb":(\d+)/v1", await process.stderr.readline())[1])
            for before in (b"", b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(before + b"POST /v1/chat")
                assert (b"200 OK" in await reader.read()) == bool(before)
                writer.close()
            async with httpx.AsyncClient() as client:  # a reply may take longer than that
                body = {"messages": QUESTION, "max_tokens": 8}
                assert (await client.post(f"http://127.0.0.1:{port}{CHAT}", json=body)).is_success
    finally:
        process.terminate()
        await process.wait()


@pytest.fixture
def spans(monkeypatch):
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


async def test_a_call_and_its_requests_are_spans_without_text(serve, spans):
    _, llm = await serve(ToolServer(), strategy={"name": "ban", "phrases": "sunny"}, **UNPROBED)
    result = await llm.generate("A secret", max_tokens=9)
    *requests, call = spans()
    assert (call.name, len(requests)) == ("chat m", result.usage.requests)
    assert {request.parent.span_id for request in requests} == {call.context.span_id}
    assert (
        sum(request.attributes["forkpoint.request.input_tokens"] for request in requests)
        == result.usage.prompt_tokens
    )
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.usage.input_tokens": result.usage.prompt_tokens,
        "gen_ai.response.finish_reasons": ("stop",),
        "forkpoint.strategy": "ban",
        "forkpoint.fidelity.codes": result.fidelity.codes,
    }
    assert expected.items() <= dict(call.attributes).items()
    assert not re.search("secret|sunny|Paris", "".join(span.to_json() for span in spans()))


async def test_text_is_in_a_span_if_asked(spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    await toy(HI).generate("Hello")
    attributes = spans()[-1].attributes
    assert json.loads(attributes["gen_ai.input.messages"])[0]["parts"] == [
        {"type": "text", "content": "Hello"}
    ]
    assert json.loads(attributes["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "Hi"}]


async def test_a_span_has_the_calls_the_seed_and_the_server(serve, spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    _, llm = await serve(ToolServer(), **UNPROBED)
    result = await llm.generate(after_call(), tools=[WEATHER], tool_choice="required", seed=3)
    attributes = spans()[-1].attributes
    kinds = [[part["type"] for part in it["parts"]] for it in json.loads(attributes["gen_ai.input.messages"])]
    assert kinds == [["text"], ["tool_call"], ["tool_call_response"]]
    assert json.loads(attributes["gen_ai.output.messages"])[0]["parts"][0]["name"] == "get_weather"
    assert (attributes["gen_ai.request.seed"], attributes["server.address"]) == (3, "127.0.0.1")
    assert (
        sum(it.attributes.get("gen_ai.usage.input_tokens", 0) for it in spans()) == result.usage.prompt_tokens
    )


async def test_a_failure_is_in_the_span_by_its_type_alone(serve, spans):
    _, llm = await serve(lambda _: error(401, "No secret"), **UNPROBED)
    with pytest.raises(fp.BackendError):
        await llm.generate("x")
    assert [span.attributes["error.type"] for span in spans()] == ["BackendError"] * 2
    assert "secret" not in "".join(span.to_json() for span in spans())
