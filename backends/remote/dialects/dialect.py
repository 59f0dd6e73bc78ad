"""A server's quirks, as data. The defaults describe an unknown OpenAI-style server."""

from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any, Literal

from forkpoint.backends.formats.families import END_TOKENS
from forkpoint.core.request.prompt import ATTACHMENTS
from forkpoint.core.sampling.distribution import COUNT_PENALTIES, NEUTRAL, Sampling
from forkpoint.core.sampling.step import TYPICAL_VOCABULARY
from forkpoint.core.settings import Count, Natural, Positive, Settings

SamplerName = Literal["repetition_penalty", "temperature", "min_p", "top_k", "top_p"]


def samplers(*names: SamplerName, **renamed: str) -> dict[str, str]:
    return {"temperature": "temperature", "top_p": "top_p", **{name: name for name in names}, **renamed}


@dataclass(frozen=True, kw_only=True)
class Dialect(Settings):
    name: str = "generic"
    route: str = "chat"
    """The file in `servers/` that writes its requests and reads its replies."""
    tokenizer_route: str = "completions"
    """The route to take when the endpoint is given a `tokenizer`."""
    on_openai_routes: dict[str, Any] = field(default_factory=dict)
    """The fields below that differ when the server is reached by its chat or completions route."""

    # Identity.
    hosts: tuple[str, ...] = ()
    """Patterns of the host names that speak it."""
    key_variable: str | None = None
    """The vendor's usual variable. It is read only for a URL on one of `hosts`."""
    key_header: str = "Authorization"
    watches_model: bool = False
    """Whether to look at /models again at each call, because the server's replies do not name their model."""
    answers_any_name: bool = False
    """Whether the server ignores a wrong model name, so that the name must be checked against /models."""
    names_adapters: bool = False
    """Whether a LoRA adapter is named as `base:adapter`, and is ignored under any other name."""
    default_model: str | None = None
    """The name under which the server serves what it was started with, adapter included."""

    # Prefill, on the chat route.
    prefill: bool = True
    """Whether the server continues a prefill. False is believed, and True is probed."""
    prefill_message: dict[str, Any] = field(default_factory=dict)
    prefill_body: dict[str, Any] = field(default_factory=dict)
    prefill_path: str | None = None
    """Another path for prefilled requests, from the server's root."""
    prefill_beside_tools: bool = True
    echoes_prefill: bool = False
    trims_prefill: bool = True

    # Logprobs.
    max_logprobs: Natural = 20
    logprobs: Literal["raw", "tempered", "processed"] = "raw"
    """When logprobs are taken: before all samplers, after temperature and penalties, or after cuts too."""
    logprobs_certain: bool = False
    """True if no setting of the server changes the two fields above, so that they need no probe."""
    logprobs_as_integer: bool = False
    streams_logprobs: bool = True
    """Whether a stream has logprobs. If not, a whole reply is asked for when something reads them."""
    vocabulary: Count = TYPICAL_VOCABULARY
    end_tokens: tuple[str, ...] = END_TOKENS
    markup: str = ""
    """Holds the control tokens that must keep their text, since the model's format has them as markers."""

    # Sampling.
    samplers: dict[str, str] = field(default_factory=samplers)
    """The settings it takes, each with its name on the wire."""
    known_sampler: bool = False
    """Whether the server applies no samplers beyond those, so that a draft's distribution is known."""
    same_order: bool = False
    """Whether the server orders samplers as `Sampling` does. If not, only temperature with top-k is safe."""
    omit_neutral: bool = False
    """Some of its models refuse the fields, so they are sent only when set."""
    top_p_beside_temperature: bool = True
    top_k_off: int | None = 0
    """The value that turns top-k off; None leaves the field out."""
    max_top_k: Count | None = None
    max_temperature: Positive | None = None
    neutral_body: dict[str, Any] = field(default_factory=dict)
    """Sent to switch off what the server may apply by default. A field that it refuses is dropped."""
    refused_neutral: tuple[str, ...] = ()
    """Sampler fields that it refuses at their neutral value, and that are then left out."""
    penalizes_prompt: bool = True
    """Whether the repetition penalty counts the prompt, and not only what one request has generated."""
    count_penalties: tuple[str, ...] = ("presence_penalty", "frequency_penalty")
    """The penalties that the server takes, and counts over the output alone."""
    penalty_window_field: str | None = None
    """Says how far back penalties look, where that is not the whole context by default."""
    own_samplers: bool = True
    """Whether rules such as xtc are handed to the server's own samplers, on a route that has them."""
    seed_field: str | None = "seed"
    seeds_every_request: bool = True
    """Whether every request has a seed. If a seed slows the server, only a seeded call sends one."""

    # Tools and typed output.
    tool_choice: Literal["named", "required", "ignored"] = "named"
    """The most that it obeys. Where it ignores the choice, a required call is asked for by JSON schema."""
    calls_beside_schema: bool = False
    """Whether the server can answer with a call or typed output, given both tools and a response format."""
    json_object: bool = True
    """Whether the server enforces JSON without being given a schema."""
    binds_calls: bool = False
    """Whether its chat route holds even an unforced call to a grammar. Its raw route then does alike."""

    # Earlier turns.
    reasoning_field: Literal["as_given", "reasoning_content", "reasoning", "chunks", "none"] = "as_given"
    """The field in which the server takes an assistant's reasoning. `chunks` is within the content."""
    attachments: tuple[str, ...] = ATTACHMENTS
    """The fields that it takes back of those that providers put on a turn."""

    # The rest of a request.
    max_tokens_field: str = "max_tokens"
    least_max_tokens: Count = 1
    max_n: Count | None = 1
    """How many samples one request can give. None is probed."""
    max_logit_bias: Natural = 0
    """How many tokens a request can bias, where tiktoken has the model's vocabulary."""
    context: Count | None = None
    stream_usage: bool = True
    template_kwargs: bool = True
    """Whether its chat route takes `chat_template_kwargs`."""
    quota_is_rate: bool = False
    """Whether the server words its rate limits as other APIs word an account without credit."""
    cache_key_field: str | None = None
    cache_key_header: str | None = None
    keeps_slot: bool = False
    """Ask for the slot that served the draft before, which has the prompt in its cache."""
    body: dict[str, Any] = field(default_factory=dict)
    """Sent with every draft request."""
    thinking_off: dict[str, Any] = field(default_factory=dict)
    """Sent unless a call asks for reasoning, because the model ignores its sampler while it thinks."""
    ignored_fields: tuple[str, ...] = ()
    """OpenAI's fields that its chat route accepts and does not apply. A call that sets one gets a note."""
    tiktoken: bool = False
    advice: str = ""
    """What to do where a strategy cannot run."""

    @classmethod
    def title(cls) -> str:
        return "dialect"

    @property
    def settings(self) -> frozenset[str]:
        """The fields of `Sampling` that it applies."""
        return frozenset([*self.samplers, *self.count_penalties])

    @property
    def continues(self) -> bool:
        """Whether a request can go on from given output. Every route but chat can."""
        return self.prefill or self.route != "chat"

    def serves(self, host: str) -> bool:
        return any(fnmatch(host, pattern) for pattern in self.hosts)

    def sampler_fields(self, sampling: Sampling, reads_logprobs: bool = False) -> dict[str, Any]:
        """Every setting is sent, neutral ones too, since most servers truncate by default."""
        fields = {}
        for name, wire_name in self.samplers.items():
            value = getattr(sampling, name)
            if value == getattr(NEUTRAL, name):
                # An unknown default temperature would be in the logprobs, and pass for the model's own.
                is_needed = name == "temperature" and reads_logprobs and not self.known_sampler
                if (self.omit_neutral and not is_needed) or wire_name in self.refused_neutral:
                    continue
                if name == "top_k":
                    value = self.top_k_off
            if value is not None:
                fields[wire_name] = value
        fields |= {name: getattr(sampling, name) for name in self.count_penalties if getattr(sampling, name)}
        if not self.top_p_beside_temperature and {"temperature", "top_p"} <= fields.keys():
            del fields["temperature" if sampling.temperature == 1 else "top_p"]
        return fields

    def may_reorder(self, sampling: Sampling) -> bool:
        """Whether the server's own order of samplers could change the distribution."""
        changed = sampling.changed() - COUNT_PENALTIES - {"repetition_penalty"}
        return not self.same_order and len(changed) > 1 and bool(changed & {"top_p", "min_p"})

    def reports_raw(self, sampling: Sampling) -> bool:
        """Whether the logprobs that come back under `sampling` are the model's own."""
        if self.logprobs == "tempered":
            return sampling.temperature in (0, 1) and not sampling.has_penalty
        return self.logprobs == "raw" or sampling == NEUTRAL
