"""Recording a real server that the tests cannot install, and replaying it."""

import json

import httpx

from tests.support.http_server import Reply
from tests.support.simulated import error

_MODEL_FIELDS = ("id", "owned_by", "meta")  # the others name the folder that the model lies in


def forward(url, request):
    """The reply of the server at `url` to a request that was made to a proxy."""
    target = url.removesuffix("/v1") + request.path
    reply = httpx.request(request.method, target, json=request.body, timeout=120)
    return Reply(reply.content, reply.status_code, {"content-type": reply.headers["content-type"]})


class Recorder:
    """A handler that passes requests on, and keeps each exchange unless `is_left_out` says not to."""

    def __init__(self, url, is_left_out=lambda request: False):
        self._url = url
        self._is_left_out = is_left_out
        self._exchanges = []

    def __call__(self, request):
        reply = forward(self._url, request)
        if not self._is_left_out(request):
            text = reply.body.decode()
            exchange = {
                "path": request.path,
                "body": request.body,
                "status": reply.status,
                "type": reply.headers["content-type"],
                "reply": _without_paths(text) if request.path.endswith("/models") else text,
            }
            self._exchanges.append(exchange)
        return reply

    def save(self, file):
        lines = [json.dumps(exchange, ensure_ascii=False) for exchange in self._exchanges]
        file.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def replayer(file):
    """A handler that answers only the very requests that were recorded, whatever their seeds and slots."""
    exchanges = json.loads(file.read_text())

    def replay(request):
        for exchange in exchanges:
            if exchange["path"] == request.path and _comparable(exchange["body"]) == _comparable(
                request.body
            ):
                return Reply(
                    exchange["reply"].encode(), exchange["status"], {"content-type": exchange["type"]}
                )
        return error(418, f"not recorded: {request.body}")

    return replay


def _comparable(body):
    """A client names a slot only if it has read a reply's end before it hung up, which is down to timing."""
    return {**(body or {}), "seed": None, "id_slot": None}


def _without_paths(listing):
    models = json.loads(listing)["data"]
    return json.dumps(
        {"data": [{name: model[name] for name in _MODEL_FIELDS if name in model} for model in models]}
    )
