"""One set of weights on Tinker. The SDK's errors become Forkpoint's here; it does its own retrying."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from forkpoint.backends.redaction import Secrets, without_keys
from forkpoint.backends.windows import Window
from forkpoint.core.errors import BackendError, ContextLengthError, ForkpointError
from forkpoint.core.sampling.distribution import Sampling

SECRETS = Secrets()
"""The keys that this process has given to Tinker."""

_ASKING_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Scored:
    """Tokens, each with its logprob and the likeliest ids at its position."""

    ids: Sequence[int]
    logprobs: Sequence[float]
    windows: Sequence[Window | None]
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Sampler:
    client: Any
    weights: str

    async def sample(
        self,
        prompt: Sequence[int],
        length: int,
        sampling: Sampling,
        seed: int,
        ranks: int,
        stop: Sequence[int],
    ) -> Scored:
        """Draw one sample. The service reports its logprobs after the temperature."""
        settings = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
        }
        settings |= {"max_tokens": length, "seed": seed}
        reply = await self._request(
            prompt, {**settings, "stop": list(stop) or None}, topk_sample_logprobs=ranks
        )
        (drawn,) = reply.sequences
        return _checked(drawn.tokens, drawn.logprobs, drawn.topk_logprobs if ranks else None, ranks, reply)

    async def score(self, prompt: Sequence[int], ids: Sequence[int], ranks: int) -> Scored:
        """The raw logprobs of `ids` after `prompt`."""
        asked = {"include_prompt_logprobs": True, "topk_prompt_logprobs": ranks}
        if len(prompt) > 1:  # so that the prompt can come from the cache
            asked["prompt_logprobs_last_n"] = len(ids)
        reply = await self._request([*prompt, *ids], {"max_tokens": 1}, **asked)
        logprobs, windows = (
            (it or [])[-len(ids) :] for it in (reply.prompt_logprobs, reply.topk_prompt_logprobs)
        )
        return _checked(ids, logprobs, windows, ranks, reply)

    async def _request(self, prompt: Sequence[int], settings: dict[str, Any], **asked: Any) -> Any:
        from tinker import ModelInput, SamplingParams

        with translated_errors():
            return await self.client.sample(
                ModelInput.from_ints(list(prompt)), 1, SamplingParams(**settings), **asked
            )


def _checked(ids: Sequence[int], logprobs: Any, windows: Any, ranks: int, reply: Any) -> Scored:
    windows = windows if ranks else [None] * len(ids)
    if not len(ids) == len(logprobs or ()) == len(windows or ()) or None in (logprobs or ()):
        raise BackendError("Tinker left out logprobs that were asked for. Check that this model gives them.")
    return Scored(ids, logprobs, windows, reply.prompt_cache_hit_tokens)


async def stated_context(client: Any) -> int | None:
    """The size of the context of a sampling client's model. None if the service does not say."""
    from tinker import RestClient

    try:
        with translated_errors():
            async with asyncio.timeout(_ASKING_SECONDS):
                capabilities = await RestClient(client.holder).get_server_capabilities()
    except (BackendError, TimeoutError):
        return None  # sampling may work all the same, and its refusals then show the size
    sizes = {model.model_name: model.max_context_length for model in capabilities.supported_models or ()}
    return sizes.get(client.get_base_model())


@contextmanager
def translated_errors() -> Iterator[None]:
    from tinker import TinkerError

    try:
        yield
    except ForkpointError:
        raise
    except (TinkerError, ValueError, RuntimeError) as error:  # a failed poll is a plain ValueError
        SECRETS.add(os.environ.get("TINKER_API_KEY", ""))
        redacted = without_keys(SECRETS.redact(str(error)))
        cause = error if redacted == str(error) else None  # a traceback would show the key again
        said = " ".join(redacted.split())[:400].rstrip(".")
        status = getattr(error, "status_code", None)
        if "context window" in said:
            raise ContextLengthError(f"Tinker: {said}. Shorten the prompt.", status) from cause
        raise BackendError(f"Tinker: {said}.", status) from cause
