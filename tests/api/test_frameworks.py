"""The real agent frameworks, in process and over a socket. A simulated server plays a tool-trained model."""

import asyncio
import json
import re
from contextlib import AsyncExitStack
from typing import Literal

import agents
import anthropic
import httpx2
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import forkpoint as fp
from forkpoint.backends.remote import RemoteBackend
from forkpoint.testing import check_backend
from tests.support.agents import ToolServer, call_chunks, served
from tests.support.helpers import Avoid
from tests.support.http_server import HttpServer, streamed
from tests.support.simulated import UNPROBED, chunk

pytestmark = pytest.mark.slow

agents.set_tracing_disabled(True)

ASK, STEERED = "What is the weather in Paris?", "It is warm in Paris."


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Oslo"]


@pytest.fixture
def asked():
    return []


@pytest.fixture
def get_weather(asked):
    def get_weather(city: Literal["Paris", "Oslo"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is sunny."

    return get_weather


@pytest.fixture(params=["in process", "socket"])
async def client(request, serve):
    _, llm = await serve(ToolServer(), strategy={"name": "ban", "phrases": "sunny"}, **UNPROBED)
    async with AsyncExitStack() as stack:
        if request.param == "in process":
            yield llm.openai()
        else:
            url, http = await stack.enter_async_context(served(llm)), httpx2.AsyncClient()
            yield await stack.enter_async_context(
                openai.AsyncOpenAI(base_url=url, api_key="x", http_client=http)
            )


def pydantic_agent(client, **options):
    return pydantic_ai.Agent(OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client)), **options)


def openai_agent(client, **options):
    return agents.Agent("test", model=agents.OpenAIChatCompletionsModel("any", client), **options)


def langchain_model(client, **options):
    where = {"base_url": str(client.base_url), "api_key": "x", "http_async_client": client._client}
    return ChatOpenAI(model="any", use_responses_api=False, max_retries=0, **where, **options)


async def test_pydantic_ai(client, get_weather, asked):
    assert (await pydantic_agent(client).run(ASK)).output == STEERED
    assert (await pydantic_agent(client, tools=[get_weather]).run(ASK)).output == STEERED
    async with pydantic_agent(client, tools=[get_weather]).run_stream(ASK) as run:
        pieces = [text async for text in run.stream_text(delta=True, debounce_by=None)]
    assert ("".join(pieces), len(pieces) > 1, asked) == (STEERED, True, ["Paris"] * 2)
    for output in (Place, pydantic_ai.NativeOutput(Place)):
        assert (await pydantic_agent(client, output_type=output).run(ASK)).output == Place(city="Paris")


async def test_openai_agents(client, get_weather, asked):
    tools = [agents.function_tool(get_weather)]
    assert (await agents.Runner.run(openai_agent(client), ASK)).final_output == STEERED
    assert (await agents.Runner.run(openai_agent(client, tools=tools), ASK)).final_output == STEERED
    run = agents.Runner.run_streamed(openai_agent(client, tools=tools), ASK)
    raw = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    pieces = [data.delta for data in raw if data.type == "response.output_text.delta"]
    assert ("".join(pieces), len(pieces) > 1) == (STEERED, True)
    typed = await agents.Runner.run(openai_agent(client, tools=tools, output_type=Place), ASK)
    assert (typed.final_output, asked) == (Place(city="Paris"), ["Paris"] * 3)


async def test_langchain(client, get_weather, asked):
    model, weather = langchain_model(client), tool(get_weather)
    assert (await model.ainvoke(ASK)).content == STEERED
    pieces = [chunk.content async for chunk in model.astream(ASK) if chunk.content]
    assert ("".join(pieces), len(pieces) > 1) == (STEERED, True)
    first = await model.bind_tools([weather]).ainvoke(ASK)
    second = await model.bind_tools([weather]).ainvoke([ASK, first, weather.invoke(first.tool_calls[0])])
    assert (second.content, asked) == (STEERED, ["Paris"])
    for method in ("json_schema", "function_calling"):
        assert await model.with_structured_output(Place, method=method).ainvoke(ASK) == Place(city="Paris")


@pytest.fixture
async def base_url_alone(serve, monkeypatch):
    """Each framework at its defaults, told only where OpenAI is. Gives the routes that were asked."""
    _, llm = await serve(ToolServer(), strategy={"name": "ban", "phrases": "sunny"}, **UNPROBED)
    async with served(llm) as url, httpx2.AsyncClient() as http:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "x")

        async def routes():
            metrics = (await http.get(url.removesuffix("/v1") + "/metrics")).text
            return set(re.findall(r'forkpoint_requests_total{route="(.*?)",status="(\d+)"', metrics))

        yield routes


