"""How many tokens a prompt has, where the server has not said."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Callable

_TIKTOKEN_SECONDS = 10.0


def estimate_tokens(text: str) -> int:
    return -(-len(text.encode()) // 4)


async def load_tiktoken(model: str) -> Callable[[str], int]:
    """A token counter for an OpenAI model, or the estimate if its vocabulary cannot be had."""
    loaded: concurrent.futures.Future[Callable[[str], int]] = concurrent.futures.Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            import tiktoken

            try:
                encoding = tiktoken.encoding_for_model(model)
            except KeyError:  # a deployment's name, or a model newer than tiktoken
                encoding = tiktoken.get_encoding("o200k_base")
            loaded.set_result(lambda text: len(encoding.encode_ordinary(text)))
        except Exception as error:
            loaded.set_exception(error)

    # Its download has no time limit, and an executor's thread would hold up the interpreter's exit.
    threading.Thread(target=load, name="forkpoint-tiktoken", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(loaded), _TIKTOKEN_SECONDS)
    except Exception as error:
        logging.getLogger("forkpoint").warning("tiktoken did not load (%r); counting 4 bytes a token.", error)
        return estimate_tokens
