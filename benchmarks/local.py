"""The local backend beside optillm, backtrack-sampler and transformers' generate. Linux only.

    python -m benchmarks.local [--repeats 5]

SmolLM2-135M in float32, 64 new tokens, prefill included, nothing cached from an earlier repeat.
Each contender has its own process, and they take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.common import PROMPTS, hardware, report, verdict
from tests.support.real_servers import CACHE, MODEL

HERE = Path(__file__).parent
PEERS = ["optillm==0.4.0", "backtrack-sampler==3.2.1"]
WEIGHT_MEGABYTES = 134_515_008 * 4 / 2**20


def peers_python():
    folder = CACHE / "peers"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (["-r", HERE / "peers.txt"], ["--no-deps", *PEERS]):
            subprocess.run([folder / "bin" / "pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


@contextmanager
def contender(name, python):
    command = [python, HERE / "local_worker.py", name, MODEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(prompts, strategy="entropy", n=1, tokens=64, seed=0):
            job = {"prompts": prompts, "strategy": strategy, "n": n, "tokens": tokens, "seed": seed}
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        run(["Warm up."], tokens=4)
        yield run


def prompt_of(length):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    notes = " ".join(f"On day {day} the keeper wrote: {PROMPTS[day % 8]}" for day in range(length))
    return tokenizer.decode(tokenizer.encode(notes, verbose=False)[: length - 36]) + " Tell the story."


def main(repeats):
    short, long = PROMPTS[:1], [prompt_of(1000)]
    sixteen = [*PROMPTS, *(f"For a child: {prompt}" for prompt in PROMPTS)]
    # The work, the bar, the aim, our job, the peers, and theirs. A peer that goes one by one has
    # the same speed however many there are, so it is timed on a share.
    cases = [
        ("entropy, short prompt", 1.15, 2, {"prompts": short}, ["optillm"], {}),
        ("entropy, 1,000-token prompt", 2, 3, {"prompts": long}, ["optillm"], {}),
        ("creative", 1.4, 2.5, {"prompts": short, "strategy": "creative"}, ["backtrack_sampler"], {}),
        ("entropy, 16 prompts at once", 7, 12, {"prompts": sixteen}, ["optillm"], {"prompts": sixteen[::8]}),
        ("entropy, n=16, 1,000-token prompt", 12, 25, {"prompts": long, "n": 16}, ["optillm"], {"n": 1}),
        (
            "sample, n=16",
            1.15,
            2,
            {"prompts": short, "strategy": "sample", "n": 16},
            ["generate", "newest"],
            {},
        ),
    ]
    python, rows = peers_python(), [["", "tokens/s", "peer's", "ratio", "", "aim"]]
    with ExitStack() as stack:
        ours = stack.enter_context(contender("forkpoint", sys.executable))
        peers = {
            it: stack.enter_context(contender(it, python))
            for it in ("optillm", "backtrack_sampler", "generate")
        }
        peers["newest"] = stack.enter_context(contender("generate", sys.executable))  # the faster one counts
        for work, bar, aim, job, names, share in cases:
            rounds = [
                [ours(**job, seed=seed), *(peers[name](**{**job, **share}, seed=seed) for name in names)]
                for seed in range(repeats)
            ]
            mine, *theirs = (
                statistics.median(it["speed"] for it in runs) for runs in zip(*rounds, strict=True)
            )
            ratio = mine / max(theirs)
            rows.append(
                [work, f"{mine:.1f}", f"{max(theirs):.1f}", f"{ratio:.2f}", verdict(ratio, least=bar), aim]
            )
            print(*rows[-1], file=sys.stderr)  # the whole table takes many minutes

    peaks = []
    for name, interpreter in (("forkpoint", sys.executable), ("optillm", python)):
        with contender(name, interpreter) as run:
            peaks.append(run([prompt_of(2000)])["megabytes"] - WEIGHT_MEGABYTES)
    ratio = peaks[0] / peaks[1]
    memory = ["peak MB above the weights, 2,000-token prompt", *(f"{it:.0f}" for it in peaks), f"{ratio:.2f}"]
    report(hardware(), [*rows, [*memory, verdict(ratio, most=0.25), ""]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    main(parser.parse_args().repeats)
