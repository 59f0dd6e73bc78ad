"""The same code on any backend. Edit forkpoint.toml, or name a profile with FORKPOINT_BACKEND=prod."""

from pathlib import Path

import forkpoint as fp

with fp.connect_blocking(config=Path(__file__).with_name("forkpoint.toml")) as llm:
    result = llm.generate("Name three rivers.", max_tokens=24)

print(result.text)
print(f"[{result.model}: {result.usage}; {result.fidelity}]")
