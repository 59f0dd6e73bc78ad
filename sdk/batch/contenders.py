"""Several strategies on the same rows, each as a batch run of its own in one folder."""

import hashlib
import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from forkpoint.batch import job
from forkpoint.batch.rows import Source
from forkpoint.client import specs
from forkpoint.client.client import Client
from forkpoint.client.keywords import Keywords
from forkpoint.core.errors import CapabilityError, ConfigError


def label(spec: specs.StrategySpec) -> str:
    """A strategy as it was written, on one line."""
    specs.parse(spec)
    return " + ".join(map(_part_label, specs.listed(spec)))


def labelled(strategies: Iterable[specs.StrategySpec]) -> dict[str, specs.StrategySpec]:
    """Each strategy by its label. Strategies that are written alike, such as two lambdas, are numbered."""
    contenders = {}
    counts = Counter[str]()
    for spec in strategies:
        name = label(spec)
        counts[name] += 1
        contenders[name if counts[name] == 1 else f"{name} #{counts[name]}"] = spec
    return contenders


async def require_runnable(llm: Client, contenders: Mapping[str, specs.StrategySpec]) -> None:
    """Check every strategy before one is paid for. This also loads the model outside the timed runs."""
    for name, spec in contenders.items():
        strategy = specs.parse(spec)
        if not strategy.runs_on(await llm.backend.capabilities(strategy.needs)):
            raise CapabilityError(
                f"{name} cannot run on this backend; forkpoint doctor says why. Leave it out."
            )


def output_of(name: str, folder: Path) -> Path:
    readable = re.sub(r"\W+", "-", name)[:40].strip("-")
    return folder / f"{readable}-{hashlib.blake2b(name.encode(), digest_size=3).hexdigest()}.jsonl"


async def run_timed(
    llm: Client, source: Source, output: Path, keywords: Keywords, concurrency: int
) -> tuple[job.Summary, float]:
    """Run a batch and time it. A file beside the output carries the seconds over to a resumed run."""
    clock = output.with_suffix(".seconds")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        seconds = float(clock.read_text()) if output.exists() and clock.exists() else 0.0
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot use the folder {output.parent}: {error}. Choose another.") from None
    started = time.monotonic()
    try:
        summary = await job.run(llm, source, output, keywords, concurrency=concurrency)
    finally:
        seconds += time.monotonic() - started
        clock.write_text(f"{seconds:.1f}")
    return summary, seconds


def _part_label(given: Any) -> str:
    if isinstance(given, str):
        return given.strip()
    if not isinstance(given, Mapping):
        given = {"name": given.title(), **given.changed()}
    values = {name: it for name, it in given.items() if name != "name"}
    settings = [
        f"{name}={json.dumps(it, ensure_ascii=False, default=_name_of)}" for name, it in values.items()
    ]
    title = given["name"] if isinstance(given["name"], str) else _name_of(given["name"])
    return f"{title}({', '.join(settings)})" if settings else title


def _name_of(value: Any) -> str:
    return str(getattr(value, "__name__", value))
