"""Token-level sampling strategies for models you don't host."""

from forkpoint import strategies
from forkpoint.client.blocking import BlockingClient, connect_blocking
from forkpoint.client.client import Client, connect
from forkpoint.client.fanout import Outcome
from forkpoint.client.stream import Stream
from forkpoint.core.contracts.backend import ALL, Needs
from forkpoint.core.contracts.branch import Branch
from forkpoint.core.contracts.ledger import Usage
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Rewind, Run, Stop
from forkpoint.core.contracts.search import Search, finish_all
from forkpoint.core.errors import (
    BackendError,
    CapabilityError,
    ConfigError,
    ContextLengthError,
    ForkpointError,
)
from forkpoint.core.request.tools import ToolCall
from forkpoint.core.results.experience import Experience
from forkpoint.core.results.fidelity import Fidelity
from forkpoint.core.results.result import Chunk, Result, Sample
from forkpoint.core.results.training import collate, tree_advantages
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.step import Step
from forkpoint.core.sampling.tokens import Kept, Token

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
