"""The wiring: from what a user writes to a backend, a strategy and a running call.

client     `connect`, and the async client; stream and fanout serve its `stream` and `batch`
keywords   what a call takes, and which of that can have a default
blocking   the same without `await`, on a loop_thread
episode    a conversation to train on, for which scoring fetches the logprobs that a server withheld
delegation a call as plain data, for a gateway to run
targets    from a URL, a name or an object to a backend, with config for the profiles
specs      from a name, a mapping or a list to a strategy
"""
