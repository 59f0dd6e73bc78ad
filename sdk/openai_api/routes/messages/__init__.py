"""Anthropic's Messages API.

route    a request, and its message as a whole or as events
blocks   from content blocks to chat messages
"""
