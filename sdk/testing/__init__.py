"""Tools for testing rules, searches and backends against exact answers."""

from forkpoint.testing.conformance import check_backend
from forkpoint.testing.exact import distance, outcomes, text_distribution
from forkpoint.testing.toy import END, ToyBackend, ToyModel

__all__ = ["END", "ToyBackend", "ToyModel", "check_backend", "distance", "outcomes", "text_distribution"]
