"""One call, token by token."""

from collections.abc import Iterator, Sequence

from forkpoint.core.errors import ConfigError
from forkpoint.core.results.result import Result
from forkpoint.core.results.trace import Trace, TracedToken
from forkpoint.core.sampling.tokens import Token
from forkpoint.report.chart import Axes, ticks
from forkpoint.report.page import Page, framed, text

_HOTTEST = 8.0  # bits
_LEAD_TOKENS = 5

_KEY = (
    "<aside>Point at a token to see what else could have come there.<p>"
    '<span class="token">sure</span> <span class="token" style="--h:50%">4 bits</span> '
    '<span class="token" style="--h:100%">8 bits of entropy</span></p><p><del>rewound</del></p>'
    '<p><span class="inserted">inserted by a rule</span></p>'
    '<p><span class="chosen">chosen, not drawn</span></p>'
    '<p><span class="faint">∎</span> has no text: part of a character, or a special token</p></aside>'
)


def trace_page(result: Result, title: str | None = None) -> Page:
    """Return the page for a result of `generate(..., trace=True)`. Save it, or let a notebook show it.

    Example:
        >>> import forkpoint as fp
        >>> from forkpoint.testing import ToyBackend, ToyModel
        >>> with fp.connect_blocking(ToyBackend(ToyModel.script("Hi", "!"))) as llm:
        ...     page = trace_page(llm.generate("x", trace=True), "Greeting")
        >>> "<h1>Greeting</h1>" in page.html
        True
    """
    if result.trace is None:
        raise ConfigError("This result has no trace. Generate it with trace=True.")
    title = title or result.model
    facts = "".join(f"<p>{text(name)}: {text(value)}</p>" for name, value in result.details.items())
    notes = "".join(f"<li>{text(note.code)}: {text(note.message)}</li>" for note in result.fidelity.notes)
    prompt = (
        result.prompt_text
        and f"<details><summary>Prompt</summary><pre>{text(result.prompt_text)}</pre></details>"
    )
    return framed(
        title,
        f'<main class="trace"><h1>{text(title)}</h1><p class="faint">{text(result.usage)}</p>'
        f'<p>Fidelity: {text(result.fidelity)}</p><ul class="faint">{notes}</ul>'
        f"{facts}{prompt or ''}{_entropy_plot(result.trace)}"
        f"{''.join(_branches(result.trace, [], result))}</main>{_KEY}",
    )


def _path(trace: Trace, inherited: Sequence[TracedToken]) -> list[TracedToken]:
    """The tokens that the branch ended with."""
    own = [token for token in trace.tokens if not token.rewound]
    start = min([trace.fork_position, *(token.position for token in trace.tokens)])
    return [*inherited[:start], *own]


def _sample_paths(trace: Trace, inherited: Sequence[TracedToken]) -> Iterator[tuple[int, list[TracedToken]]]:
    path = _path(trace, inherited)
    if trace.sample is not None:
        yield trace.sample, path
    for fork in trace.forks:
        yield from _sample_paths(fork, path)


def _entropy_plot(trace: Trace) -> str:
    paths = sorted(_sample_paths(trace, []), key=lambda it: -it[0])  # the first sample on top
    lines = [
        (index, [(it.position, it.entropy) for it in path if it.entropy is not None]) for index, path in paths
    ]
    if not (points := [point for _, line in lines for point in line]):
        return '<p class="faint">The backend gave no logprobs, so there is no entropy to show.</p>'
    axes = Axes(ticks(max(x for x, _ in points), 10), ticks(max(y for _, y in points), 4), height=130)
    marks = ""
    for index, line in lines:
        corners = " ".join(f"{axes.x(x)},{axes.y(y)}" for x, y in line)
        style = "first" if index == 0 else ""
        marks += f'<polyline class="{style}" points="{corners}"/>'
    return axes.figure(marks, "Entropy in bits, at each position")


def _branches(trace: Trace, inherited: Sequence[TracedToken], result: Result) -> Iterator[str]:
    """A branch that wrote nothing and was not returned is only a way to its forks."""
    path, is_shown = _path(trace, inherited), bool(trace.tokens) or trace.sample is not None
    if is_shown:
        lead = "".join(token.text for token in inherited[: trace.fork_position][-_LEAD_TOKENS:])
        ellipsis = "…" if trace.fork_position > _LEAD_TOKENS else ""
        lead = f'<span class="faint">{ellipsis}{text(lead)}</span>'
        yield f'<div class="branch"><div class="faint">{_heading(trace, result)}</div>'
        yield f'<div class="text">{lead}{"".join(map(_token, trace.tokens))}</div>'
    for fork in trace.forks:
        yield from _branches(fork, path, result)
    if is_shown:
        yield "</div>"


def _heading(trace: Trace, result: Result) -> str:
    parts = ["Shared" if trace.forks else "Not returned"]
    if trace.sample is not None:
        parts = [
            f"<b>Sample {trace.sample + 1}</b>",
            f"ended by {result.samples[trace.sample].finish_reason}",
        ]
    if trace.fork_position:
        parts.append(f"forked at {trace.fork_position}")
    if trace.answer is not None:
        parts.append(f"answer {text(trace.answer[:60])}")
    if trace.score is not None:
        parts.append(f"score {trace.score:.3g}")
    return " · ".join(parts)


def _token(token: TracedToken) -> str:
    heat = 100 * min(1.0, (token.entropy or 0) / _HOTTEST)
    shown = text(token.text) or '<span class="faint">∎</span>'
    # A line break that was taken back, or that stands alone, would have nothing to show or point at.
    shown = shown.replace("\n", "↵" if token.rewound else '<span class="faint">↵</span>\n')
    return (
        f'<span class="token {token.origin} {token.channel}" style="--h:{heat:.0f}%" tabindex="-1">'
        f"{f'<del>{shown}</del>' if token.rewound else shown}{_card(token)}</span>"
    )


def _card(token: TracedToken) -> str:
    facts = [
        f"position {token.position}",
        token.origin,
        *(f"{name}: {it}" for name, it in token.labels.items()),
    ]
    if token.entropy is not None:
        facts.insert(1, f"{token.entropy:.2f} bits")
    if token.rejection:
        facts.append(" ".join([f"taken back by {token.rejection.rule}.", token.rejection.reason]).strip())
    cells = [("wide faint", " · ".join(facts)), ("", ""), ("faint", "model"), ("faint", "target")]
    for it in token.alternatives:
        kind = "taken" * it.taken
        cells += [(f"piece {kind}", _name(it.token)), (kind, _percent(it.model)), (kind, _percent(it.target))]
    return f'<span class="card">{"".join(_cell(*cell) for cell in cells)}</span>'


def _cell(kind: str, content: str) -> str:
    return f'<span class="{kind}">{text(content)}</span>' if kind else f"<span>{text(content)}</span>"


def _name(token: Token) -> str:
    spelled = token.bytes.decode(errors="backslashreplace").replace("\n", "↵").replace(" ", "·")
    return spelled or {"end": "(end)", "special": "(special)", "text": "(part of a character)"}[token.kind]


def _percent(probability: float | None) -> str:
    if probability is None:
        return "?"
    return "<0.1%" if 0 < probability < 0.001 else f"{probability:.1%}"
