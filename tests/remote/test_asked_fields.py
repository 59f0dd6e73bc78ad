"""What the caller asked for reaches the model, or the result says that it did not."""

import pytest

import forkpoint as fp
from forkpoint.testing import ToyModel
from tests.support.helpers import constant
from tests.support.http_server import Reply, streamed
from tests.support.id_server import IdServer
from tests.support.simulated import chunk, error

MODEL = ToyModel.script("a", "b")


@pytest.mark.parametrize("name", ["tuned", "base:tuned"])
async def test_an_adapter_reaches_sglang(serve, name):
    server, llm = await serve(IdServer(MODEL, "sglang", adapters=["tuned"]), model=name, probe=False)
    result = await llm.generate("x")
    assert (server.bodies[-1]["lora_path"], result.model) == ("tuned", "base:tuned")


@pytest.mark.parametrize(
    ("adapters", "name"), [(["tuned"], "tunde"), (["tuned"], "base:x"), ([], "base:tuned")]
)
async def test_an_adapter_that_sglang_lacks_is_an_error(serve, adapters, name):
    _, llm = await serve(IdServer(MODEL, "sglang", adapters=adapters), model=name, probe=False)
    with pytest.raises(fp.ConfigError, match=f"no model or adapter '{name}'. It has base"):
        await llm.generate("x")


async def test_mlx_is_asked_for_the_model_that_has_its_adapter(serve):
    def handler(request):
        if request.path == "/v1/models":
            return Reply({"data": [{"id": "path/to/base", "created": 1}]})
        if request.path == "/v1/completions":
            return Reply({"error": "logprobs must be of type bool"}, 400)
        return streamed(chunk("a"), chunk(finish="stop"))

    server, llm = await serve(handler)
    await llm.generate("x")
    assert (server.bodies[-1]["model"], "seed" in server.bodies[-1]) == ("default_model", False)
    await llm.generate("x", seed=1)
    assert "seed" in server.bodies[-1]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("reads_effort", [True, False])
async def test_an_effort_goes_to_the_template_or_is_noted(serve, kind, reads_effort):
    _, llm = await serve(IdServer(MODEL, kind, reads_effort=reads_effort), probe=False)
    result = await llm.generate("x", extra_body={"reasoning_effort": "low"})
    assert ("Effort: low" in result.prompt_text, result.fidelity.exact) == (reads_effort, reads_effort)


async def test_a_bias_goes_where_sglang_reads_it(serve):
    server, llm = await serve(IdServer(MODEL, "sglang"), probe=False)
    await llm.generate("x", extra_body={"logit_bias": {"5": 1}}, strict=True)
    assert server.bodies[-1]["sampling_params"]["logit_bias"] == {"5": 1}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_field_that_the_route_does_not_declare_is_noted(serve, kind):
    _, llm = await serve(IdServer(MODEL, kind), probe=False)
    assert (await llm.generate("x", extra_body={"user": "me"})).fidelity.exact
    with pytest.raises(fp.CapabilityError, match="verbosity"):
        await llm.generate("x", extra_body={"verbosity": "low"}, strict=True)


@pytest.mark.parametrize(("effort", "thinking"), [("high", None), ("none", {"type": "disabled"})])
async def test_deepseek_never_gets_an_effort_with_thinking_off(serve, effort, thinking):
    server, llm = await serve(
        lambda _: streamed(chunk("a"), chunk(finish="stop")), model="m", dialect="deepseek", probe=False
    )
    await llm.generate("x", extra_body={"reasoning_effort": effort})
    body = server.bodies[-1]
    assert (body.get("thinking"), "reasoning_effort" in body) == (thinking, thinking is None)


async def test_sglangs_context_is_the_one_in_its_list_of_models(serve):
    def refuse(body):
        asked = len(body["input_ids"]) + body["sampling_params"]["max_new_tokens"]
        message = f"exceeds the maximum context length of 128 tokens. You requested a total of {asked} tokens"
        return error(400, message) if asked >= 128 else None

    _, llm = await serve(IdServer(constant({"a": 1}), "sglang", context=128, refuse=refuse), probe=False)
    result = await llm.generate("x", max_tokens=500)
    assert (result.prompt_length + len(result.text), result.samples[0].finish_reason) == (127, "length")


async def test_a_colon_in_the_base_models_name_is_no_adapter(serve):
    sglang = IdServer(MODEL, "sglang")
    models = {"data": [{"id": "s3://bucket/qwen", "owned_by": "sglang", "max_model_len": 4096}]}
    server, llm = await serve(
        lambda it: Reply(models) if it.path == "/v1/models" else sglang(it), probe=False
    )
    assert ((await llm.generate("x")).text, server.bodies[-1].get("lora_path")) == ("ab", None)
