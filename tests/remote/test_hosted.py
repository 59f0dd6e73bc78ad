"""What hosted APIs refuse, and how they word it. The mocks follow their SDKs and their users' reports."""

import math

import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.strategies import Ban, Smc
from tests.support.agents import WEATHER
from tests.support.http_server import Reply, streamed
from tests.support.simulated import chunk, entry, error

TOP = {",": -0.4, " a": -1.4, " b": -2.5}


def hello(finish="stop"):
    return streamed(chunk("Hello"), chunk(finish=finish))


def commas(body, top=TOP):
    """Continues any prefill, with logprobs if they are asked for."""
    entries = [entry(",", top[","], top)] if body.get("logprobs") else None
    length = body.get("max_tokens") or body["max_completion_tokens"]
    return streamed(*[chunk(",", entries)] * length, chunk(finish="length"))


def refusing(reason_for, reply=commas):
    def handler(request):
        reason = reason_for(request.body)
        return error(400, reason) if reason else reply(request.body)

    return handler


def reasoner(body):
    """Why OpenAI's reasoning models refuse a request, unless their effort is none."""
    if "max_tokens" in body:
        return "Unsupported parameter: 'max_tokens' is not supported with this model."
    if body.get("reasoning_effort") == "none":
        return None
    for name in ("logprobs", "top_p", "logit_bias"):
        if name in body:
            return f"Unsupported parameter: '{name}' is not supported with this model."
    if body.get("temperature", 1) != 1:
        return "Unsupported value: 'temperature' does not support 0 with this model."
    return None


@pytest.mark.parametrize(
    ("dialect", "status", "message", "code"),
    [
        ("dashscope", 429, "You exceeded your current quota, please check your plan.", "insufficient_quota"),
        ("generic", 429, "Allocated quota exceeded, please increase your quota limit.", "insufficient_quota"),
        ("gemini", 429, "You exceeded your current quota.", 429),
        ("generic", 429, "You exceeded your quota of 5 requests per minute.", None),
        ("generic", 403, "Quota exceeded for metric GenerateRequestsPerMinute.", None),
        ("cerebras", 429, "Tokens per minute limit exceeded - too many tokens processed.", None),
        ("generic", None, "TPM limit reached.", None),
    ],
)
async def test_a_limit_for_a_minute_is_retried(serve, dialect, status, message, code):
    refusal = error(status, message, code=code)
    replies = iter([refusal if status else streamed(refusal.body), hello()])
    _, llm = await serve(lambda _: next(replies), model="m", dialect=dialect, probe=False)
    assert (await llm.generate("Q")).text == "Hello"


@pytest.mark.parametrize(
    ("dialect", "message"),
    [
        ("openai", "You exceeded your current quota."),
        ("openrouter", "Insufficient credit for minimax/minimax-m2"),
        ("gemini", "Exceeded your quota: RequestsPerDay."),
    ],
)
async def test_a_spent_quota_is_not(serve, dialect, message):
    server, llm = await serve(lambda _: error(429, message), model="m", dialect=dialect)
    with pytest.raises(fp.BackendError, match="out of quota"):
        await llm.generate("Q")
    assert len(server.bodies) == 1


async def test_an_error_in_a_stream_goes_by_the_status_beside_it(serve):
    replies = iter([streamed({"error": {"message": "Busy"}, "status_code": 503}), hello()])
    _, llm = await serve(lambda _: next(replies), model="m", dialect="cerebras")
    assert (await llm.generate("Q")).text == "Hello"


@pytest.mark.parametrize(
    "message",
    [
        "The input token count (9) exceeds the maximum number of tokens allowed (8).",
        "input length and `max_tokens` exceed context limit: 9 + 9 > 8",
        "Range of input length should be [1, 8]",
        "This model's maximum prompt length is 8 but the request contains 9 tokens.",
        "Invalid request: Your request exceeded model token limit: 8",
        "Current length is 9 while limit is 8",
        "Please reduce the length of the messages or completion.",
        "Input is too long for requested model.",
    ],
)
async def test_every_overflow_is_a_context_length_error(serve, message):
    _, llm = await serve(lambda _: error(400, message), model="m", dialect="groq")
    with pytest.raises(fp.ContextLengthError):
        await llm.generate("Q")


