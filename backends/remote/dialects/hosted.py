"""Hosted APIs, from their makers' documentation and SDKs. The probe checks what they claim."""

import functools
from dataclasses import replace

from forkpoint.backends.remote.dialects.dialect import Dialect, samplers

_NO_LOGPROBS = "This API gives no logprobs."

_hosted = functools.partial(Dialect, template_kwargs=False)

OPENAI = _hosted(
    name="openai",
    hosts=("api.openai.com", "*.api.openai.com"),
    key_variable="OPENAI_API_KEY",
    prefill=False,
    vocabulary=200_000,
    known_sampler=True,
    omit_neutral=True,
    max_temperature=2,
    max_tokens_field="max_completion_tokens",
    least_max_tokens=16,  # newer models refuse a shorter limit
    max_n=128,
    max_logit_bias=300,
    cache_key_field="prompt_cache_key",
    tiktoken=True,
    calls_beside_schema=True,
    reasoning_field="none",
    attachments=(),
    advice="This API has no prefill. A reasoning model gives logprobs only with "
    "extra_body={'reasoning_effort': 'none'}.",
)

AZURE = replace(
    OPENAI,
    name="azure",
    hosts=("*.openai.azure.com", "*.cognitiveservices.azure.com", "*.services.ai.azure.com"),
    key_variable="AZURE_OPENAI_API_KEY",
    key_header="api-key",
    cache_key_field=None,  # older API versions answer 400 to it
    max_logit_bias=0,  # a deployment's name does not say which vocabulary it has
)

DEEPSEEK = _hosted(
    name="deepseek",
    hosts=("api.deepseek.com",),
    key_variable="DEEPSEEK_API_KEY",
    prefill_message={"prefix": True},
    prefill_path="/beta/chat/completions",
    prefill_beside_tools=False,
    logprobs="processed",
    known_sampler=True,
    max_temperature=2,
    seed_field=None,
    reasoning_field="reasoning_content",
    attachments=(),
    thinking_off={"thinking": {"type": "disabled"}},
    ignored_fields=("logit_bias", "verbosity"),
)

MISTRAL = _hosted(
    name="mistral",
    hosts=("api.mistral.ai",),
    key_variable="MISTRAL_API_KEY",
    prefill_message={"prefix": True},
    echoes_prefill=True,
    max_logprobs=0,  # in the schema, but the models refuse them
    samplers=samplers("top_k"),
    top_k_off=None,
    known_sampler=True,
    max_temperature=1.5,
    max_n=128,
    seed_field="random_seed",
    stream_usage=False,
    cache_key_field="prompt_cache_key",
    reasoning_field="chunks",
    attachments=("reasoning_signature",),
    advice=_NO_LOGPROBS,
)

_RAW_PROMPT = "For prefill, set tokenizer to the model's Hugging Face name; that uses the completions route."

TOGETHER = _hosted(
    name="together",
    hosts=("api.together.xyz", "api.together.ai"),
    key_variable="TOGETHER_API_KEY",
    logprobs_as_integer=True,
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    top_k_off=None,
    stream_usage=False,
    max_n=128,
    template_kwargs=True,
    body={"context_length_exceeded_behavior": "error"},
    advice=_RAW_PROMPT,
)

FIREWORKS = _hosted(
    name="fireworks",
    hosts=("api.fireworks.ai",),
    key_variable="FIREWORKS_API_KEY",
    tokenizer_route="fireworks",
    max_n=128,
    max_logprobs=5,
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    known_sampler=True,
    max_top_k=100,
    max_temperature=2,
    reasoning_field="reasoning_content",
    attachments=(),
    cache_key_field="prompt_cache_key",
    advice=_RAW_PROMPT,
)

OPENROUTER = _hosted(
    name="openrouter",
    hosts=("openrouter.ai",),
    key_variable="OPENROUTER_API_KEY",
    seed_field=None,  # with require_parameters, a seed would rule out providers that lack one
    cache_key_field="session_id",
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    omit_neutral=True,
    max_temperature=2,
    least_max_tokens=16,  # some providers refuse a shorter limit
    reasoning_field="reasoning",
    attachments=("reasoning_details",),
    body={"provider": {"require_parameters": True}},
    advice="Prefill and logprobs depend on the provider. Pin one with "
    "dialect={'body': {'provider': {'order': [NAME], 'allow_fallbacks': False}}}.",
)

GROQ = _hosted(
    name="groq",
    count_penalties=(),
    hosts=("api.groq.com",),
    key_variable="GROQ_API_KEY",
    max_logprobs=0,
    max_temperature=2,
    reasoning_field="reasoning",
    attachments=(),
    advice=_NO_LOGPROBS,
)

CEREBRAS = _hosted(
    name="cerebras",
    hosts=("api.cerebras.ai",),
    key_variable="CEREBRAS_API_KEY",
    tokenizer_route="cerebras",
    max_n=128,
    logprobs="processed",  # it does not say that they are raw
    max_temperature=2,
    reasoning_field="reasoning",
    attachments=(),
    advice=_RAW_PROMPT,
)

DASHSCOPE = _hosted(
    name="dashscope",
    hosts=("dashscope.aliyuncs.com", "dashscope-intl.aliyuncs.com", "dashscope-us.aliyuncs.com"),
    key_variable="DASHSCOPE_API_KEY",
    prefill_message={"partial": True},
    max_logprobs=5,
    reasoning_field="reasoning_content",
    attachments=(),
    max_n=4,
    quota_is_rate=True,
    advice="Only some Qwen models give logprobs and continue a prefill.",
)

MOONSHOT = _hosted(
    name="moonshot",
    hosts=("api.moonshot.ai", "api.moonshot.cn"),
    key_variable="MOONSHOT_API_KEY",
    prefill_message={"partial": True},
    omit_neutral=True,  # its reasoning models refuse any temperature but their own
    max_temperature=1,
    max_n=5,
    seed_field=None,
    reasoning_field="reasoning_content",
    attachments=(),
)

ANTHROPIC = _hosted(
    name="anthropic",
    count_penalties=(),
    hosts=("api.anthropic.com",),
    key_variable="ANTHROPIC_API_KEY",
    max_logprobs=0,
    omit_neutral=True,
    max_temperature=1,
    seed_field=None,
    reasoning_field="none",
    attachments=(),
    ignored_fields=("logit_bias", "reasoning_effort", "verbosity"),
    advice="This API gives no logprobs, and models from Claude 4.6 on refuse a prefill.",
)

GEMINI = _hosted(
    name="gemini",
    hosts=("generativelanguage.googleapis.com",),
    key_variable="GEMINI_API_KEY",
    max_logprobs=0,
    seed_field=None,
    reasoning_field="none",
    attachments=("extra_content",),
    max_n=8,
    quota_is_rate=True,
    advice="This API gives no logprobs, and recent models refuse a prefill.",
)

HOSTED = (
    OPENAI,
    AZURE,
    DEEPSEEK,
    MISTRAL,
    TOGETHER,
    FIREWORKS,
    OPENROUTER,
    GROQ,
    CEREBRAS,
    DASHSCOPE,
    MOONSHOT,
    ANTHROPIC,
    GEMINI,
)
