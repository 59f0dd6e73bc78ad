"""Models behind an HTTP endpoint. Each part imports only those listed before it.

settings, token_counts   what `connect` can set, and a prompt's length where the server has not said
dialects/     each server's quirks, as data
http/         requests, errors and retries; it knows nothing of tokens
wire/         a frozen request, the typed events of a reply, and what the servers' formats share
servers/      one file for each route: its request and its reader
discovery/    finds out which server this is and what it really does
booking       sends one request, within the limits and on the call's books
resuming      carries a reply over a server's faults
sharing       gets several samples from one request
sampling      which sampler settings to send, and what the logprobs mean under them
constraints   how tool calls and typed output are asked for
following     follows such a reply through its grammar, and enforces what the server does not
drafting      from the decode loop's ask to a draft request
cursor        streams the drafts; start here
gateway       sends a whole call to `forkpoint serve`
backend       the entry point
"""

from forkpoint.backends.remote.backend import RemoteBackend

__all__ = ["RemoteBackend"]
