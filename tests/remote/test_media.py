"""Images and other parts of a message that are not text."""

import httpx
import pytest

import forkpoint as fp
from forkpoint.openai_api import Limits
from forkpoint.testing import ToyModel
from tests.support.agents import served
from tests.support.helpers import table, toy
from tests.support.simulated import UNPROBED, Simulated

MODEL = table({"": {"A": 1}, "A": {" cat": 0.5, " dog": 0.5}})
TEXT = {"type": "text", "text": "What is this?"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
LINKED = {"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("parts", [(TEXT, IMAGE), (AUDIO,), (IMAGE, TEXT, LINKED)])
@pytest.mark.parametrize("prefill", [True, False])
async def test_every_request_has_the_parts_as_they_were_given(serve, parts, prefill):
    dialect = {**UNPROBED["dialect"], "prefill": prefill}
    server, llm = await serve(Simulated(MODEL), **{**UNPROBED, "dialect": dialect})
    result = await llm.generate(asking(*parts), strategy={"name": "ban", "phrases": "cat"}, n=6, seed=0)
    assert {sample.text for sample in result.samples} == {"A dog"}
    assert len(server.bodies) > 6
    assert all(body["messages"][:1] == asking(*parts) for body in server.bodies)


async def test_an_emulated_opening_keeps_the_image(serve):
    server, llm = await serve(
        Simulated(ToyModel.script("A", " cat")), model="m", dialect="openai", emulate_prefill=True
    )
    assert (await llm.generate(asking(TEXT, IMAGE), prefill="A")).text == " cat"
    assert server.bodies[-1]["messages"][:1] == asking(TEXT, IMAGE)


async def test_a_backend_that_takes_only_text_says_so(serve):
    server, completions = await serve(
        Simulated(MODEL), model="m", dialect={"name": "together", "route": "completions"}
    )
    for llm in (toy(MODEL), completions):
        with pytest.raises(fp.CapabilityError, match="takes only text, and the prompt has image_url parts"):
            await llm.generate(asking(TEXT, IMAGE))
    assert server.bodies == []


async def test_the_owners_own_client_may_link_an_image(serve):
    server, llm = await serve(Simulated(MODEL), **UNPROBED)
    await llm.openai().chat.completions.create(model="m", messages=asking(TEXT, LINKED))
    assert server.bodies[0]["messages"] == asking(TEXT, LINKED)


@pytest.mark.parametrize(
    ("part", "media_urls", "status"),
    [
        (IMAGE, False, 200),
        (AUDIO, False, 200),
        (LINKED, False, 400),
        (LINKED, True, 200),
        ({**IMAGE, "image": "cat.png"}, False, 400),
        ({"type": "input_audio", "input_audio": {"data": "file:cat.wav"}}, False, 400),
    ],
)
async def test_a_served_request_names_no_address_unless_allowed(serve, part, media_urls, status):
    server, llm = await serve(Simulated(MODEL), **UNPROBED)
    async with served(llm, limits=Limits(media_urls=media_urls)) as url, httpx.AsyncClient() as client:
        reply = await client.post(
            f"{url}/chat/completions", json={"model": "m", "messages": asking(TEXT, part)}
        )
    assert (reply.status_code, len(server.bodies)) == (status, 1 if status == 200 else 0)
