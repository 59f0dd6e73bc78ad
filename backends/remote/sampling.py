"""Which sampler settings to send to a server, and what its logprobs mean under them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.wire.extra_body import SHAPING_FIELDS
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.fidelity import Note
from forkpoint.core.sampling import verify
from forkpoint.core.sampling.distribution import NEUTRAL, Sampling
from forkpoint.core.sampling.masks import mask_of_draft
from forkpoint.core.sampling.step import Draft, Step

_COOLING = 0.75  # of a draft's temperature, to stand in for a min-p or top-p that cannot be sent
_CUTS = {"top_k", "top_p", "min_p"}


def binding(sampling: Sampling, dialect: Dialect, ledger: Ledger) -> Sampling:
    """Settings that the server must follow, with a note wherever it may not."""
    if not dialect.known_sampler:
        ledger.note("unknown_sampler")
    if sampling.repetition_penalty != 1 and not dialect.penalizes_prompt:
        ledger.note(
            "ignored_setting",
            "The server's repetition_penalty leaves out the prompt, and any output from before a request.",
        )
    refused = sampling.changed() - dialect.settings
    if "temperature" in sampling.changed() - refused and not dialect.top_p_beside_temperature:
        refused |= sampling.changed() & {"top_p"}
    for name in sorted(refused):
        ledger.note("ignored_setting", f"The endpoint refused {name}, so it was left out.")
        sampling = replace(sampling, **{name: getattr(NEUTRAL, name)})
    caps: dict[str, Any] = {"temperature": dialect.max_temperature, "top_k": dialect.max_top_k}
    for name, cap in caps.items():
        if cap is not None and getattr(sampling, name) > cap:
            ledger.note("ignored_setting", f"The endpoint caps {name} at {cap:g}, so that was used.")
            sampling = replace(sampling, **{name: cap})
    if dialect.may_reorder(sampling):
        ledger.note("sampler_order")
    return sampling


def for_draft(hint: Sampling, dialect: Dialect, ranks: int) -> Sampling:
    """The settings nearest to `hint` that leave logprobs raw, and q known where it can be."""
    if dialect.logprobs == "processed" or "temperature" not in dialect.samplers:
        return NEUTRAL
    if not (dialect.known_sampler and "top_k" in dialect.samplers):
        # An independent draw from a sharp target agrees most often with the likeliest token.
        return Sampling(temperature=0) if hint.temperature < 1 else NEUTRAL

    top_k = min(hint.top_k or ranks, ranks, dialect.max_top_k or ranks)
    draft = replace(hint, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0, top_k=top_k)
    if dialect.may_reorder(draft) or draft.changed() - dialect.samplers.keys():
        draft = Sampling(temperature=_COOLING * draft.temperature, top_k=top_k)
    if dialect.logprobs == "tempered" and draft.temperature > 0:
        return replace(draft, temperature=1.0)
    return replace(draft, temperature=min(draft.temperature, dialect.max_temperature or draft.temperature))


def note_processed_windows(dialect: Dialect, ledger: Ledger) -> None:
    """Note that a server's unknown defaults distort its windows, if its logprobs come after sampling."""
    if dialect.logprobs == "processed" and not dialect.known_sampler:
        ledger.note("unknown_sampler")


def draft_only_shaping(extra_body: Mapping[str, Any]) -> tuple[Note, ...]:
    """What the server does to its drafts that a draw from its window leaves out."""
    groups = [extra_body, *(value for value in extra_body.values() if isinstance(value, Mapping))]
    names = sorted(SHAPING_FIELDS & {name for group in groups for name in group})
    return tuple(
        Note("ignored_setting", f"extra_body's {name} shapes only drafts, not what rules draw.")
        for name in names
    )


def as_behavior(step: Step, sampling: Sampling, dialect: Dialect, has_grammar: bool) -> Step:
    """A step whose logprobs came after the samplers, stripped of all that would pass for the model's own."""
    assert step.draft is not None
    as_drawn = dialect.logprobs == "processed" or not sampling.changed() & _CUTS
    behavior = step.draft.logprob if as_drawn else None
    mask = None
    if not sampling.has_cut:
        mask = None if has_grammar else mask_of_draft(step, step.draft)
    elif step.draft.sampling and not (as_drawn or sampling.has_penalty):
        # The window is at the draft's temperature already, so only the cut is left to apply.
        step = step.decoded()
        assert step.draft is not None
        draft = step.draft._replace(sampling=replace(sampling, temperature=1.0))
        step = replace(step, draft=draft)
        behavior = verify.draft_logprob(step, draft)
        mask = mask_of_draft(step, draft)
    assert step.draft is not None
    return _without_raw_values(step, step.draft._replace(behavior_logprob=behavior, sampling_mask=mask))


def after_mask(step: Step, keeps_window: bool, ledger: Ledger) -> Step:
    """A step whose logprobs came after a grammar. They are behaviour logprobs, and not the model's own."""
    assert step.draft is not None
    is_cut = step.draft.sampling is not None and step.draft.sampling.has_cut
    mask = (
        mask_of_draft(step, step.draft) if is_cut else None
    )  # without a cut it is the grammar's, and unseen
    draft = step.draft._replace(behavior_logprob=verify.draft_logprob(step, step.draft), sampling_mask=mask)
    if not keeps_window:
        return _without_raw_values(step, draft)
    if step.tokens:
        ledger.note("no_logprobs", "Under a grammar, this server gives logprobs only after its mask.")
    return replace(step, draft=draft)


def _without_raw_values(step: Step, draft: Draft) -> Step:
    bare = draft._replace(logprob=None, rank=None, sampling=None)
    return Step(draft=bare, channel=step.channel, tool_calls=step.tool_calls)
