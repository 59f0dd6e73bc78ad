"""The exact request of each service that cannot run here, and its documented replies, on a mock."""

import pytest

import forkpoint as fp
from forkpoint.backends.remote.dialects import DIALECTS
from tests.support.http_server import Reply, streamed
from tests.support.real_servers import MODEL
from tests.support.simulated import chunk, entry

USER = {"role": "user", "content": "Q"}
STREAM = {"model": "m", "stream": True}
USAGE = {"stream_options": {"include_usage": True}}
LOGPROBS = {"logprobs": True, "top_logprobs": 1}
SAMPLING = {"temperature": 0.5, "top_p": 1.0}
USUAL = {"max_tokens": 32, **SAMPLING, **USAGE}
SEED, KEY = "<seed>", "<key>"
OPENAI = {"max_completion_tokens": 32, "temperature": 0.5, "seed": SEED, **USAGE, **LOGPROBS}
PENALTY = {"min_p": 0.0, "repetition_penalty": 1.0}

# name: (the body less its messages, the fields of a prefill message or None)
REQUESTS = {
    "generic": ({**USUAL, **LOGPROBS, "seed": SEED}, {}),
    "openai": ({**OPENAI, "prompt_cache_key": KEY}, None),
    "azure": (OPENAI, None),
    "deepseek": ({**USUAL, **LOGPROBS, "thinking": {"type": "disabled"}}, {"prefix": True}),
    "mistral": (
        {"max_tokens": 32, **SAMPLING, "random_seed": SEED, "prompt_cache_key": KEY},
        {"prefix": True},
    ),
    "together": (
        {
            "max_tokens": 32,
            **SAMPLING,
            **PENALTY,
            "seed": SEED,
            "logprobs": 1,
            "context_length_exceeded_behavior": "error",
        },
        {},
    ),
    "fireworks": ({**USUAL, **LOGPROBS, **PENALTY, "top_k": 0, "seed": SEED, "prompt_cache_key": KEY}, {}),
    "openrouter": (
        {
            "max_tokens": 32,
            "temperature": 0.5,
            **USAGE,
            **LOGPROBS,
            "session_id": KEY,
            "provider": {"require_parameters": True},
        },
        {},
    ),
    "groq": ({**USUAL, "seed": SEED}, {}),
    "cerebras": ({**USUAL, **LOGPROBS, "seed": SEED}, {}),
    "dashscope": ({**USUAL, **LOGPROBS, "seed": SEED}, {"partial": True}),
    "moonshot": ({"max_tokens": 32, "temperature": 0.5, **USAGE, **LOGPROBS}, {"partial": True}),
    "anthropic": ({"max_tokens": 32, "temperature": 0.5, **USAGE}, {}),
    "gemini": (USUAL, {}),
    "koboldcpp": ({**USUAL, "top_k": 0, "min_p": 0, "seed": SEED}, {}),
}


def masked(body):
    hidden = {"seed": SEED, "random_seed": SEED, "prompt_cache_key": KEY, "session_id": KEY}
    return {name: hidden.get(name, value) for name, value in body.items()}


async def on_mock(serve, dialect, reply, **settings):
    return await serve(lambda _: reply(), model="m", dialect=dialect, probe=False, max_retries=0, **settings)


def test_every_chat_dialect_is_covered():
    assert set(REQUESTS) == {name for name, dialect in DIALECTS.items() if dialect.route == "chat"}


@pytest.mark.parametrize("name", REQUESTS)
async def test_the_exact_request(serve, name):
    expected, prefix = REQUESTS[name]
    said = "A, B" if name == "mistral" else ", B"
    server, llm = await on_mock(serve, name, lambda: streamed(chunk(said), chunk(finish="stop")))
    prefill = {} if prefix is None else {"prefill": "A"}
    strategy = {"name": "sample", "temperature": 0.5}
    assert (await llm.generate("Q", strategy=strategy, max_tokens=32, **prefill)).text == ", B"

    (request,) = server.requests
    messages = [USER] if prefix is None else [USER, {"role": "assistant", "content": "A", **prefix}]
    assert masked(request.body) == {"messages": messages, **STREAM, **expected}
    assert request.path == ("/beta" if name == "deepseek" else "/v1") + "/chat/completions"


async def test_a_generation_and_its_forks_send_one_cache_key(serve):
    server, llm = await on_mock(serve, "openai", lambda: streamed(chunk("a"), chunk(finish="stop")))
    await llm.generate("Q", n=3)
    await llm.generate("another")
    keys = [body["prompt_cache_key"] for body in server.bodies]
    assert keys[0] == keys[1] == keys[2] != keys[3]


def usage(**fields):
    return {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2, **fields}}


def with_choice(**choice):
    return {"choices": [{"index": 0, **choice}]}


THINKING_PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]

