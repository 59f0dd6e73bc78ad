"""`forkpoint batch` on a simulated endpoint, which runs in another process.

python -m benchmarks.batch [--only rate memory]
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import hardware, report, verdict
from benchmarks.upstream import elsewhere, writer
from tests.support.simulated import UNPROBED

CONCURRENCY, REPLY_SECONDS = 64, 0.5


def run(url, rows, *options):
    """Rows a second between the first line and the last, seconds until the first, and peak MB."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text(
            "".join(json.dumps({"prompt": f"Question {it}?", "id": it}) + "\n" for it in range(rows))
        )
        command = [
            sys.executable,
            "-m",
            "forkpoint",
            "batch",
            source,
            "-o",
            output,
            "--backend",
            url,
            "--model",
            "m",
        ]
        command += ["--dialect", json.dumps(UNPROBED["dialect"]), "--max-tokens", "4", "--seed", "0"]
        started, grew, size = time.perf_counter(), [], 0
        process = subprocess.Popen(
            [*command, "--concurrency", str(CONCURRENCY), *options], stderr=subprocess.DEVNULL
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if output.exists() and output.stat().st_size > size:
                size = output.stat().st_size
                grew.append(time.perf_counter())
            time.sleep(0.01)
        process.returncode = ended[1]
        assert (process.returncode, output.read_bytes().count(b"\n")) == (0, rows)
    # The first wave of rows is under way before any line shows, so the clock starts with it.
    return (rows - CONCURRENCY) / (grew[-1] - grew[0]), grew[0] - started, ended[2].ru_maxrss / 1024


def rate():
    allowed = CONCURRENCY / REPLY_SECONDS
    rows = [["", "rows/s", f"of the {allowed:.0f} allowed", "first line after", ""]]
    ways = {"plain": [], **{f"Ray, {it} worker(s)": ["--ray", "--workers", str(it)] for it in (1, 2)}}
    with elsewhere(functools.partial(writer, first_token_seconds=REPLY_SECONDS)) as url:
        for name, options in ways.items():
            speed, wait, _ = run(url, 4000, *options)
            bar = "" if options else verdict(speed / allowed, least=0.9)
            rows.append([name, f"{speed:.1f}", f"{speed / allowed:.2f}", f"{wait:.1f} s", bar])
    report(f"Concurrency {CONCURRENCY}, {REPLY_SECONDS} s a reply", rows)


def memory():
    with elsewhere(writer) as url:
        (_, _, small), (speed, _, large) = run(url, 10_000), run(url, 100_000)
    cells = [
        f"{small:.1f}",
        f"{large:.1f}",
        f"{large / small:.2f}",
        verdict(large / small, most=1.5),
        f"{speed:.0f}",
    ]
    report("Replies at once", [["MB for 10,000 rows", "for 100,000", "ratio", "", "rows/s"], cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=["rate", "memory"], default=["rate", "memory"])
    print(hardware())
    for name in parser.parse_args().only:
        {"rate": rate, "memory": memory}[name]()
