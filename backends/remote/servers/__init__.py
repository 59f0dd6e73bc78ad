"""One file for each route: its request, and its reader. A dialect's `route` is the name of a file here.

To add a server, write a file that sets `ROUTE` to a subclass of `Route`, and add a row to `dialects/`.
A server that speaks only OpenAI's chat route needs only the row.
"""

import importlib
import pkgutil

from forkpoint.backends.remote.wire.route import Route
from forkpoint.core.errors import unknown_name_error


def route_named(name: str) -> type[Route]:
    known = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    if name not in known:
        raise unknown_name_error("route", name, known)
    route: type[Route] = importlib.import_module(f"{__name__}.{name}").ROUTE
    return route