# name: (events, then the reasoning, first answer logprob, finish reason and cached tokens that they mean)
REPLIES = {
    "openai": (
        [
            chunk("Hi", [entry("Hi", -1, {"Hi": -1, "<|end|>": -2})]),
            chunk(finish="stop"),
            usage(prompt_tokens_details={"cached_tokens": 4}),
        ],
        ("", -1, "stop", 4),
    ),
    "azure": (
        [
            {"choices": [], "prompt_filter_results": []},
            chunk("Hi", [entry("Hi", -1)]),
            with_choice(finish_reason="content_filter"),
        ],
        ("", -1, "content_filter", 0),
    ),
    "deepseek": (
        [
            with_choice(delta={"reasoning_content": "hm"}, logprobs={"reasoning_content": [entry("hm")]}),
            chunk("Hi", [entry("Hi", -1)], "stop"),
            usage(prompt_cache_hit_tokens=4),
        ],
        ("hm", -1, "stop", 4),
    ),
    "mistral": ([chunk(THINKING_PARTS), chunk("Hi", finish="model_length")], ("hm", None, "length", 0)),
    "together": (
        [
            with_choice(delta={"content": "Hi", "token_id": 5}, logprobs=-1.0, top_logprobs={"Hi": -1.0}),
            chunk(finish="eos"),
        ],
        ("", -1, "stop", 0),
    ),
    "fireworks": (
        [chunk("Hi", [{**entry("Hi", -1), "token_id": 5, "sampling_logprob": -0.5}], "stop")],
        ("", -1, "stop", 0),
    ),
    "openrouter": ([chunk(reasoning="hm"), chunk("Hi", finish="stop"), usage()], ("hm", None, "stop", 0)),
    "groq": ([chunk("Hi"), {**chunk(finish="stop"), "x_groq": {"id": "r"}}], ("", None, "stop", 0)),
    "cerebras": ([chunk(reasoning="hm"), chunk("Hi", [entry("Hi", -1)], "stop")], ("hm", -1, "stop", 0)),
    "dashscope": (
        [chunk(reasoning_content="hm"), chunk("Hi", [entry("Hi", -1)], "stop")],
        ("hm", -1, "stop", 0),
    ),
    "moonshot": ([chunk("Hi"), with_choice(delta={}, finish_reason="stop", usage={})], ("", None, "stop", 0)),
    "anthropic": ([{"type": "ping"}, chunk("Hi"), chunk(finish="stop")], ("", None, "stop", 0)),
    "gemini": ([{**chunk("Hi", finish="stop"), "usage": usage()["usage"]}], ("", None, "stop", 0)),
}


@pytest.mark.parametrize("name", REPLIES)
async def test_the_documented_reply(serve, name):
    events, expected = REPLIES[name]
    _, llm = await on_mock(serve, name, lambda: streamed(*events))
    result = await llm.generate("Q")
    sample = result.samples[0]
    first = next(token for token in sample.tokens if token.channel == "answer")
    assert sample.text == "Hi"
    assert (sample.reasoning, first.logprob, sample.finish_reason, result.usage.cached_tokens) == expected


def nested(message, **fields):
    return {"error": {"message": message, **fields}}


# (dialect, status or None for an event, body, what the error must say)
ERRORS = [
    ("openai", 400, nested("Too long", code="context_length_exceeded"), "Too long. Shorten the prompt"),
    ("openai", 429, nested("No funds", type="insufficient_quota"), "No funds. The account is out of quota"),
    ("azure", 400, nested("Filtered", code="content_filter"), "400: Filtered.$"),
    ("deepseek", 402, nested("Insufficient Balance"), "out of quota"),
    ("deepseek", None, chunk(finish="insufficient_system_resource"), "insufficient_system_resource.*Gave up"),
    ("mistral", 400, {"object": "error", "message": "Not enabled", "code": "3051"}, "400: Not enabled.$"),
    ("mistral", 422, {"detail": [{"msg": "Extra inputs"}]}, "Extra inputs"),
    ("together", 400, nested("Over the context length", type="invalid_request_error"), "Shorten the prompt"),
    ("fireworks", 503, nested("Scaling up"), "Scaling up. Gave up"),
    ("openrouter", None, nested("Provider down", code=502), "midway: Provider down. Gave up"),
    ("openrouter", None, with_choice(error={"message": "Moderated", "code": 403}), "midway: Moderated"),
    ("groq", 429, nested("Rate limit reached", code="rate_limit_exceeded"), "Rate limit reached. Gave up"),
    (
        "cerebras",
        429,
        {"message": "Too many requests", "code": "request_limit"},
        "Too many requests. Gave up",
    ),
    ("dashscope", 401, nested("Incorrect API key", code="invalid_api_key"), "Check the key"),
    ("moonshot", 400, nested("Invalid temperature"), "400: Invalid temperature.$"),
    ("anthropic", 529, nested("Overloaded", type="overloaded_error"), "Overloaded. Gave up"),
    ("anthropic", 400, nested("prompt is too long"), "Shorten the prompt"),
    ("gemini", 400, [nested("Unknown name", code=400)], "400: Unknown name.$"),
    ("generic", None, {"object": "error", "message": "Flat", "code": 400}, "midway: Flat.$"),
]


@pytest.mark.parametrize(("name", "status", "body", "message"), ERRORS)
async def test_the_documented_error(serve, name, status, body, message):
    _, llm = await on_mock(serve, name, lambda: Reply(body, status) if status else streamed(body))
    with pytest.raises(fp.BackendError, match=message):
        await llm.generate("Q")


@pytest.mark.slow
async def test_the_completions_route_applies_a_hugging_face_template(serve):
    logprobs = {"tokens": [" B"], "token_logprobs": [-1.0], "top_logprobs": [{" C": -2.0, " B": -1.0}]}
    reply = with_choice(text=" B", logprobs=logprobs, finish_reason="length")
    server, llm = await on_mock(serve, "together", lambda: streamed(reply), tokenizer=MODEL)
    (token,) = (
        (await llm.generate("Q", system="S", prefill="A\n", max_tokens=1, top_logprobs=2)).samples[0].tokens
    )
    assert [(it.text, logprob) for it, logprob in token.top_logprobs] == [(" B", -1), (" C", -2)]
    assert (server.requests[0].path, server.bodies[0]["logprobs"]) == ("/v1/completions", 2)
    turns = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert server.bodies[0]["prompt"] == turns + "A\n"
