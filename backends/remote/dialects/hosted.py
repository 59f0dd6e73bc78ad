"""Hosted APIs, from their makers' documentation and SDKs. The probe checks what they claim."""

from dataclasses import replace

from forkpoint.backends.remote.dialects.dialect import Dialect, samplers

_NO_LOGPROBS = "This API gives no logprobs."

OPENAI = Dialect(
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
    cache_key_field="prompt_cache_key",
    tiktoken=True,
    calls_beside_schema=True,
    reasoning_field="none",
    attachments=(),
    advice="This API has no prefill; emulate_prefill=True makes diverse run. "
    "A reasoning model gives logprobs only at reasoning effort 'none'.",
)

AZURE = replace(
    OPENAI,
    name="azure",
    hosts=("*.openai.azure.com", "*.cognitiveservices.azure.com", "*.services.ai.azure.com"),
    key_variable="AZURE_OPENAI_API_KEY",
    key_header="api-key",
    cache_key_field=None,  # older API versions answer 400 to it
)

DEEPSEEK = Dialect(
    name="deepseek",
    hosts=("api.deepseek.com",),
    key_variable="DEEPSEEK_API_KEY",
    prefill_message={"prefix": True},
    prefill_path="/beta/chat/completions",
    logprobs="processed",
    known_sampler=True,
    max_temperature=2,
    seed_field=None,
    reasoning_field="reasoning_content",
    attachments=(),
    body={"thinking": {"type": "disabled"}},  # while thinking it ignores temperature
)

MISTRAL = Dialect(
    name="mistral",
    hosts=("api.mistral.ai",),
    key_variable="MISTRAL_API_KEY",
    prefill_message={"prefix": True},
    echoes_prefill=True,
    max_logprobs=0,  # in the schema, but the models refuse them
    known_sampler=True,
    seed_field="random_seed",
    stream_usage=False,
    cache_key_field="prompt_cache_key",
    reasoning_field="chunks",
    attachments=("reasoning_signature",),
    advice=_NO_LOGPROBS,
)

_RAW_PROMPT = "For prefill, set tokenizer to the model's Hugging Face name; that uses the completions route."

TOGETHER = Dialect(
    name="together",
    hosts=("api.together.xyz", "api.together.ai"),
    key_variable="TOGETHER_API_KEY",
    logprobs_as_integer=True,
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    top_k_off=None,
    stream_usage=False,
    body={"context_length_exceeded_behavior": "error"},
    advice=_RAW_PROMPT,
)

FIREWORKS = Dialect(
    name="fireworks",
    hosts=("api.fireworks.ai",),
    key_variable="FIREWORKS_API_KEY",
    max_logprobs=5,
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    known_sampler=True,
    max_top_k=100,
    reasoning_field="reasoning_content",
    attachments=(),
    cache_key_field="prompt_cache_key",
    advice=_RAW_PROMPT,
)

OPENROUTER = Dialect(
    name="openrouter",
    hosts=("openrouter.ai",),
    key_variable="OPENROUTER_API_KEY",
    seed_field=None,  # with require_parameters, a seed would rule out providers that lack one
    cache_key_field="session_id",
    omit_neutral=True,
    reasoning_field="reasoning",
    attachments=("reasoning_details",),
    body={"provider": {"require_parameters": True}},
    advice="Prefill and logprobs depend on the provider. Pin one with "
    "dialect={'body': {'provider': {'order': [NAME], 'allow_fallbacks': False}}}.",
)

GROQ = Dialect(
    name="groq",
    hosts=("api.groq.com",),
    key_variable="GROQ_API_KEY",
    max_logprobs=0,
    reasoning_field="reasoning",
    attachments=(),
    advice=_NO_LOGPROBS,
)

CEREBRAS = Dialect(
    name="cerebras",
    hosts=("api.cerebras.ai",),
    key_variable="CEREBRAS_API_KEY",
    reasoning_field="reasoning",
    attachments=(),
    advice=_RAW_PROMPT,
)

DASHSCOPE = Dialect(
    name="dashscope",
    hosts=("dashscope.aliyuncs.com", "dashscope-intl.aliyuncs.com", "dashscope-us.aliyuncs.com"),
    key_variable="DASHSCOPE_API_KEY",
    prefill_message={"partial": True},
    max_logprobs=5,
    reasoning_field="reasoning_content",
    attachments=(),
    advice="Only some Qwen models give logprobs and continue a prefill.",
)

MOONSHOT = Dialect(
    name="moonshot",
    hosts=("api.moonshot.ai", "api.moonshot.cn"),
    key_variable="MOONSHOT_API_KEY",
    prefill_message={"partial": True},
    samplers={},  # current models answer 400 to any temperature but their own
    seed_field=None,
    reasoning_field="reasoning_content",
    attachments=(),
)

ANTHROPIC = Dialect(
    name="anthropic",
    hosts=("api.anthropic.com",),
    key_variable="ANTHROPIC_API_KEY",
    max_logprobs=0,
    omit_neutral=True,
    max_temperature=1,
    seed_field=None,
    reasoning_field="none",
    attachments=(),
    advice="This API gives no logprobs, and models from Claude 4.6 on refuse a prefill.",
)

GEMINI = Dialect(
    name="gemini",
    hosts=("generativelanguage.googleapis.com",),
    key_variable="GEMINI_API_KEY",
    max_logprobs=0,
    seed_field=None,
    reasoning_field="none",
    attachments=("extra_content",),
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
