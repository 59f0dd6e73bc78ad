"""The scores of several strategies, as a table and as a plot of quality against cost."""

from collections.abc import Sequence

from forkpoint.report.chart import ROUND_NUMBERS, Axes, ticks
from forkpoint.report.page import Page, framed, text
from forkpoint.report.scores import Scores


def as_table(results: Sequence[Scores]) -> list[list[str]]:
    """The scores as the rows of a table with a header. Columns that would be empty are left out."""
    columns: dict[str, Sequence[object]] = {
        "strategy": [it.strategy for it in results],
        "accuracy": [_percent(it.accuracy) for it in results],
        "95% interval": [" to ".join(map(_percent, it.interval or ())) for it in results],
        "pass@n": [it.pass_at_n is not None and f"{it.pass_at_n:.0%} @{it.n}" for it in results],
        "diversity": [it.diversity is not None and f"{it.diversity:.2f}" for it in results],
        "billed tokens/row": [f"{it.billed_tokens:,.0f}" for it in results],
        "requests/row": [f"{it.requests:.1f}" for it in results],
        "time": [f"{it.seconds:,.0f} s" for it in results],
        "gain over the first": [_gain(it) for it in results],
        "no answer found": [it.unanswered and str(it.unanswered) for it in results],
        "failed rows": [it.failed and str(it.failed) for it in results],
        "fidelity notes": [", ".join(it.notes) for it in results],
    }
    filled = [[name, *(str(cell or "") for cell in cells)] for name, cells in columns.items() if any(cells)]
    return [list(row) for row in zip(*filled, strict=True)]


def comparison_page(title: str, results: Sequence[Scores]) -> Page:
    header, *rows = ([text(cell) for cell in row] for row in as_table(results))
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    table = f"<table><tr><th>{'<th>'.join(header)}{body}</table>"
    return framed(title, f"<main><h1>{text(title)}</h1>{_plot(results)}{table}</main>")


def _plot(results: Sequence[Scores]) -> str:
    has_answers = any(it.accuracy is not None for it in results)
    qualities = [(it, it.accuracy if has_answers else it.diversity) for it in results]
    points = [
        (it, 100 * quality) for it, quality in qualities if quality is not None and it.billed_tokens >= 1
    ]
    if not points:
        return ""
    costs = [it.billed_tokens for it, _ in points]
    low = max(it for it in ROUND_NUMBERS if it <= min(costs))
    high = min(it for it in ROUND_NUMBERS if it > 1.5 * max(costs))
    axes = Axes([it for it in ROUND_NUMBERS if low <= it <= high], ticks(100, 5), height=400, log_x=True)

    marks, labels = "", list[tuple[float, float]]()
    for scores, quality in sorted(points, key=lambda it: -it[1]):
        x, y = axes.x(scores.billed_tokens), axes.y(quality)
        if scores.interval:
            bottom, top = (axes.y(100 * it) for it in scores.interval)
            marks += f'<path class="mark" opacity="0.4" d="M{x} {bottom}V{top}"/>'
        # Its name goes below those of its neighbours.
        row = max([y, *(other + 14 for at, other in labels if abs(at - x) < 130)])
        labels.append((x, row))
        marks += f'<circle class="mark" cx="{x}" cy="{y}" r="4"/>'
        marks += f'<path class="grid" d="M{x + 5} {y}L{x + 16} {row}"/>'
        marks += f'<text class="name" x="{x + 18}" y="{row + 4}">{text(scores.strategy[:32])}</text>'
    measure = "Accuracy in percent, with its 95% interval" if has_answers else "Diversity in percent"
    return axes.figure(marks, f"{measure}, against billed tokens for each row")


def _gain(scores: Scores) -> str:
    if scores.gain is None or scores.gain_interval is None:
        return ""
    low, high = scores.gain_interval
    return f"{100 * scores.gain:+.0f} ({100 * low:+.0f} to {100 * high:+.0f})"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
