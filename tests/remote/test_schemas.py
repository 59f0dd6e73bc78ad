"""A valid schema that a server cannot compile is enforced in the client."""

import json
from collections import Counter

import pytest

import forkpoint as fp
from forkpoint.strategies import Ban, Constrain
from forkpoint.testing import ToyModel, distance
from tests.support.helpers import table
from tests.support.http_server import streamed
from tests.support.id_server import IdServer
from tests.support.simulated import UNPROBED, chunk, error

CODE = {"type": "string", "pattern": r"^\d$"}
MODEL = table(
    {"": {'"': 1}, '"': {"a": 0.5, "1": 0.4, "2": 0.1}, '"a': {'"': 1}, '"1': {'"': 1}, '"2': {'"': 1}}
)
ABORT = {"type": "abort", "status_code": 400, "message": "The json grammar did not compile"}


def typed(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def refusing(word, refusal):
    return lambda body: refusal() if word in json.dumps(body) else None


SERVERS = {
    "drops it silently": {},
    "refuses it": {"refuse": refusing("pattern", lambda: error(400, "Failed to compile the schema"))},
    "hides the cause": {"refuse": refusing("pattern", lambda: error(500, "Internal server error"))},
    "aborts": {
        "kind": "sglang",
        "refuse": refusing("pattern", lambda: streamed({"meta_info": {"finish_reason": ABORT}})),
    },
}


@pytest.mark.parametrize("behavior", SERVERS)
async def test_the_reply_has_the_masked_distribution(serve, behavior):
    _, llm = await serve(IdServer(MODEL, **SERVERS[behavior]), probe=False, max_retries=1)
    result = await llm.generate("x", strategy="sample", response_format=typed(CODE), n=80, seed=0)
    shares = {text: count / 80 for text, count in Counter(it.text for it in result.samples).items()}
    assert shares.keys() == {'"1"', '"2"'}
    assert distance(shares, {'"1"': 0.8, '"2"': 0.2}) < 0.1


async def test_a_cut_before_the_mask_is_noted(serve):
    _, llm = await serve(IdServer(MODEL), probe=False)
    result = await llm.generate("x", strategy={"name": "sample", "top_k": 1}, response_format=typed(CODE))
    assert (result.text, "sampler_order" in result.fidelity.codes) == ('"1"', True)


async def test_a_schema_that_is_refused_whole_is_left_out(serve):
    refuse = refusing("enum", lambda: error(400, "Invalid grammar"))
    _, llm = await serve(IdServer(MODEL, refuse=refuse), probe=False)
    schema = {"type": "string", "enum": ["2", "3"]}
    assert (await llm.generate("x", strategy="greedy", response_format=typed(schema))).text == '"2"'


async def test_where_no_listed_token_fits_the_text_is_completed_with_a_note(serve):
    _, llm = await serve(IdServer(MODEL), probe=False)
    result = await llm.generate("x", response_format=typed({"type": "string", "pattern": "^[x-z]$"}))
    assert (result.text, "completed_text" in result.fidelity.codes) == ('"x"', True)


async def test_a_required_call_is_held_to_its_schema_too(serve):
    head = '{"name": "f", "arguments": {"code": "'
    rows = {"": {head: 1}, head: {"a": 0.9, "1": 0.1}, f"{head}1": {'"}}': 1}}
    _, llm = await serve(IdServer(table(rows), pieces=[head, '"}}']), probe=False)
    parameters = {"type": "object", "properties": {"code": CODE}, "required": ["code"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    result = await llm.generate("x", strategy="greedy", tools=tools, tool_choice="f")
    assert json.loads(result.samples[0].tool_calls[0].arguments) == {"code": "1"}


async def test_beside_a_ban_the_first_draft_has_the_servers_grammar(serve):
    server, llm = await serve(IdServer(MODEL), probe=False)
    result = await llm.generate("x", strategy=[Constrain(regex='"[a1]"'), Ban(phrases="never"), "greedy"])
    assert (result.text, result.usage.requests) == ('"a"', 1)
    assert "grammar" in server.bodies[-1]["structured_outputs"]


async def test_a_chat_api_gets_the_structure_and_its_reply_is_checked(serve):
    replies = iter(['{"code": "1"}', '{"code": "a"}'])

    def handler(request):
        if "pattern" in json.dumps(request.body):
            return error(400, "Invalid schema for response_format: 'pattern' is not permitted.")
        return streamed(chunk(next(replies)), chunk(finish="stop"))

    _, llm = await serve(handler, **UNPROBED)
    response_format = typed({"type": "object", "properties": {"code": CODE}})
    assert (await llm.generate("x", response_format=response_format)).text == '{"code": "1"}'
    with pytest.raises(fp.CapabilityError, match=r"at \$\.code.*keyword pattern"):
        await llm.generate("x", response_format=response_format)


async def test_a_passing_failure_is_not_taken_for_a_refused_schema(serve):
    faults = [error(500, "Internal server error")]
    server, llm = await serve(IdServer(MODEL, refuse=lambda _: faults.pop() if faults else None), probe=False)
    await llm.generate("x", response_format=typed({"type": "string", "pattern": "^[a12]$"}))
    assert (faults, "pattern" in json.dumps(server.bodies[-1])) == ([], True)


@pytest.mark.parametrize(
    ("schema", "tokens"),
    [
        ({"type": "string", "maxLength": 50}, ['"', "\\", "u", "0", "0", "e", "9", '"']),
        ({"type": "string", "maxLength": 50}, ['"', "\\", "/", '"']),
        ({"type": "array", "items": {"type": "number", "minimum": 0}}, ["[", "1", "e", "-", "3", "]"]),
    ],
)
async def test_valid_json_that_the_server_wrote_is_kept_as_it_is(serve, schema, tokens):
    _, llm = await serve(IdServer(ToyModel.script(*tokens)), probe=False)
    result = await llm.generate("x", strategy="greedy", response_format=typed(schema), strict=True)
    assert (result.text, result.usage.requests) == ("".join(tokens), 1)
