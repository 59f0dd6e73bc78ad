"""Models behind an HTTP endpoint.

server      picks the dialect and route (detect), and checks what the server really does (probe)
cursor      turns the loop's asks into draft requests, with the sampler settings that suit them (samplers)
slots       keeps a steered sequence where the server has its cache
gateway     sends a whole call to `forkpoint serve`
recovery    backs off when one breaks, and sees that the same model goes on
dialects/   each server's quirks, as data
routes/     the request and reply formats; `parsed` asks for tool calls and typed output
endpoint    HTTP, with faults (retries), spares, token_counts and events (stream framing) beside it
"""

from forkpoint.backends.remote.backend import RemoteBackend

__all__ = ["RemoteBackend"]