async def test_a_reply_that_fills_the_context_ends_with_length(serve):
    replies = iter([hello("length"), error(400, "Range of input length should be [1, 8]")])
    _, llm = await serve(lambda _: next(replies), model="m", dialect="dashscope", probe=False)
    result = await llm.generate("Q")
    assert (result.text, result.samples[0].finish_reason) == ("Hello", "length")


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("function_call", "stop"),
        ("STOP", "stop"),
        ("refusal", "content_filter"),
        ("sensitive", "content_filter"),
        ("content_filter: RECITATION", "content_filter"),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "content_filter"),
        ("repetition", "repetition"),
        ("max_tokens", "length"),
    ],
)
async def test_a_finish_reason_keeps_its_meaning(serve, sent, meant):
    _, llm = await serve(lambda _: hello(sent), model="m", dialect={"name": "openai", "max_logprobs": 0})
    result = await llm.generate("Q", max_tokens=20)
    assert (result.text, result.samples[0].finish_reason, result.fidelity.exact) == ("Hello", meant, True)


async def test_an_unknown_finish_reason_keeps_the_text_and_is_noted(serve):
    _, llm = await serve(lambda _: hello("tired"), model="m", dialect="openai")
    result = await llm.generate("Q")
    assert (result.text, result.fidelity.codes) == ("Hello", ("unverified_end",))
    assert "'tired'" in result.fidelity.notes[0].message


@pytest.mark.parametrize(
    ("dialect", "cap"), [("fireworks", 2), ("groq", 2), ("cerebras", 2), ("mistral", 1.5), ("moonshot", 1)]
)
async def test_a_temperature_is_capped_with_a_note(serve, dialect, cap):
    server, llm = await serve(lambda _: hello(), model="m", dialect=dialect, probe=False)
    assert "ignored_setting" in (await llm.generate("Q", temperature=3)).fidelity.codes
    assert server.bodies[0]["temperature"] == cap


@pytest.mark.parametrize(
    ("dialect", "settings"),
    [("mistral", {"top_k": 5}), ("openrouter", {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1})],
)
async def test_samplers_that_an_api_has_are_sent_when_set(serve, dialect, settings):
    server, llm = await serve(lambda _: hello(), model="m", dialect=dialect, probe=False)
    result = await llm.generate("Q", strategy={"name": "sample", **settings})
    assert settings.items() <= server.bodies[0].items()
    assert "ignored_setting" not in result.fidelity.codes


def not_both(body):
    return {"temperature", "top_p"} <= body.keys() and "`temperature` and `top_p` cannot both be specified."


def neither(body):
    return next(
        (f"`{name}` is deprecated for this model." for name in ("temperature", "top_p") if name in body), None
    )


def only_its_own(body):
    return "temperature" in body and "invalid temperature: only 1 is allowed for this model"


@pytest.mark.parametrize(
    ("dialect", "reason_for", "kept"),
    [
        ("anthropic", not_both, {"temperature"}),
        ("anthropic", neither, set()),
        ("moonshot", only_its_own, {"top_p"}),
    ],
)
async def test_a_refused_setting_is_dropped_with_a_note(serve, dialect, reason_for, kept):
    server, llm = await serve(refusing(reason_for), model="m", dialect={"name": dialect, "max_logprobs": 0})
    for _ in range(2):
        result = await llm.generate("Q", temperature=0.7, top_p=0.9, max_tokens=2, logprobs=False)
        assert "ignored_setting" in result.fidelity.codes
        assert {"temperature", "top_p"} & server.bodies[-1].keys() == kept
    assert result.usage.requests == 1


async def test_a_gateway_that_takes_one_of_temperature_and_top_p_gets_the_one_that_is_set(serve):
    server, llm = await serve(refusing(not_both), model="m", dialect="groq")
    for setting in ({"temperature": 0.7}, {"top_p": 0.9}, {"temperature": 0.7}):
        await llm.generate("Q", max_tokens=2, **setting)
        assert setting.items() <= server.bodies[-1].items()


