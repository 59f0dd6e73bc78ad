"""Servers that people run themselves."""

from forkpoint.backends.remote.dialects.dialect import Dialect, samplers

CONTINUE_FINAL_MESSAGE = {"continue_final_message": True, "add_generation_prompt": False}

_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}

GENERIC = Dialect(
    max_n=None,
    advice="If the server has a raw completions route, set tokenizer to the model's Hugging Face name.",
)

LLAMACPP = Dialect(
    name="llamacpp",
    route="llamacpp",
    watches_model=True,
    answers_any_name=True,
    trims_prefill=False,
    max_logprobs=128,  # the server has no cap, but each rank costs time at both ends
    logprobs_certain=True,
    samplers=samplers("top_k", "min_p", repetition_penalty="repeat_penalty"),
    count_penalties=(),  # its own count the prompt too
    penalty_window_field="repeat_last_n",
    known_sampler=True,
    body={
        # Its own order puts temperature last. Samplers that are not listed are off.
        "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
        "dynatemp_range": 0,
        "mirostat": 0,
        "cache_prompt": True,
        **_NO_PENALTIES,
    },
    same_order=True,
    keeps_slot=True,
    tool_choice="ignored",  # its "required" lets any amount of prose come first
    json_object=False,
    binds_calls=True,
    reasoning_field="reasoning_content",
    ignored_fields=("reasoning_effort", "verbosity"),
)

VLLM = Dialect(
    name="vllm",
    route="vllm",
    watches_model=True,
    prefill_body=CONTINUE_FINAL_MESSAGE,
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    known_sampler=True,
    same_order=True,
    max_temperature=2,
    cache_key_header="X-Session-ID",
    neutral_body={"return_weight_versions": True},  # its Rust front end refuses this, and it is then dropped
    body={"watermarking": False, **_NO_PENALTIES},
    ignored_fields=("verbosity",),
)

SGLANG = Dialect(
    name="sglang",
    route="sglang",
    watches_model=True,
    answers_any_name=True,
    names_adapters=True,
    prefill_body={"continue_final_message": True},
    trims_prefill=False,
    max_logprobs=128,
    logprobs="tempered",
    samplers=samplers("top_k", "min_p", "repetition_penalty"),
    known_sampler=True,
    top_k_off=-1,
    penalizes_prompt=False,
    # Beside sampling_params, where a version without watermarks ignores it. Inside, it would be refused.
    neutral_body={"watermark": {"enabled": False}},
    cache_key_header="X-SMG-Routing-Key",
    ignored_fields=("verbosity",),
)

OLLAMA = Dialect(
    name="ollama",
    route="ollama",
    # There it ignores most samplers, and keeps a top-k of 40.
    on_openai_routes={"samplers": samplers(), "known_sampler": False, "body": {}},
    ignored_fields=("logit_bias", "verbosity"),
    logprobs_certain=True,
    samplers=samplers("top_k", "min_p", repetition_penalty="repeat_penalty"),
    count_penalties=(),  # as llama.cpp's
    known_sampler=True,
    tool_choice="ignored",
    reasoning_field="reasoning",  # on its OpenAI route
    body={"options": _NO_PENALTIES},
    advice="Leave the dialect's route at 'ollama', or give the model a template that leaves a final "
    "assistant message open.",
)

KOBOLDCPP = Dialect(
    name="koboldcpp",
    count_penalties=(),
    max_logprobs=10,
    logprobs="processed",
    streams_logprobs=False,
    # Its top-k is 100 unless it is sent. A cut to the 3,000 likeliest tokens cannot be switched off.
    samplers=samplers("top_k", "min_p"),
)

MLX = Dialect(
    name="mlx",
    count_penalties=(),
    route="mlx",
    tokenizer_route="mlx",
    on_openai_routes={"max_logprobs": 0},  # it names tokens only as a vocabulary does
    default_model="default_model",  # any other name loads that model anew, without the adapter
    seeds_every_request=False,  # it batches only requests without a seed
    ignored_fields=("reasoning_effort", "verbosity"),
    prefill=False,
    max_logprobs=11,
    logprobs_certain=True,
    streams_logprobs=False,
    samplers=samplers("top_k", "min_p"),  # its repetition penalty would be in the logprobs
    known_sampler=True,
    tool_choice="ignored",
    advice="Set tokenizer to the model's Hugging Face name or folder; that uses the completions route.",
)

SELF_HOSTED = (GENERIC, LLAMACPP, VLLM, SGLANG, OLLAMA, KOBOLDCPP, MLX)
