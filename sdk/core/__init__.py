"""What every strategy and backend is built on. Nothing here does I/O, or imports anything above it.

Each part imports only those listed before it.

errors, escapes, files, once, settings, threads    plumbing
fidelity     the ways in which a result can fall short of exact
json_schema  checking a reply against a schema
sampling/    tokens, a step's window, distributions, and the draw that verifies a draft
formats/     how a model marks its thinking, its tool calls and the end of its turn
request/     what a caller asks for: options, the prompt, tools
grammars/    the grammars of tool calls and typed output
results/     what a call returns, and what that converts to
text/        from tokens to the text that is streamed
contracts/   what a backend and a rule implement
plan/        where each rule of a call runs, as a pure function of what the rules declare
decoding/    the one step that every token goes through; start at its `__init__`
turn/        the parts of a reply in their order: thinking, prose, tool calls and typed output
search/      branches, the contract of a search, and one call from start to finish
"""
