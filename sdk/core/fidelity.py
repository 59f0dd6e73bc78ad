"""How a result differs from what its strategy would have drawn from full logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Code = Literal[
    "no_attention",
    "estimated_entropy",
    "lost_mass",
    "partial_window",
    "text_prefill",
    "trimmed_whitespace",
    "emulated_prefill",
    "emulated_tools",
    "resumed_call",
    "split_character",
    "retokenized",
    "unverified_end",
    "unsteered_reasoning",
    "no_logprobs",
    "unknown_sampler",
    "sampler_order",
    "ignored_setting",
    "fallback",
    "overruled",
    "dead_end",
    "step_limit",
    "unsteered_output",
    "skewed_call",
    "mixed_models",
    "unknown_format",
    "redrawn",
    "whole_reply",
    "reminded",
    "edited_text",
    "cut_short",
    "token_bias",
    "completed_text",
    "shared_seed",
    "repeated_text",
    "incomplete_record",
]

EXPLANATIONS: dict[Code, str] = {
    "no_attention": "The backend gives no attention, so the attention signals were 0.",
    "estimated_entropy": "Entropy was estimated from the listed tokens and a power-law tail.",
    "lost_mass": "The strategy put weight on tokens that the backend did not list, which cannot be drawn.",
    "partial_window": "A rule or a search reads more tokens than the backend listed.",
    "text_prefill": "Output went back to the server as text, which it may have tokenized differently.",
    "trimmed_whitespace": "The server trims a prefill, so the model did not see its trailing whitespace.",
    "emulated_prefill": "The opening was asked for by instruction, which changes the prompt.",
    "emulated_tools": "The template has no usable form for tools, so they were written into the messages.",
    "resumed_call": "A tool call began within steered text, so the server was asked for it in a new request.",
    "split_character": "A character of several tokens was taken or refused whole, as the server drafted it.",
    "retokenized": "The server hid some token ids, and more than one set of ids fits the text.",
    "unverified_end": "The server gives no logprobs where it ends the text, so its ending stood.",
    "unsteered_reasoning": "The server keeps reasoning apart and cannot resume it, so it was not steered.",
    "no_logprobs": "The server sent text without logprobs, which was taken unsteered.",
    "unknown_sampler": "The server may truncate or penalise by defaults that cannot be switched off.",
    "sampler_order": "The server may apply temperature, min-p, top-k and top-p in another order.",
    "ignored_setting": "The backend cannot apply a setting.",
    "fallback": "The strategy cannot run on this backend, so plain samples were drawn.",
    "overruled": "An exclusion kept a rule's text, or a search's token, from standing.",
    "dead_end": "Nothing was left to draw and the text before was final, so the rules were set aside.",
    "step_limit": "The rules kept rewinding, so the generation was stopped.",
    "unsteered_output": "Text that came with a tool call or to a schema was taken without the rules.",
    "skewed_call": "A reply that had opened as prose kept opening with a tool call when it was steered.",
    "mixed_models": "The server named more than one model for the samples of this call.",
    "unknown_format": "The model used markers that could not be read, so the reply may be parted wrongly.",
    "redrawn": "Without logprobs no token can be excluded, so text that a rule takes back is drawn again.",
    "whole_reply": "Without prefill, a reply that a rule objects to is asked for again from its start.",
    "reminded": "A rule objected to a call or typed output, so it was asked for again with a reminder.",
    "edited_text": "Without prefill a rule's text was edited in, and the model went on from its own words.",
    "cut_short": "No way was found round text that a rule objects to, so the reply ends before it.",
    "token_bias": "A logit bias kept some tokens out of the whole reply, even where they would have passed.",
    "completed_text": "No listed token kept to the constraint, so text that does was put in.",
    "shared_seed": "Given a seed, the server tosses xtc's coin with the random numbers of its earlier draws.",
    "repeated_text": "A rule kept taking back the same text, so a token of that text was excluded.",
    "incomplete_record": "Some sampled tokens of a training record lack a logprob or a sampling mask.",
}


@dataclass(frozen=True, slots=True)
class Note:
    """One way in which a result is not exact. `code` is stable; `message` is for people."""

    code: Code
    message: str


NOTES = {code: Note(code, message) for code, message in EXPLANATIONS.items()}
"""The note of each code, with its usual message."""


@dataclass(frozen=True, slots=True)
class Fidelity:
    exact: bool
    """True only if each token was drawn as the strategy would have drawn it from full logits."""
    notes: tuple[Note, ...] = ()
    lost_mass: float = 0.0
    """The strategy's estimated probability on unlisted tokens, as a mean over steered steps."""

    @property
    def codes(self) -> tuple[Code, ...]:
        return tuple(dict.fromkeys(note.code for note in self.notes))

    def with_notes(self, notes: Iterable[Note]) -> "Fidelity":
        joined = tuple(dict.fromkeys([*self.notes, *notes]))
        return Fidelity(not joined, joined, self.lost_mass)

    def __str__(self) -> str:
        return "exact" if self.exact else f"approximate ({', '.join(self.codes)})"