async def test_pydantic_ai_at_its_defaults(base_url_alone, get_weather, asked):
    async with pydantic_ai.Agent("openai:any", tools=[get_weather]) as agent:
        assert (await agent.run(ASK)).output == STEERED
        async with agent.run_stream(ASK) as run:
            assert await run.get_output() == STEERED
    async with pydantic_ai.Agent("openai:any", output_type=Place) as typed:
        assert (await typed.run(ASK)).output == Place(city="Paris")
    assert (asked, await base_url_alone()) == (["Paris"] * 2, {("/responses", "200")})


async def test_openai_agents_at_its_defaults(base_url_alone, get_weather, asked):
    agent = agents.Agent("test", tools=[agents.function_tool(get_weather)])
    assert (await agents.Runner.run(agent, ASK)).final_output == STEERED
    run = agents.Runner.run_streamed(agent, ASK)
    raw = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    assert "".join(data.delta for data in raw if data.type == "response.output_text.delta") == STEERED
    assert (await agents.Runner.run(agent.clone(output_type=Place), ASK)).final_output == Place(city="Paris")
    assert (asked, await base_url_alone()) == (["Paris"] * 3, {("/responses", "200")})


@pytest.mark.parametrize(
    ("options", "route"), [({}, "/chat/completions"), ({"use_responses_api": True}, "/responses")]
)
async def test_langchain_at_its_defaults(base_url_alone, get_weather, asked, options, route):
    model, weather = ChatOpenAI(model="any", **options), tool(get_weather)
    first = await model.bind_tools([weather]).ainvoke(ASK)
    messages = [ASK, first, weather.invoke(first.tool_calls[0])]
    assert "".join([chunk.text async for chunk in model.bind_tools([weather]).astream(messages)]) == STEERED
    assert await model.with_structured_output(Place).ainvoke(ASK) == Place(city="Paris")
    assert (asked, await base_url_alone()) == (["Paris"], {(route, "200")})


async def test_the_responses_models_take_the_client_too(client, get_weather, asked):
    model = OpenAIResponsesModel("any", provider=OpenAIProvider(openai_client=client))
    assert (await pydantic_ai.Agent(model, tools=[get_weather]).run(ASK)).output == STEERED
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
    agent = agents.Agent("test", tools=[agents.function_tool(get_weather)])
    assert (await agents.Runner.run(agent, ASK, run_config=config)).final_output == STEERED
    assert asked == ["Paris"] * 2


async def test_langchain_without_await():
    async with HttpServer(ToolServer()) as upstream:
        with fp.connect_blocking(upstream.url, strategy=Avoid("sunny"), **UNPROBED) as llm:
            model = langchain_model(llm.async_openai(), http_client=llm.http_client())
            assert (await asyncio.to_thread(model.invoke, ASK)).content == STEERED
            assert (await model.ainvoke(ASK)).content == STEERED


async def test_a_tool_call_and_typed_output_from_the_real_local_model(local_backend, get_weather, asked):
    client = fp.connect(local_backend, strategy="entropy").openai()
    settings = agents.ModelSettings(tool_choice="get_weather", max_tokens=40, temperature=0)
    agent = openai_agent(client, tools=[agents.function_tool(get_weather)], model_settings=settings)
    assert (await agents.Runner.run(agent, ASK)).final_output
    assert asked == ["Paris"]
    agent = pydantic_agent(
        client, output_type=pydantic_ai.NativeOutput(Place), model_settings={"temperature": 0}
    )
    assert (await agent.run(ASK)).output == Place(city="Paris")


async def test_a_rule_holds_in_an_agents_final_answer_on_llamacpp(llama_url, get_weather, asked):
    async def answer(strategy):
        async with fp.connect(llama_url, strategy=strategy) as llm:
            settings = agents.ModelSettings(tool_choice="required", max_tokens=40, temperature=0)
            agent = openai_agent(
                llm.openai(), tools=[agents.function_tool(get_weather)], model_settings=settings
            )
            return (await agents.Runner.run(agent, ASK)).final_output

    assert "sunny" in await answer("sample")
    assert "sunny" not in await answer(Avoid("sunny"))
    assert asked == ["Paris"] * 2