@pytest.mark.parametrize(
    "message",
    [
        "temperature must be at most 1.2",
        "A temperature above 1.2 is not supported",
        "max_tokens above 1.2k is not supported",
        "unknown field `x1.2`, expected one of `max_tokens`, `max_completion_tokens`, `temperature`",
    ],
)
async def test_a_refusal_of_something_else_is_an_error_and_teaches_nothing(serve, message):
    too_hot = refusing(lambda body: body["temperature"] > 1.2 and message)
    server, llm = await serve(too_hot, model="m", dialect="groq")
    with pytest.raises(fp.BackendError, match=r"1\.2"):
        await llm.generate("Q", temperature=1.5)
    await llm.generate("Q", temperature=0.5, max_tokens=2)
    assert (server.bodies[-1]["temperature"], server.bodies[-1]["max_tokens"]) == (0.5, 2)


@pytest.mark.parametrize("dialect", ["openai", "generic"])
@pytest.mark.parametrize("strategy", ["sample", "greedy", Ban(phrases="cat")])
async def test_a_reasoning_model_runs_without_what_it_refuses(serve, dialect, strategy):
    _, llm = await serve(refusing(reasoner), model="m", dialect=dialect)
    result = await llm.generate("Q", strategy=strategy, max_tokens=16)
    assert result.text == "," * 16
    assert ("ignored_setting" in result.fidelity.codes) == (strategy == "greedy")


async def test_findings_are_kept_by_the_fields_of_the_call(serve):
    server, llm = await serve(refusing(reasoner), model="m", dialect="openai", max_tokens=16)
    with pytest.raises(fp.CapabilityError, match="lists 0"):
        await llm.generate("Q", top_logprobs=2)
    for user in ("a", "b"):
        before = len(server.bodies)
        fields = {"reasoning_effort": "none", "user": user}
        result = await llm.generate("Q", top_logprobs=2, temperature=0.5, extra_body=fields)
        assert (len(result.samples[0].tokens[0].top_logprobs), result.fidelity.exact) == (2, True)
    assert len(server.bodies) == before + 1
    with pytest.raises(fp.CapabilityError, match="lists 0"):
        await llm.generate("Q", top_logprobs=2)


@pytest.mark.parametrize(
    ("answer", "prefill"),
    [
        (", Friday", "text"),
        ("Here are some", "none"),
        ("Monday, Tuesday, Wednesday, Thursday, Friday", "none"),
    ],
)
async def test_the_probe_reads_past_reasoning(serve, answer, prefill):
    def thinker(request):
        thoughts = [chunk(reasoning_content=" hm")] * 10
        if request.body["max_tokens"] <= 10:
            return streamed(*thoughts[:3], chunk(finish="length"))
        return streamed(*thoughts, chunk(answer), chunk(finish="stop"))

    _, llm = await serve(thinker, model="m", dialect="moonshot")
    assert (await llm.backend.capabilities(fp.Needs(prefill=True))).prefill == prefill


async def test_deepseek_takes_no_prefill_beside_tools(serve):
    def reason_for(body):
        return (
            "tools" in body
            and body["messages"][-1].get("prefix")
            and "Function call should not be used with prefix"
        )

    server, llm = await serve(refusing(reason_for), model="m", dialect="deepseek", max_tokens=4)
    with pytest.raises(fp.CapabilityError, match=r"xtc needs prefill.*no prefill beside tools"):
        await llm.generate("Q", strategy="xtc", tools=[WEATHER])
    assert not any("tools" in body for body in server.bodies)
    assert (
        "whole_reply"
        in (await llm.generate("Q", strategy=Ban(phrases="cat"), tools=[WEATHER])).fidelity.codes
    )
    assert "whole_reply" not in (await llm.generate("Q", strategy=Ban(phrases="cat"))).fidelity.codes


async def test_openrouter_is_never_asked_for_too_few_tokens(serve):
    floor = refusing(lambda body: body["max_tokens"] < 16 and "max_tokens must be at least 16")
    _, llm = await serve(floor, model="m", dialect="openrouter")
    offered = await llm.backend.capabilities(fp.Needs(ranks=1, prefill=True))
    assert (offered.ranks > 0, offered.prefill) == (True, "text")


