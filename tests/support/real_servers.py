"""Real llama.cpp and Ollama servers on loopback, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from filelock import FileLock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "forkpoint-tests"

_PACKAGES = {"llama-server": "llama.cpp", "ollama": "ollama"}

OLLAMA_TEMPLATES = {
    # Closes every message, so a prefill becomes a finished turn.
    "closing": "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n",
    "continuing": "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    "<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>\n'
    "{{ if $last }}<|im_start|>assistant\n{{ end }}{{ end }}{{ end }}",
}


class Unavailable(Exception):
    pass


def alone():
    """Tests run in several processes, of which one fills the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return FileLock(CACHE / "lock")


def program(name):
    """From PATH, else installed once from conda-forge."""
    if found := shutil.which(name):
        return found
    prefix = CACHE / _PACKAGES[name]
    with alone():
        if (prefix / "bin" / name).exists():
            return str(prefix / "bin" / name)
        if not shutil.which("micromamba"):
            raise Unavailable(f"{name} is not on PATH, and there is no micromamba to install it with")
        spec = f"{_PACKAGES[name]}=*=cpu*"
        install = [
            "micromamba",
            "create",
            "-y",
            "-q",
            "-p",
            prefix,
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        subprocess.run([*install, spec], check=True)
    return str(prefix / "bin" / name)


def gguf_file():
    path = CACHE / "smollm2-135m-q8.gguf"
    with alone():
        if not path.exists():
            from transformers import AutoModelForCausalLM, AutoTokenizer

            from tests.support.gguf_model import write_gguf

            write_gguf(
                AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL), path
            )
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def llama_server(*flags, model=None):
    port = free_port()
    command = [
        program("llama-server"),
        "-m",
        model or gguf_file(),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with _running([*command, "-c", "16384", "-np", "8", *flags], f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama_server():
    """It serves the test model once under each name in OLLAMA_TEMPLATES."""
    ollama, host = program("ollama"), f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "HOME": home, "OLLAMA_HOST": host, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1"}
        with _running([ollama, "serve"], f"http://{host}/api/version", env):
            for name, template in OLLAMA_TEMPLATES.items():
                file = Path(home, "Modelfile")
                parameters = f"PARAMETER num_ctx 1024\nPARAMETER num_thread {env.get('OMP_NUM_THREADS', 0)}\n"
                file.write_text(f'FROM {gguf_file()}\nTEMPLATE """{template}"""\n{parameters}')
                subprocess.run([ollama, "create", name, "-f", file], env=env, check=True, capture_output=True)
            yield f"http://{host}/v1"


def add_to_ollama(url, model, renderer):
    """Serve a GGUF file with one of Ollama's built-in templates. Returns its name there."""
    file = model.with_name("Modelfile")
    file.write_text(f"FROM {model}\nRENDERER {renderer}\nPARSER {renderer}\nPARAMETER num_thread 1\n")
    env = {**os.environ, "HOME": str(model.parent), "OLLAMA_HOST": url.removesuffix("/v1")}
    subprocess.run(
        [program("ollama"), "create", renderer, "-f", file], env=env, check=True, capture_output=True
    )
    return renderer


@contextmanager
def _running(command, health_url, env=None):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            give_up = time.monotonic() + 120
            while not _answers(health_url):
                if process.poll() is not None or time.monotonic() > give_up:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _answers(url):
    try:
        return httpx.get(url).status_code == 200
    except httpx.TransportError:
        return False
