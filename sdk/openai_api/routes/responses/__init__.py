"""OpenAI's Responses API.

route    a request and its response
tools    function, custom and namespace tools, as the functions that a model knows
items    from input items to chat messages
output   the output items, and the events that build them up
"""
