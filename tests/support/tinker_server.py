"""A stand-in for Tinker's service, in the protocol that its real SDK speaks, over models in this process."""

import asyncio
import itertools
import threading
from contextlib import contextmanager

import numpy as np
import torch
from tinker.proto import tinker_public_pb2 as wire

from forkpoint.client.loop_thread import LoopThread
from tests.support.http_server import HttpServer, Reply

KEY = "tml-test-key"


class TinkerService:
    """`models` maps a base model's name, which comes first, and paths of weights to networks."""

    def __init__(self, models, context=512):
        self.models, self.context = models, context
        self.states_context = True
        self.samplers, self.results, self.asked = [], {}, []
        self.gate = threading.Event()
        """While it is clear, results are reported as not ready."""
        self.gate.set()
        self._ids = itertools.count()

    def __call__(self, request):
        route, body = request.path.removeprefix("/api/v1/"), request.body
        if route == "create_session":
            return Reply({"session_id": "session"})
        if route == "create_sampling_session":
            self.samplers.append(body.get("model_path") or body["base_model"])
            if self.samplers[-1] not in self.models:
                return Reply({"detail": "no such model"}, 400)
            return Reply({"sampling_session_id": str(len(self.samplers) - 1)})
        if route.startswith("samplers/"):
            return Reply({"sampler_id": route.partition("/")[2], "base_model": next(iter(self.models))})
        if route == "get_server_capabilities":
            stated = self.context if self.states_context else None
            return Reply(
                {
                    "supported_models": [
                        {"model_name": name, "max_context_length": stated} for name in self.models
                    ]
                }
            )
        if route == "asample":
            return self._accept(body)
        if route == "retrieve_future" and not self.gate.is_set():
            return Reply({}, 408)
        if route == "retrieve_future":
            return Reply(
                self.results.pop(body["request_id"]), headers={"content-type": "application/x-protobuf"}
            )
        assert route != "telemetry"
        return Reply({})

    def _accept(self, body):
        ids = [id for chunk in body["prompt"]["chunks"] for id in chunk["tokens"]]
        self.asked.append(body)
        if len(ids) + body["sampling_params"]["max_tokens"] > self.context:
            return Reply({"detail": "Prompt length plus max_tokens exceeds the model's context window"}, 400)
        request_id, model = str(next(self._ids)), self.models[self.samplers[int(body["sampling_session_id"])]]
        self.results[request_id] = _sample(model, ids, body).SerializeToString()
        return Reply({"request_id": request_id, "sample_sequence_ids": [request_id]})


@torch.inference_mode()
def _sample(model, ids, body):
    settings, reply = body["sampling_params"], wire.SampleResponse()
    output = model(torch.tensor([ids]))
    if body.get("prompt_logprobs"):
        raw = output.logits[0, :-1].log_softmax(-1)
        values = np.array([np.nan, *raw[range(len(raw)), ids[1:]]], dtype="<f4")
        values[: len(ids) - body.get("prompt_logprobs_last_n", len(ids))] = np.nan
        reply.prompt_logprobs = values.tobytes()
        _list(reply.topk_prompt_logprobs, torch.cat([raw[:1], raw]), body.get("topk_prompt_logprobs"))

    generator, tokens, rows = torch.Generator().manual_seed(settings.get("seed", 0)), [], []
    while True:
        # As on the service, logprobs come after the temperature.
        rows.append((output.logits[0, -1] / (settings.get("temperature", 1) or 1e-4)).log_softmax(-1))
        top, ranked = (
            rows[-1].exp().topk(settings["top_k"] if settings.get("top_k", -1) > 0 else len(rows[-1]))
        )
        top = top * (top.cumsum(0) - top < settings.get("top_p", 1) * top.sum())
        tokens.append(int(ranked[torch.multinomial(top, 1, generator=generator)]))
        stopped = tokens[-1] in settings.get("stop", ())
        if stopped or len(tokens) == settings["max_tokens"]:
            break
        output = model(torch.tensor([tokens[-1:]]), cache=output.past_key_values)

    rows = torch.stack(rows)
    sequence = reply.sequences.add(
        stop_reason=0 if stopped else 1, tokens=np.array(tokens, dtype="<i4").tobytes()
    )
    sequence.logprobs = rows[range(len(tokens)), tokens].numpy().tobytes()
    _list(sequence.topk_sampled_logprobs, rows, body.get("topk_sample_logprobs"))
    return reply


def _list(message, rows, k):
    if k:
        logprobs, ids = rows.topk(k)
        message.token_ids, message.logprobs = ids.int().numpy().tobytes(), logprobs.numpy().tobytes()
        message.k, message.length = k, len(rows)


@contextmanager
def tinker_server(service):
    """On a thread of its own, since the SDK's handshake blocks."""
    thread, server = LoopThread(), HttpServer(service, record=False)
    thread.wait(server.__aenter__())
    try:
        yield server.url.removesuffix("/v1")
    finally:
        thread.wait(asyncio.wait_for(server.__aexit__(), 5))
        thread.close()
