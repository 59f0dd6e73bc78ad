"""The model families that are known. To add one, give it a row here and one in tests/families/table.py."""

from dataclasses import dataclass

from forkpoint.core.formats.calls import CALL_ID, CallFormat, QuotedArguments, TaggedArguments
from forkpoint.core.formats.thinking import THINK_TAGS, Marker, ThinkingFormat


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    thinking: ThinkingFormat | None
    calls: CallFormat
    end_tokens: tuple[str, ...]
    takes_comments: bool = True
    """Whether the template has a place for prose before a call. If not, that is passed as reasoning."""


def _deepseek(words: str) -> str:
    """Spell a DeepSeek control token, which has full-width bars, and a low block for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


HERMES = CallFormat(
    before='<tool_call>\n{"name": "',
    between='", "arguments": ',
    after="}\n</tool_call>",
    joint='}\n</tool_call>\n<tool_call>\n{"name": "',
)

_QWEN_XML = CallFormat(
    before="<tool_call>\n<function=",
    between=">\n",
    after="</function>\n</tool_call>",
    joint="</function>\n</tool_call>\n<tool_call>\n<function=",
    arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n"),
)

_GLM = CallFormat(
    before="<tool_call>",
    between="\n",
    after="</tool_call>",
    joint="</tool_call>\n<tool_call>",
    arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
)

_GEMMA_THINKING = ThinkingFormat("<|channel>thought", "<channel|>")
_GEMMA = CallFormat(
    before="<|tool_call>call:",
    between="",
    after="<tool_call|>",
    joint="<tool_call|><|tool_call>call:",
    arguments=QuotedArguments('<|"|>'),
)

_HARMONY_THINKING = ThinkingFormat(
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
    recipient="to=",
    header_markers=(
        Marker("<|channel|>", "start", "header"),
        Marker("to=", "start", "header"),
        Marker("analysis<|message|>", "header", "reasoning"),
        Marker("<|message|>", "header", "answer"),  # the final channel, or a comment before a call
        Marker("<|end|>", "reasoning", "header"),
        Marker("<|end|>", "answer", "header"),
    ),
)

# The template names the tool before the channel, and the model usually names it after.
_HARMONY_BETWEEN = "<|channel|>commentary json<|message|>"
_HARMONY = CallFormat(
    before=" to=functions.",
    between=_HARMONY_BETWEEN,
    after="",
    variants=(
        (" json<", " <|constrain|>json<"),
        (" json<", "<"),
        (_HARMONY_BETWEEN, " <|constrain|>json<|message|>"),
        (_HARMONY_BETWEEN, " json<|message|>"),
        (_HARMONY_BETWEEN, "<|message|>"),
    ),
)

_MISTRAL_THINKING = ThinkingFormat("[THINK]", "[/THINK]")
_MINISTRAL = CallFormat(before="[TOOL_CALLS]", between="[ARGS]", after="", joint="[TOOL_CALLS]")
_MISTRAL_SMALL = CallFormat(
    before="[TOOL_CALLS]",
    between=f"[CALL_ID]{CALL_ID}[ARGS]",
    after="",
    joint="[TOOL_CALLS]",
    variants=((f"[CALL_ID]{CALL_ID}", ""),),
)
_MISTRAL_NEMO = CallFormat(
    before='[TOOL_CALLS] [{"name": "',
    between='", "arguments": ',
    after=f', "id": "{CALL_ID}"}}]',
    joint=f', "id": "{CALL_ID}"}}, {{"name": "',
    variants=((f', "id": "{CALL_ID}"', ""),),
)

_CALLS_BEGIN = _deepseek("tool calls begin")
_CALL_BEGIN = _deepseek("tool call begin")
_SEPARATOR = _deepseek("tool sep")
_CALL_END = _deepseek("tool call end")
_CALLS_END = _deepseek("tool calls end")
_DEEPSEEK_END = _deepseek("end of sentence")
_DEEPSEEK_V31 = CallFormat(
    before=_CALLS_BEGIN + _CALL_BEGIN,
    between=_SEPARATOR,
    after=_CALL_END + _CALLS_END,
    joint=_CALL_END + _CALL_BEGIN,
)
_DEEPSEEK_R1 = CallFormat(
    before=f"{_CALLS_BEGIN}{_CALL_BEGIN}function{_SEPARATOR}",
    between="\n```json\n",
    after=f"\n```{_CALL_END}{_CALLS_END}",
    joint=f"\n```{_CALL_END}\n{_CALL_BEGIN}function{_SEPARATOR}",
)

_LLAMA = CallFormat(
    before='{"name": "',
    between='", "parameters": ',
    after="}",
    variants=(
        ('{"name"', '<|python_tag|>{"name"'),
        ('{"name"', '{"type": "function", "name"'),
        ('{"name"', '<|python_tag|>{"type": "function", "name"'),
        ('"parameters"', '"arguments"'),
    ),
)

_TABLE = (
    Family("qwen3", THINK_TAGS, HERMES, ("<|im_end|>",)),
    Family("qwen3.5", THINK_TAGS, _QWEN_XML, ("<|im_end|>",)),
    Family("qwen3-coder", None, _QWEN_XML, ("<|im_end|>",)),
    Family("gpt-oss", _HARMONY_THINKING, _HARMONY, ("<|return|>", "<|call|>"), takes_comments=False),
    Family("gemma4", _GEMMA_THINKING, _GEMMA, ("<turn|>", "<|tool_response>"), takes_comments=False),
    Family("ministral", _MISTRAL_THINKING, _MINISTRAL, ("</s>",)),
    Family("mistral-small", None, _MISTRAL_SMALL, ("</s>",)),
    Family("mistral-nemo", None, _MISTRAL_NEMO, ("</s>",)),
    Family("glm", THINK_TAGS, _GLM, ("<|user|>", "<|observation|>")),
    Family("deepseek-r1", THINK_TAGS, _DEEPSEEK_R1, (_DEEPSEEK_END,)),
    Family("deepseek-v3.1", THINK_TAGS, _DEEPSEEK_V31, (_DEEPSEEK_END,)),
    Family("llama3", None, _LLAMA, ("<|eot_id|>", "<|eom_id|>")),
)

FAMILIES = {family.name: family for family in _TABLE}

END_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    _DEEPSEEK_END,
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "</s>",
)
"""Tokens that end a turn in any model that has them as control tokens, unless they are its markers."""

OPENERS = tuple(
    marker.encode()
    for marker in (
        "<tool_call>",
        "[TOOL_CALLS]",
        "<|python_tag|>",
        "<function=",
        "<|tool_call|>",  # Granite, Phi-4
        "<|tool_call>",
        "<|tool_calls_section_begin|>",  # Kimi
        _CALLS_BEGIN,
        "to=functions.",
    )
)
"""How a call may begin in the midst of other text, where the model's own format is not known."""
