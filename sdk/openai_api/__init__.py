"""OpenAI's Chat Completions, Responses and Completions, answered by a Forkpoint client.

api              routes a request, and turns results and errors into replies
routes           each route's body and reply, translated to and from the one request
delegated        the route on which another Forkpoint sends a whole call
request          that request, and the keywords of `generate`
sampler_fields   the fields that front ends add, as rules
calls            from a request to the calls that answer it
guard            the limits, and what a request from outside may not ask for
store            the conversations that `previous_response_id` goes on from
metrics          what `/metrics` shows
transport        the way in from this process: httpx2 transports for the openai package
asgi             the way in from a socket, which `server` runs on uvicorn
"""

from forkpoint.openai_api.asgi import make_app
from forkpoint.openai_api.guard import Limits

__all__ = ["Limits", "make_app"]
