"""A text's tokens where the server has not said: by tiktoken for OpenAI's models, or else by a guess."""

import asyncio
import concurrent.futures
import functools
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_TIKTOKEN_SECONDS = 10.0


def estimate_tokens(text: str) -> int:
    return -(-len(text.encode()) // 4)


@dataclass(frozen=True, slots=True)
class Tiktoken:
    encoding: Any = None
    """The tiktoken encoding, or None if it could not be loaded."""
    is_the_models: bool = False
    """Whether this is the model's own encoding. A stand-in serves to count tokens, but not to name them."""

    def count(self, text: str) -> int:
        return len(self.encoding.encode_ordinary(text)) if self.encoding else estimate_tokens(text)

    def ids_of(self, texts: tuple[str, ...]) -> tuple[int, ...]:
        """The ids of the texts that are one token each. Lower ids are commoner tokens, and come first."""
        return _single_tokens(self.encoding, texts) if self.is_the_models else ()


@functools.lru_cache(maxsize=16)
def _single_tokens(encoding: Any, texts: tuple[str, ...]) -> tuple[int, ...]:
    ids = set()
    for text in texts:
        with suppress(KeyError):
            ids.add(encoding.encode_single_token(text))
    return tuple(sorted(ids))


async def load_tiktoken(model: str) -> Tiktoken:
    loaded: concurrent.futures.Future[Tiktoken] = concurrent.futures.Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            import tiktoken

            try:
                loaded.set_result(Tiktoken(tiktoken.encoding_for_model(model), is_the_models=True))
            except KeyError:  # a deployment's name, or a model newer than tiktoken
                loaded.set_result(Tiktoken(tiktoken.get_encoding("o200k_base")))
        except Exception as error:
            loaded.set_exception(error)

    # Its download has no time limit, and an executor's thread would hold up the interpreter's exit.
    threading.Thread(target=load, name="forkpoint-tiktoken", daemon=True).start()
    try:
        async with asyncio.timeout(_TIKTOKEN_SECONDS):
            return await asyncio.wrap_future(loaded)
    except Exception as error:
        message = "tiktoken did not load (%r); counting 4 bytes a token, and sending no logit bias."
        logging.getLogger("forkpoint").warning(message, error)
        return Tiktoken()
