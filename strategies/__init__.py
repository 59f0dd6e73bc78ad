"""The built-in strategies. Each runs unchanged on every backend that can serve it."""

from forkpoint.strategies.rules.creative import Creative
from forkpoint.strategies.rules.entropy import Entropy
from forkpoint.strategies.rules.sample import Greedy, Sample
from forkpoint.strategies.searches.diverse import Diverse
from forkpoint.strategies.searches.tree import Tree

__all__ = ["Creative", "Diverse", "Entropy", "Greedy", "Sample", "Tree"]
