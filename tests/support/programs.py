"""Runs a Python program in a process of its own, without paying for its imports each time.

torch, transformers and openai take many seconds to import. A fork server imports them once.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["openai", "numpy", "transformers.models.llama.modeling_llama"])


def run_program(path, **variables):
    """Return what the program prints. It must exit with status 0."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        given = (str(path), {**os.environ, **variables}, stdout, stderr)
        process = _FORK_SERVER.Process(target=_main, args=given)
        process.start()
        process.join()
        assert process.exitcode == 0, f"{Path(path).read_text()}\n{stderr.read_text()}"
        return stdout.read_text()


def _main(path, environment, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(stdout, os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT), 2)
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")
