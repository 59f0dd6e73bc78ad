"""Messages and tools that OpenAI's API takes, and some chat template does not."""


def history(*messages):
    return [{"role": "user", "content": "FIRST"}, *messages]


def call(id, arguments='{"city": "Oslo"}'):
    return {"id": id, "type": "function", "function": {"name": "forecast", "arguments": arguments}}


CONVERSATIONS = {
    "parallel calls with long ids, whose results came out of order": history(
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [call("call_" + "a" * 24), call("call_2", '{"city": "Rome"}')],
        },
        {"role": "tool", "tool_call_id": "call_2", "content": [{"type": "text", "text": "WARM"}]},
        {"role": "tool", "tool_call_id": "call_" + "a" * 24, "content": "COLD"},
    ),
    "a comment, reasoning and no arguments": history(
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning": "Hm.",
            "refusal": None,
            "tool_calls": [call("1", "")],
        },
        {"role": "tool", "tool_call_id": "1", "content": "COLD"},
    ),
    "a turn that ended while thinking": history(
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": []},
        {"role": "user", "content": "SECOND"},
    ),
    "the user after a result": history(
        {"role": "assistant", "content": "", "tool_calls": [call("1")]},
        {"role": "tool", "tool_call_id": "1", "content": "COLD"},
        {"role": "user", "content": "SECOND"},
    ),
    "roles in any order": [
        {"role": "system", "content": "RULES"},
        {"role": "developer", "content": "STYLE"},
        {"role": "assistant", "content": "HELLO"},
        *history({"role": "user", "content": "SECOND"}, {"role": "system", "content": "LATE"}),
    ],
}
BARE_TOOLS = [
    {"type": "function", "function": {"name": "forecast"}},
    {
        "type": "function",
        "function": {
            "name": "note",
            "strict": None,
            "parameters": {"properties": {"any": {}, "some": {"type": ["string", "null"]}}},
        },
    },
]
