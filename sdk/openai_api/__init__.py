"""Chat Completions and the model list, answered by a Forkpoint client.

api         routes a request, and turns results and errors into replies
request     from a body to the keywords of `generate`
guard       the limits, and what a request from outside may not ask for
events      a streamed reply
transport   the way in from this process: httpx2 transports for the openai package
asgi        the way in from a socket, which `server` runs on uvicorn
"""

from forkpoint.openai_api.asgi import make_app
from forkpoint.openai_api.guard import Limits

__all__ = ["Limits", "make_app"]
