"""How a model writes tool calls, read off its chat template by rendering some."""

import re
from typing import Any

from forkpoint.backends.calls import TRIAL_NAME, TRIAL_TOOL, CallFormat
from forkpoint.backends.templates import END_TOKENS
from forkpoint.core.request.prompt import THINK_CLOSE

_PROSE = "zqprose"
_CALL = rf'{TRIAL_NAME}(.*?)\{{"key": ?"value"\}}'


def read_call_format(tokenizer: Any) -> CallFormat | None:
    """None if the template shows no tools, or writes arguments in another language than JSON."""
    prose = _render(tokenizer, {"content": _PROSE})
    if TRIAL_NAME not in prose:
        return None
    head = prose.partition(_PROSE)[0]
    one = re.fullmatch(rf"(.+?){_CALL}(.*)", _calls(tokenizer, head, 1), re.DOTALL)
    two = re.fullmatch(rf".+?{_CALL}(.+?){_CALL}.*", _calls(tokenizer, head, 2), re.DOTALL)
    return one and CallFormat(one[1], one[2], one[3], two[2] if two else None)


def _calls(tokenizer: Any, head: str, count: int) -> str:
    """What the model writes in a turn of `count` calls."""
    function = {"name": TRIAL_NAME, "arguments": {"key": "value"}}
    calls = [{"id": f"call0000{index}", "type": "function", "function": function} for index in range(count)]
    text = _render(tokenizer, {"content": "", "tool_calls": calls})
    alike = next((at for at, (a, b) in enumerate(zip(head, text, strict=False)) if a != b), len(head))
    # Two different tags can begin alike, so the shared part must not end inside one.
    shared = re.sub(r"[<\[][^>\]\s]*\Z", "", text[:alike])
    turn = text[len(shared) :].rpartition(THINK_CLOSE)[2]
    for end in filter(None, (*END_TOKENS, tokenizer.eos_token)):
        turn = turn.partition(end)[0]
    return turn.strip()


def _render(tokenizer: Any, reply: dict[str, Any]) -> str:
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}]
    try:
        return str(tokenizer.apply_chat_template(messages, tools=[TRIAL_TOOL], tokenize=False))
    except Exception:  # a template refuses what it has no form for, with any error it likes
        return ""
