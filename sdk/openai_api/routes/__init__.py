"""The routes that generate. Each translates its body to an `ApiRequest`, and chunks and results back."""

from forkpoint.openai_api.routes.base import ApiRoute
from forkpoint.openai_api.routes.chat import ChatRoute
from forkpoint.openai_api.routes.completions import CompletionsRoute, InfillRoute
from forkpoint.openai_api.routes.messages.route import MessagesRoute
from forkpoint.openai_api.routes.responses.route import ResponsesRoute

__all__ = ["ROUTES", "ApiRoute"]

ROUTES: dict[str, type[ApiRoute]] = {
    "/chat/completions": ChatRoute,
    "/completions": CompletionsRoute,
    "/fim/completions": InfillRoute,
    "/messages": MessagesRoute,
    "/responses": ResponsesRoute,
}
