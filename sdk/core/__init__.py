"""What every strategy and backend is built on. Nothing here does I/O, or imports anything above it.

sampling/    tokens, a step's window, distributions, and the draw that verifies a draft
request/     what a caller asks for: options, the prompt, tools
contracts/   the three things that others implement: a backend, a rule, a search
decoding/    the one decode loop that joins them; start at its `__init__`
results/     what a call returns, and what that converts to
errors, settings, once, files and escapes serve all of these.
"""
