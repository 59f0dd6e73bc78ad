"""The routes that generate. Each translates its body to an `ApiRequest`, and chunks and results back."""

from forkpoint.openai_api.faces.chat import ChatFace
from forkpoint.openai_api.faces.completions import CompletionsFace, InfillFace
from forkpoint.openai_api.faces.face import Face
from forkpoint.openai_api.faces.responses import ResponsesFace

__all__ = ["FACES", "Face"]

FACES: dict[str, type[Face]] = {
    "/chat/completions": ChatFace,
    "/completions": CompletionsFace,
    "/fim/completions": InfillFace,
    "/responses": ResponsesFace,
}
