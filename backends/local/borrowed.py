"""Following a model that a trainer owns, and may change in any way between calls.

The fast path runs a twin of the model on the packed cache. It is trusted only after it has given what the
model's own forward gives on a few tokens. Everything here runs on the engine's thread.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forkpoint.backends.codec import AsyncTokenizer
from forkpoint.backends.formats.derive import FormatChoice
from forkpoint.backends.local.engine import Engine
from forkpoint.backends.local.job import Job, Seat
from forkpoint.backends.local.model import Model, is_packable, packed, unpacked, vocabulary_size
from forkpoint.backends.local.settings import LocalSettings
from forkpoint.backends.local.views import OwnForward, twin_of
from forkpoint.backends.templates import load_tokenizer
from forkpoint.core.errors import BackendError

_TRIAL_SHAPE = (2, 6)
# The second sequence shares a pass with the first, and goes on from the cache in another.
_TRIAL_SETTINGS = LocalSettings(batch_tokens=8, cache_tokens=256)

log = logging.getLogger("forkpoint")


class Borrowed:
    """Keeps an engine on the owner's model as it now is."""

    def __init__(self, network: Any, tokenizer: Any, settings: LocalSettings, format: FormatChoice) -> None:
        if isinstance(tokenizer, str):
            tokenizer = load_tokenizer(tokenizer, settings.trust_remote_code)
        self._network = network
        self._format = format
        self._codec = AsyncTokenizer(tokenizer, network, vocabulary_size(network), format)
        self._is_on_plain_path = False
        self.version = 0
        """How many times the model has been seen to give other logits."""
        own, self._logits = self._run_own_forward()
        self._remember_state()
        self.engine = Engine(self._fit(own), settings, is_borrowed=True)

    def refresh(self, is_thorough: bool) -> None:
        """Take up any change. One that leaves no trace, as a write to `.data` does, needs `is_thorough`."""
        is_restructured = _structure(self._network) != self._structure
        if not (is_thorough or is_restructured or self.has_been_trained()):
            return
        own, logits = self._run_own_forward()
        is_same = _are_identical(logits, self._logits)
        if not is_same or self.has_been_trained():
            self.version += 1
        self._logits = logits
        if is_restructured or not is_same:
            self.engine.use(self._fit(own))
        self._remember_state()

    def has_been_trained(self) -> bool:
        """Whether torch has counted a write to the weights since the last refresh."""
        return _write_counts(self._parameters) != self._write_counts

    def _remember_state(self) -> None:
        self._structure = _structure(self._network)
        self._parameters = list(self._network.parameters())
        self._write_counts = _write_counts(self._parameters)

    @torch.no_grad()
    def _run_own_forward(self) -> tuple[OwnForward, Tensor]:
        """Run the model's own forward pass. Autocast is avoided, since its rounding hides differences."""
        ids = _trial_ids(self._network)
        for keeps_autocast in (False, True):
            own = OwnForward(self._network, keeps_autocast)
            try:
                return own, own(input_ids=ids, use_cache=False).logits.float()
            except Exception as error:  # a wrapper can raise anything
                failure = error
        raise BackendError(f"The model's own forward failed on plain token ids: {failure}") from failure

    def _fit(self, own: OwnForward) -> Model:
        size = vocabulary_size(self._network)
        if size != len(self._codec.tokens):  # the embeddings have been resized
            self._codec = AsyncTokenizer(self._codec.tokenizer, self._network, size, self._format)
        if not is_packable(self._network):
            return unpacked(own, self._codec)

        model = self._checked_fast_path()
        if model is None and not self._is_on_plain_path:
            log.warning(
                "The model's own forward differs from the packed path, as it does under some wrappers and "
                "hooks. It now runs through its own cache, which is slower."
            )
        self._is_on_plain_path = model is None
        return model or unpacked(own, self._codec)

    @torch.no_grad()
    def _checked_fast_path(self) -> Model | None:
        ids = _trial_ids(self._network)
        spread = float(self._logits.std())
        try:
            twin = twin_of(self._network)
            # This is the owner's own arithmetic, so even in 16 bits only a wrapper makes it differ.
            unwrapped = twin(input_ids=ids, use_cache=False).logits.float()
            if not torch.allclose(unwrapped, self._logits, rtol=0, atol=1e-4 * spread):
                return None
            model = packed(twin, self._codec)
            scores = _scores_from_cache(model, ids.tolist())
        except Exception:  # a wrapper may be what makes the model work at all
            log.debug("The batched path failed.", exc_info=True)
            return None
        expected = self._logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0].cpu()
        assert model.layout is not None
        tolerance = max(1e-4, spread * (2e-4 if model.layout.dtype == torch.float32 else 0.25))
        return model if torch.allclose(scores, expected, rtol=0, atol=tolerance) else None


def _trial_ids(network: Any) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary_size(network), _TRIAL_SHAPE, generator=generator)
    return ids.to(next(network.parameters()).device)


def _scores_from_cache(model: Model, sequences: Sequence[list[int]]) -> Tensor:
    """[sequence, position]: the logprob of each token but the first."""
    engine = Engine(model, _TRIAL_SETTINGS, is_borrowed=True)
    jobs = [Job(Seat(-1 - row), ids[:-1], 1, targets=ids[1:]) for row, ids in enumerate(sequences)]
    while waiting := [job for job in jobs if job.outcome is None]:
        engine.step(waiting)
    for job in jobs:
        if isinstance(job.outcome, Exception):
            raise job.outcome
    return torch.tensor([[job.scores[position] for position in range(len(job.ids))] for job in jobs])


def _structure(network: Any) -> list[object]:
    """A fingerprint that changes if a module, a weight, a hook or the active adapter is replaced."""
    fingerprint: list[object] = []
    for module in network.modules():
        attributes = [value for name, value in vars(module).items() if name != "training"]
        # A module keeps its weights, buffers and hooks in dicts.
        entries = [entry for table in attributes if isinstance(table, dict) for entry in table.values()]
        fingerprint += [type(module).forward, *map(id, attributes), *map(id, entries)]
    return fingerprint + [(weight.dtype, weight.device) for weight in network.parameters()]


def _write_counts(parameters: Sequence[Tensor]) -> list[int]:
    """How often each weight has been written in place. torch has no public name for this counter."""
    return [parameter._version for parameter in parameters if not parameter.is_inference()]


def _are_identical(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
