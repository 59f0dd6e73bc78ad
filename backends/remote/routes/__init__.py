"""The request and reply formats. A dialect names its route."""

from forkpoint.backends.remote.routes.chat import ChatRoute
from forkpoint.backends.remote.routes.completions import CompletionsRoute
from forkpoint.backends.remote.routes.hosted_ids import CerebrasRoute, FireworksRoute
from forkpoint.backends.remote.routes.llamacpp import LlamaCppRoute
from forkpoint.backends.remote.routes.mlx import MlxRoute
from forkpoint.backends.remote.routes.ollama import OllamaRoute
from forkpoint.backends.remote.routes.route import Route
from forkpoint.backends.remote.routes.sglang import SGLangRoute
from forkpoint.backends.remote.routes.vllm import VllmRoute

__all__ = ["ROUTES", "Route"]

ROUTES: dict[str, type[Route]] = {
    "cerebras": CerebrasRoute,
    "chat": ChatRoute,
    "completions": CompletionsRoute,
    "fireworks": FireworksRoute,
    "llamacpp": LlamaCppRoute,
    "mlx": MlxRoute,
    "ollama": OllamaRoute,
    "sglang": SGLangRoute,
    "vllm": VllmRoute,
}
