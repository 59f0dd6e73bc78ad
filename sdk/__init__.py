"""Token-level sampling strategies for models you don't host.

core/      contracts, distributions, the decode loop and results
client/    wires a backend and a strategy together
cli/, openai_api/, batch/, report/ and testing/ are built on the client.

`exports` lists the public names. They load at first use, so that `forkpoint --help` waits for none.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from forkpoint.exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        exports = _import_module("forkpoint.exports")
        if name != "__all__" and name not in exports.__all__:
            raise AttributeError(f"module 'forkpoint' has no attribute {name!r}")
        return globals().setdefault(name, getattr(exports, name))

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
