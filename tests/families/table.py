"""For each model family: a real chat template, and the tokens in which such a model writes a turn."""

from dataclasses import dataclass, field

from tests.support.real_templates import real_template
from tests.support.scripted import scripted_model, scripted_tokenizer

ARGUMENTS = {"city": "Oslo", "days": 2}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo"]}, "days": {"type": "integer", "enum": [2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
FORECAST = {
    "type": "function",
    "function": {"name": "forecast", "description": "Rain.", "parameters": PARAMETERS},
}
JSON = '{"city": "Oslo", "days": 2}'


@dataclass(frozen=True)
class Row:
    family: str
    template: str
    special: list
    """Control tokens, of which the first is the one that the tokenizer calls its end of text."""
    call: list
    plain: list = field(default_factory=list)
    """Added tokens that are not special."""
    opening: list = field(default_factory=list)
    """Of thinking, if the template leaves that to the model."""
    closing: list = field(default_factory=list)
    before_answer: list = field(default_factory=list)
    end: str = ""
    """Of an answer, if that is not the end of text."""
    opener: str = "<think>"
    switches: dict = field(default_factory=dict)
    shows_reasoning: bool = True
    """Whether its template shows the reasoning that led to a call."""
    lists_tools: bool = True
    ollama_renderer: str = ""

    @property
    def end_token(self):
        return self.end or self.special[0]

    def build(self, template=None):
        """A model that thinks "PLAN it", and then answers "Yes sir." or calls, with equal chances."""
        thought = [*self.opening, "PLAN", " it", *self.closing] if self.closing else []
        scripts = [[*thought, *self.before_answer, "Yes", " sir.", self.end_token], [*thought, *self.call]]
        continuations = [[",", " sir.", self.end_token], [" madam.", self.end_token]]
        continuations.append([".", self.end_token])  # Ollama goes on from text, which it cuts into bytes
        if self.closing:
            continuations.append(["!", " again", *self.closing[:2]])
        second_choices = [("Yes", " madam.")]
        pieces = [piece for run in (*scripts, *continuations) for piece in run]
        template = template or real_template(self.template)
        tokenizer = scripted_tokenizer(
            pieces, template, special=[*self.special, "<s>"], plain=self.plain, bos="<s>"
        )
        return scripted_model(tokenizer, scripts, continuations, second_choices), tokenizer


def _deepseek(*names):
    return [f"<\uff5c{name.replace(' ', chr(0x2581))}\uff5c>" for name in names]


_THINK = ["<think>", "</think>"]
_QWEN = {
    "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "plain": [*_THINK, "<tool_call>", "</tool_call>"],
    "end": "<|im_end|>",
}
_QWEN_XML = [
    *(
        "<tool_call>",
        "\n<function=",
        "forecast",
        ">\n<parameter=city>\n",
        "Oslo",
        "\n</parameter>\n<parameter",
    ),
    *("=days>\n2\n</parameter>\n", "</function>\n", "</tool_call>", "<|im_end|>"),
]
_GLM = {
    "special": ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
    "plain": [
        *_THINK,
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ],
    "end": "<|user|>",
}
_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = _deepseek(
    "tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end"
)
_DEEPSEEK = {
    "special": _deepseek("end of sentence"),
    "plain": [*_THINK, *_deepseek("User", "Assistant"), _CALLS, _CALL, _SEP, _CALL_END, _CALLS_END],
    "closing": ["</think>"],
    "shows_reasoning": False,
    "lists_tools": False,
}

TABLE = [
    Row(
        "qwen3",
        "qwen3",
        **_QWEN,
        opening=["<think>"],
        closing=["</think>", "\n\n"],
        call=[
            "<tool_call>",
            '\n{"name": "',
            "forecast",
            '", "arguments": ',
            JSON,
            "}\n",
            "</tool_call>",
            "<|im_end|>",
        ],
    ),
    Row(
        "qwen3.5",
        "qwen3_5_think",
        **_QWEN,
        closing=["</think>", "\n\n"],
        call=_QWEN_XML,
        ollama_renderer="qwen3.5",
    ),
    Row(
        "qwen3-coder",
        "qwen3_coder",
        **{**_QWEN, "plain": _QWEN["plain"][2:]},
        call=_QWEN_XML,
        ollama_renderer="qwen3-coder",
    ),
    Row(
        "gpt-oss",
        "gptoss",
        special=[
            "<|return|>",
            "<|call|>",
            "<|start|>",
            "<|channel|>",
            "<|message|>",
            "<|end|>",
            "<|constrain|>",
        ],
        opener="<|channel|>analysis<|message|>",
        opening=["<|channel|>", "analysis", "<|message|>"],
        closing=["<|end|>", "<|start|>", "assistant", "<|channel|>"],
        before_answer=["final", "<|message|>"],
        call=[
            "commentary",
            " to",
            "=functions.",
            "forecast ",
            "<|constrain|>",
            "json",
            "<|message|>",
            JSON,
            "<|call|>",
        ],
    ),
    Row(
        "gemma4",
        "gemma4_v10",
        special=[
            "<eos>",
            "<|turn>",
            "<turn|>",
            "<|channel>",
            "<channel|>",
            "<|tool_call>",
            "<tool_call|>",
            '<|"|>',
            "<|tool_response>",
        ],
        end="<turn|>",
        opener="<|channel>thought\n",
        opening=["<|channel>", "thought\n"],
        closing=["<channel|>"],
        switches={"enable_thinking": True},
        call=[
            "<|tool_call>",
            "call:",
            "forecast",
            "{city:",
            '<|"|>',
            "Oslo",
            '<|"|>',
            ",days:2}",
            "<tool_call|>",
            "<|tool_response>",
        ],
        ollama_renderer="gemma4",
    ),
    Row(
        "ministral",
        "mistral_large_4",
        special=["</s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
        opener="[THINK]",
        opening=["[THINK]"],
        closing=["[/THINK]"],
        call=["[TOOL_CALLS]", "forecast", "[ARGS]", JSON, "</s>"],
    ),
    Row(
        "glm",
        "glm4_7",
        **_GLM,
        closing=["</think>"],
        call=[
            *("<tool_call>", "forecast", "<arg_key>", "city", "</arg_key>", "<arg_value>", "Oslo"),
            *(
                "</arg_value><arg_key>days</arg_key><arg_value>2",
                "</arg_value>",
                "</tool_call>",
                "<|observation|>",
            ),
        ],
        ollama_renderer="glm-4.7",
    ),
    Row(
        "deepseek-r1",
        "deepseek_r1_distill",
        **_DEEPSEEK,
        call=[
            _CALLS,
            _CALL,
            "function",
            _SEP,
            "forecast",
            "\n```json\n",
            JSON,
            "\n```",
            _CALL_END,
            _CALLS_END,
            *_DEEPSEEK["special"],
        ],
    ),
    Row(
        "deepseek-v3.1",
        "deepseekv3_v6",
        **_DEEPSEEK,
        switches={"thinking": True},
        call=[_CALLS, _CALL, "forecast", _SEP, JSON, _CALL_END, _CALLS_END, *_DEEPSEEK["special"]],
    ),
    Row(
        "llama3",
        "llama3_1",
        special=[
            "<|end_of_text|>",
            "<|eot_id|>",
            "<|eom_id|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
            "<|python_tag|>",
        ],
        end="<|eot_id|>",
        call=['{"', 'name": "', "forecast", '", "parameters": ', JSON + "}", "<|eom_id|>"],
    ),
]
