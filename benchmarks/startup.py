"""How long the command takes to answer, beside an interpreter that only imports typer.

python -m benchmarks.startup
"""

import asyncio
import functools
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import hardware, medians, report, verdict

FORKPOINT = Path(sys.executable).with_name("forkpoint")
COMMANDS = [[sys.executable, "-c", "import typer"], [FORKPOINT, "--help"], [FORKPOINT, "generate", "--help"]]


async def run(command):
    subprocess.run(command, capture_output=True, check=True)


def main():
    jobs = [functools.partial(run, command) for command in COMMANDS]
    peer, listing, loaded = asyncio.run(medians(time.perf_counter, *jobs))
    rows = [
        ["", "seconds", "of typer's", ""],
        ["import typer", f"{peer:.2f}", "", ""],
        ["forkpoint --help", f"{listing:.2f}", f"{listing / peer:.1f}", verdict(listing, most=0.5)],
        ["forkpoint generate --help", f"{loaded:.2f}", f"{loaded / peer:.1f}", ""],
    ]
    report(hardware(), rows)


if __name__ == "__main__":
    main()
