"""A model on Tinker, through its SDK.

backend     the connection, and which weights new generations get
sampler     one set of weights: the SDK's calls and errors
cursor      drafts in chunks, since nothing streams

Importing this package does not import the SDK; the first call does, off the loop.
"""

from forkpoint.backends.tinker.backend import TinkerBackend

__all__ = ["TinkerBackend"]