async def test_a_providers_default_temperature_does_not_pass_for_the_models_logprobs(serve):
    def tempered(request):
        weights = {
            text: math.exp(logprob / request.body.get("temperature", 0.7)) for text, logprob in TOP.items()
        }
        return commas(
            request.body, {text: math.log(weight / sum(weights.values())) for text, weight in weights.items()}
        )

    _, llm = await serve(tempered, model="m", dialect="openrouter")
    (token,) = (await llm.generate("Q", top_logprobs=2, max_tokens=1)).samples[0].tokens
    (_, first), (_, second) = token.top_logprobs
    assert first - second == pytest.approx(1.0)


async def test_openrouter_without_a_provider_of_logprobs_still_samples(serve):
    def handler(request):
        if request.body.get("logprobs"):
            return error(404, "No endpoints found that can handle the requested parameters.")
        return hello()

    _, llm = await serve(handler, model="m", dialect="openrouter")
    assert (await llm.generate("Q")).text == "Hello"


@pytest.mark.parametrize(("dialect", "is_sent"), [("openai", False), ("together", True), ("generic", True)])
async def test_template_switches_go_only_where_they_are_taken(serve, dialect, is_sent):
    server, llm = await serve(lambda _: hello(), model="m", dialect=dialect, probe=False)
    result = await llm.generate("Q", chat_template_kwargs={"enable_thinking": False})
    assert ("chat_template_kwargs" in server.bodies[0]) == is_sent
    assert ("ignored_setting" in result.fidelity.codes) != is_sent


def together_completions(request):
    """A stream has the token and the finish reason beside the choice. Only a whole reply has a top list."""
    length = request.body["max_tokens"]
    if not request.body["stream"]:
        logprobs = {
            "tokens": [","] * length,
            "token_logprobs": [-0.4] * length,
            "top_logprobs": [TOP] * length,
        }
        return Reply({"choices": [{"text": "," * length, "logprobs": logprobs, "finish_reason": "length"}]})
    token = {"id": 1, "logprob": -0.4, "special": False, "text": ","}
    step = {"token": token, "choices": [{"index": 0, "text": ","}], "finish_reason": None}
    return streamed(*[step] * (length - 1), {**step, "finish_reason": "length"})


async def test_togethers_completions(serve):
    dialect = {"name": "together", "route": "completions"}
    _, llm = await serve(together_completions, model="m", dialect=dialect, max_tokens=3)
    (plain,) = (await llm.generate(raw="Once")).samples
    assert (plain.text, plain.finish_reason, plain.tokens[0].logprob) == (",,,", "length", -0.4)
    (listed,) = (await llm.generate(raw="Once", top_logprobs=3)).samples
    assert [token.text for token, _ in listed.tokens[0].top_logprobs] == list(TOP)


async def recommended(llm, strategy):
    with pytest.raises(fp.CapabilityError) as caught:
        await llm.generate("Q", strategy=strategy)
    message, _, names = str(caught.value).rpartition(" These strategies do run here: ")
    return message, names.rstrip(".").split(", ")


@pytest.mark.parametrize("dialect", ["openai", "generic"])
@pytest.mark.parametrize("strategy", ["dry", {"name": "think", "max_tokens": 4}])
async def test_an_error_recommends_only_what_runs(serve, dialect, strategy):
    def reason_for(body):
        return reasoner(body) or (body["messages"][-1]["role"] == "assistant" and "End with a user message.")

    _, llm = await serve(refusing(reason_for), model="m", dialect=dialect, max_tokens=16)
    _, names = await recommended(llm, strategy)
    assert names == ["ban", "check", "diverse", "loop_guard", "replace", "sample", "vote"]
    for name in names:
        assert (await llm.generate("Q", strategy=specs.example(name))).text


async def test_an_error_names_what_the_user_wrote_and_only_what_is_at_fault(serve):
    _, llm = await serve(lambda request: commas(request.body), model="m", dialect="groq")
    message, names = await recommended(llm, [Smc(constraint=lambda text, complete: True), Ban(phrases="cat")])
    assert message.startswith("smc's constraint needs logprobs")
    assert "smc" not in names
