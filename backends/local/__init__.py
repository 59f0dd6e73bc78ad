"""A model in this process, on torch and transformers.

scheduler   gathers the cursors that wait, and runs the engine off the event loop
engine      one forward pass for all of them
cache       keys and values, as trees of tokens that forks share
attention   the attention function that reads that cache
gathering   how it does so on a GPU, in buckets of shapes
graphs      decoding with CUDA graphs
signals     windows, entropy and drafts, computed on the device
samplers    the rules that reshape, as batched functions of the logits
borrowed    for a model that a trainer owns: follows its changes, and checks the fast path
views       the two ways to run such a model: a twin, and its own forward
own_cache   for other architectures: the model's own cache, with checkpoints for forks and rewinds
stepper     calls a model with such a cache, and joins the caches of several sequences

Importing this package does not import torch; the first call does, off the loop.
"""

from forkpoint.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