STORY = {"properties": {"story": {"type": "string", "minLength": 20, "maxLength": 60}}, "required": ["story"]}
TASK = [{"role": "user", "content": "Write one sentence about the sea."}]


async def loop_on_openai(url):
    """The argument of a streamed call, and the streamed answer after its result."""
    tools = [{"type": "function", "name": "save", "parameters": STORY}]
    options = {"model": "any", "tools": tools, "max_output_tokens": 80, "temperature": 0}
    async with openai.AsyncOpenAI(base_url=url, api_key="x") as client:
        async with client.responses.stream(input=TASK, tool_choice="required", **options) as stream:
            first = await stream.get_final_response()
        (call,) = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Saved the sea."}
        stream = await client.responses.create(
            input=[result], previous_response_id=first.id, tool_choice="none", stream=True, **options
        )
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
    return json.loads(call.arguments)["story"], "".join(deltas)


async def loop_on_anthropic(url):
    options = {
        "model": "any",
        "tools": [{"name": "save", "input_schema": STORY}],
        "max_tokens": 80,
        "extra_body": {"temperature": 0},
    }
    async with anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key="x") as client:
        async with client.messages.stream(messages=TASK, tool_choice={"type": "any"}, **options) as stream:
            (call,) = (await stream.get_final_message()).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Saved the sea."}
        messages = [*TASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        async with client.messages.stream(
            messages=messages, tool_choice={"type": "none"}, **options
        ) as stream:
            return call.input["story"], await stream.get_final_text()


@pytest.mark.parametrize("run_loop", [loop_on_openai, loop_on_anthropic])
async def test_a_streamed_tool_loop_through_the_server_on_llamacpp(llama_url, run_loop):
    async def written(strategy):
        async with fp.connect(llama_url, strategy=strategy) as llm, served(llm) as url:
            return [re.findall(r"\w+", text.lower()) for text in await run_loop(url)]

    assert all("sea" in words for words in await written("sample"))
    assert all(
        words and "sea" not in words
        for words in await written([{"name": "ban", "phrases": "sea"}, "loop_guard"])
    )


async def test_served_over_a_local_model_it_is_an_endpoint_that_keeps_the_laws(local_backend):
    async with served(fp.connect(local_backend, strategy="sample")) as url:
        backend = RemoteBackend(url)
        await check_backend(backend)
        facts = await backend.describe()
        await backend.aclose()
    assert (facts["logprob values"], facts["trailing whitespace"]) == ("raw", "kept")


class Summary(pydantic.BaseModel):
    summary: str


@pytest.fixture
async def wordy(serve):
    """It writes a file and then its summary, each with a banned word unless it has been reminded."""

    def model(request):
        body = request.body
        text = "A mix." if "is banned" in body["messages"][-1]["content"] else "A tapestry."
        if not any(message["role"] == "tool" for message in body["messages"]):
            return streamed(
                *call_chunks("write_file", json.dumps({"content": text})), chunk(finish="tool_calls")
            )
        summary = json.dumps({"summary": text})
        if "response_format" in body:
            return streamed(chunk(summary), chunk(finish="stop"))
        return streamed(*call_chunks("final_result", summary, id="call_2"), chunk(finish="tool_calls"))

    ban = {"name": "ban", "phrases": "tapestry"}
    return (await serve(model, strategy=ban, model="m", dialect="openai", probe=False))[1].openai()


@pytest.fixture
def write_file(asked):
    def write_file(content: str) -> str:
        """Write a file."""
        asked.append(content)
        return "Done."

    return write_file


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_a_ban_holds_in_pydantic_ais_calls_and_its_fidelity_arrives(wordy, write_file, asked, kind):
    model = kind("any", provider=OpenAIProvider(openai_client=wordy))
    settings = {"openai_include_unmapped_response_data": True}
    result = await pydantic_ai.Agent(
        model, tools=[write_file], output_type=Summary, model_settings=settings
    ).run("x")
    assert (asked, result.output.summary) == (["A mix."], "A mix.")
    if kind is OpenAIChatModel:  # the other drops a provider's own fields
        assert "reminded" in str(result.response.provider_details["unmapped"])


async def test_a_ban_holds_in_the_agents_sdks_calls_and_output(wordy, write_file, asked):
    model = agents.OpenAIResponsesModel("any", wordy)
    agent = agents.Agent("writer", model=model, tools=[agents.function_tool(write_file)], output_type=Summary)
    assert ((await agents.Runner.run(agent, "x")).final_output.summary, asked) == ("A mix.", ["A mix."])
