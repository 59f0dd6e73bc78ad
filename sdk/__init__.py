"""Token-level sampling strategies for models you don't host."""

from forkpoint import strategies
from forkpoint.batching import Outcome
from forkpoint.blocking import BlockingClient, connect_blocking
from forkpoint.client import Client, connect
from forkpoint.core.backend import ALL, Needs
from forkpoint.core.branch import Branch
from forkpoint.core.distribution import Distribution, Sampling
from forkpoint.core.errors import (
    BackendError,
    CapabilityError,
    ConfigError,
    ContextLengthError,
    ForkpointError,
)
from forkpoint.core.experience import Experience
from forkpoint.core.fidelity import Fidelity
from forkpoint.core.ledger import Usage
from forkpoint.core.result import Chunk, Result, Sample
from forkpoint.core.rule import Rule
from forkpoint.core.run import Force, Rewind, Run, Stop
from forkpoint.core.search import Search, finish_all
from forkpoint.core.step import Step
from forkpoint.core.tokens import Kept, Token
from forkpoint.core.tools import ToolCall
from forkpoint.core.training import collate, tree_advantages
from forkpoint.stream import Stream

__all__ = [
    "ALL",
    "BackendError",
    "BlockingClient",
    "Branch",
    "CapabilityError",
    "Chunk",
    "Client",
    "ConfigError",
    "ContextLengthError",
    "Distribution",
    "Experience",
    "Fidelity",
    "Force",
    "ForkpointError",
    "Kept",
    "Needs",
    "Outcome",
    "Result",
    "Rewind",
    "Rule",
    "Run",
    "Sample",
    "Sampling",
    "Search",
    "Step",
    "Stop",
    "Stream",
    "Token",
    "ToolCall",
    "Usage",
    "collate",
    "connect",
    "connect_blocking",
    "finish_all",
    "strategies",
    "tree_advantages",
]
