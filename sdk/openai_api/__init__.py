"""OpenAI's Chat Completions, Responses and Completions, and Anthropic's Messages, answered by a client.

api              routes a request, and turns results and errors into replies
routes/          each route's body and reply, translated to and from the one request
delegated        the route on which another Forkpoint sends a whole call
request          that request, and the keywords of `generate`
foreign_fields   other servers' names for its options
sampler_fields   the fields that front ends add, as rules
calls            from a request to the calls that answer it
guard            the limits, and what a request from outside may not ask for
schema_guard     the same for schemas and regular expressions
store            the responses that later requests refer to
metrics          what `/metrics` shows
transport        the way in from this process: httpx2 transports for the openai package
asgi             the way in from a socket, which `server` runs on uvicorn
"""

from forkpoint.openai_api.asgi import make_app
from forkpoint.openai_api.guard import Limits

__all__ = ["Limits", "make_app"]
