"""llama.cpp's native routes, with token ids in and out.

route      renders and tokenizes a prompt, and asks for a draft
reader     reads the stream, which hides the steps inside a character
samplers   hands rules such as xtc to the server's own samplers
slots      keeps a steered sequence where the server has its cache
"""

from forkpoint.backends.remote.servers.llamacpp.route import LlamaCppRoute

ROUTE = LlamaCppRoute
