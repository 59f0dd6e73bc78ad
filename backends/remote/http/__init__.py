"""HTTP to one endpoint. Nothing here knows of tokens.

address       where the endpoint is, and its credentials
endpoint      sends a request, and gives back JSON or a stream of payloads
senders       the connections: our own, or those of the user's `AsyncOpenAI`
spares        connections that are opened before a rejected draft needs them
framing       cuts a stream of bytes into payloads
errors        what a failure means: whether it will pass, and what the user can do
retry         the one retry policy
concurrency   how many drafts may be open at once
"""
