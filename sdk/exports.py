"""The public names of `forkpoint`, by what they are for."""

import forkpoint.strategies as strategies
from forkpoint.client.blocking import BlockingClient, BlockingStream, connect_blocking
from forkpoint.client.client import Client, connect
from forkpoint.client.episode import BlockingEpisode, Episode
from forkpoint.client.fanout import Outcome
from forkpoint.client.specs import StrategySpec
from forkpoint.client.stream import Stream
from forkpoint.core.choice.choose import Choice
from forkpoint.core.contracts.backend import Capabilities, Needs
from forkpoint.core.contracts.rule import Rule
from forkpoint.core.contracts.run import Force, Rewind, Run, Stop
from forkpoint.core.errors import (
    BackendError,
    CapabilityError,
    ConfigError,
    ContextLengthError,
    ForkpointError,
)
from forkpoint.core.fidelity import Fidelity, Note
from forkpoint.core.results.experience import Experience
from forkpoint.core.results.result import Result
from forkpoint.core.results.sample import Chunk, Sample, SampleToken
from forkpoint.core.results.sampling_masks import AllExcept
from forkpoint.core.results.training import collate, tree_advantages
from forkpoint.core.results.usage import Usage
from forkpoint.core.sampling.calls import ToolCall
from forkpoint.core.sampling.distribution import Distribution, Sampling
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.rng import Rng
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.step import ALL, Attention, Step
from forkpoint.core.sampling.tokens import Token
from forkpoint.core.search.branch import Branch
from forkpoint.core.search.search import Search, finish_all, together

__all__ = [  # noqa: RUF022
    # Calling
    "connect",
    "connect_blocking",
    "Client",
    "BlockingClient",
    "Stream",
    "BlockingStream",
    "Episode",
    "BlockingEpisode",
    "StrategySpec",
    "strategies",
    # Results
    "Result",
    "Sample",
    "SampleToken",
    "Chunk",
    "ToolCall",
    "Outcome",
    "Choice",
    "Usage",
    "Fidelity",
    "Note",
    # Training
    "Experience",
    "AllExcept",
    "collate",
    "tree_advantages",
    # Errors
    "ForkpointError",
    "ConfigError",
    "CapabilityError",
    "BackendError",
    "ContextLengthError",
    # Writing a rule
    "Rule",
    "Run",
    "Rng",
    "Step",
    "Token",
    "Kept",
    "Attention",
    "Distribution",
    "Sampling",
    "Sampler",
    "Force",
    "Rewind",
    "Stop",
    "Needs",
    "ALL",
    # Writing a search
    "Search",
    "Branch",
    "Capabilities",
    "finish_all",
    "together",
]
