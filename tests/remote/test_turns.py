"""What providers attach to a turn. These are mocks, after the providers' SDKs and their users' reports."""

import pytest

from tests.support.agents import QUESTION, WEATHER, call_chunks
from tests.support.helpers import Avoid
from tests.support.http_server import streamed
from tests.support.simulated import UNPROBED, chunk, entry, error

SIGNED = {"type": "reasoning.text", "index": 0, "text": "Let me see.", "signature": "SIG", "format": "f"}
SEALED = [{"type": "reasoning.encrypted", "index": 0, "id": id, "data": "DATA"} for id in ("a", "b")]
DETAILS_IN_PIECES = [
    chunk(reasoning="Let me", reasoning_details=[{**SIGNED, "text": "Let me", "signature": None}]),
    chunk(reasoning=" see.", reasoning_details=[{**SIGNED, "text": " see.", "signature": ""}]),
    chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, "signature": "SIG"}]),
    *call_chunks("get_weather"),
    chunk(reasoning_details=[{**SEALED[0], "data": "DA"}]),
    chunk(reasoning_details=[{**SEALED[0], "data": "TA"}, SEALED[1]], finish="tool_calls"),
]
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "sunny"}


async def through_generate(llm):
    return (await llm.generate(QUESTION, tools=[WEATHER])).samples[0].to_message()


async def through_the_face(llm):
    reply = await llm.openai().chat.completions.create(model="m", messages=QUESTION, tools=[WEATHER])
    return reply.choices[0].message.to_dict()


async def through_the_faces_stream(llm):
    async with llm.openai().chat.completions.stream(
        model="m", messages=QUESTION, extra_body={"tools": [WEATHER]}
    ) as stream:
        return (await stream.get_final_completion()).choices[0].message.to_dict()


@pytest.mark.parametrize("first_turn", [through_generate, through_the_face, through_the_faces_stream])
async def test_signed_reasoning_survives_a_tool_loop(serve, first_turn):
    server, llm = await serve(
        lambda _: streamed(*DETAILS_IN_PIECES), model="m", dialect="openrouter", probe=False
    )
    turn = await first_turn(llm)
    await llm.openai().chat.completions.create(model="m", messages=[*QUESTION, turn, RESULT], tools=[WEATHER])
    sent = server.bodies[-1]["messages"][1]
    details = [{**item, "index": 0} for item in sent["reasoning_details"]]  # a stream numbers them anew
    assert (sent["reasoning"], details) == ("Let me see.", [SIGNED, *SEALED])
    assert "reasoning_content" not in sent


@pytest.mark.parametrize("first_turn", [through_generate, through_the_face, through_the_faces_stream])
async def test_a_signature_that_follows_its_call(serve, first_turn):
    signed = {"google": {"thought_signature": "SIG"}}
    events = [
        *call_chunks("get_weather"),
        chunk(tool_calls=[{"index": 0, "extra_content": signed}], finish="stop"),
    ]
    _, llm = await serve(lambda _: streamed(*events), model="m", dialect="gemini")
    assert (await first_turn(llm))["tool_calls"][0]["extra_content"] == signed


async def test_what_came_with_a_reply_that_was_taken_back_goes_with_it(serve):
    def handler(request):
        details = [{**SIGNED, "signature": str(len(server.requests))}]
        return streamed(chunk(reasoning_details=details), chunk("Hi", [entry("Hi")]), chunk(finish="stop"))

    server, llm = await serve(handler, **UNPROBED)
    (sample,) = (await llm.generate(QUESTION, tools=[WEATHER], strategy=Avoid("zzz"))).samples
    assert (len(server.requests), sample.attachments) == (
        2,
        {"reasoning_details": [{**SIGNED, "signature": "2"}]},
    )


EARLIER = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm", "reasoning_details": [SIGNED]}
HISTORY = [*QUESTION, EARLIER, *QUESTION]


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("deepseek", {"reasoning_content": "Hm"}),
        ("moonshot", {"reasoning_content": "Hm"}),
        ("groq", {"reasoning": "Hm"}),
        ("cerebras", {"reasoning": "Hm"}),
        ("openai", {}),
        ("anthropic", {}),
        ("generic", {"reasoning_content": "Hm", "reasoning_details": [SIGNED]}),
    ],
)
async def test_each_api_gets_reasoning_where_it_takes_it(serve, dialect, fields):
    server, llm = await serve(
        lambda _: streamed(chunk("Ok", finish="stop")), model="m", dialect=dialect, probe=False
    )
    await llm.generate(HISTORY)
    assert server.bodies[-1]["messages"][1] == {"role": "assistant", "content": "Hi", **fields}


async def test_mistrals_thinking_goes_back_as_the_chunk_that_it_came_in(serve):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}], "signature": "SIG"}
    events = [chunk([thought]), chunk("Hi", finish="stop")]
    server, llm = await serve(lambda _: streamed(*events), model="m", dialect="mistral")
    as_it_came = {"role": "assistant", "content": [thought, {"type": "text", "text": "Hi"}]}
    for turn in ((await llm.generate(QUESTION)).samples[0].to_message(), as_it_came):
        await llm.generate([*QUESTION, turn, *QUESTION])
        assert server.bodies[-1]["messages"][1] == as_it_came


@pytest.mark.parametrize(("takes", "kept"), [({"reasoning"}, {"reasoning": "Hm"}), (set(), {})])
async def test_an_unknown_server_is_sent_only_what_it_has_not_refused(serve, takes, kept):
    def handler(request):
        unknown = request.body["messages"][1].keys() - {"role", "content", *takes}
        if unknown:
            return error(400, f"messages.1: property '{min(unknown)}' is unsupported")
        return streamed(chunk("Ok", finish="stop"))

    server, llm = await serve(handler, **UNPROBED)
    assert (await llm.generate(HISTORY)).text == "Ok"
    server.requests.clear()
    await llm.generate(HISTORY)
    assert [body["messages"][1] for body in server.bodies] == [{"role": "assistant", "content": "Hi", **kept}]
