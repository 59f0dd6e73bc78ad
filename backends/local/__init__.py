"""A model in this process, on torch and transformers.

scheduler   gathers the cursors that wait, and runs the engine off the event loop
engine      one forward pass for all of them
cache       keys and values, as trees of tokens that forks share
attention   the attention function that reads that cache
signals     windows, entropy and drafts, computed on the device
own_cache   for other architectures: the model's own cache, a sequence at a time

Importing this package does not import torch; the first call does, off the loop.
"""

from forkpoint.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
