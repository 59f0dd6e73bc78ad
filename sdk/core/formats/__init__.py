"""How a model family marks its thinking, its tool calls and the end of its turn.

thinking      the markers around thinking, and how a prefill joins a prompt
calls         the markup of a tool call
call_parser   reads calls from that markup, as it streams
free_strings  reads the strings in calls and typed output, for rules to judge
schemas       what the parser and the grammars need to know of a JSON schema
model_format  all of it for one model

The families themselves, and finding a model's, are in `backends/formats/`.
"""
