"""Fill in the middle: the prompts of the models that have tokens for it."""

import re

from forkpoint.core.contracts.backend import Backend
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import CapabilityError
from forkpoint.core.request.prompt import Prompt

_TEMPLATES = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite
    # DeepSeek
    "<\uff5cfim\u2581begin\uff5c>{prefix}<\uff5cfim\u2581hole\uff5c>{suffix}<\uff5cfim\u2581end\uff5c>",
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
)
_ADDED_TOKENS = 2  # a tokenizer may begin a text with BOS, and with a space


async def infill_prompt(backend: Backend, prefix: str, suffix: str) -> str:
    """The raw prompt after which the model writes what lies between the two.

    Raises:
        CapabilityError: If the model has no tokens for that, or the backend does not show them.
    """
    for template in _TEMPLATES:
        markers = re.findall(r"[<\[].*?[>\]]", template)
        try:
            cursor = await backend.open(Prompt(raw="".join(markers)), Ledger())
        except CapabilityError:
            break  # it takes no raw text
        await cursor.release()
        # A marker that is not a token of its own takes three or more.
        if cursor.prompt_ids and len(markers) <= len(cursor.prompt_ids) <= len(markers) + _ADDED_TOKENS:
            return template.format(prefix=prefix, suffix=suffix)
    raise CapabilityError(
        "suffix needs a model with tokens to fill in the middle, on a backend that has token ids. "
        "Leave it out, or use a model such as Qwen2.5-Coder."
    )
