"""Models behind an HTTP endpoint.

server      picks the dialect and route (detect), and checks what the server really does (probe)
cursor      turns the loop's asks into draft requests (samplers), and resumes broken ones
dialects/   each server's quirks, as data
routes/     the request and reply formats; `parsed` asks for tool calls and typed output
endpoint    HTTP, with faults (retries), limits and events (stream framing) beside it
"""

from forkpoint.backends.remote.backend import RemoteBackend

__all__ = ["RemoteBackend"]
