"""An OpenAI-style chat server over a toy model, with the quirks of real ones as switches."""

import asyncio
import codecs
import itertools
import math
import random
from dataclasses import dataclass, field

from forkpoint.testing import ToyModel
from tests.support.http_server import Reply, event

FAITHFUL = {
    "known_sampler": True,
    "same_order": True,
    "samplers": {name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    "trims_prefill": False,
}
"""Dialect fields that describe it truly."""

UNPROBED = {"model": "m", "dialect": {"name": "generic", **FAITHFUL}, "probe": False}
"""Settings with which the only requests are drafts."""


def error(status, message, headers=None, **fields):
    return Reply({"error": {"message": message, **fields}}, status, headers or {})


def entry(token, logprob=-0.1, top=None):
    top = {token: logprob} if top is None else top
    return {
        "token": token,
        "logprob": logprob,
        "bytes": list(token.encode()),
        "top_logprobs": [{"token": t, "logprob": p, "bytes": list(t.encode())} for t, p in top.items()],
    }


def chunk(content=None, entries=None, finish=None, **delta):
    if content is not None:
        delta["content"] = content
    choice = {
        "index": 0,
        "delta": delta,
        "logprobs": entries and {"content": entries},
        "finish_reason": finish,
    }
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "toy", "choices": [choice]}


def joined(chunks):
    """The whole reply that a stream of chunks stands for."""
    choices = [choice for data in chunks for choice in data["choices"]]
    entries = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    whole = {
        "message": {"content": "".join(choice["delta"].get("content", "") for choice in choices)},
        "logprobs": {"content": entries} if entries else None,
        "finish_reason": choices[-1]["finish_reason"],
    }
    return {"choices": [whole], "usage": chunks[-1]["usage"]}


@dataclass
class Simulated:
    toy: ToyModel
    prefill: str = "continue"  # or "ignore", "refuse"
    echoes: bool = False
    trims: bool = False
    max_logprobs: int = 20
    over_the_cap: str = "refuse"  # or "cut"
    tempered: bool = False
    logprobs_until: float = math.inf  # bytes of output, after which logprobs are null
    spelling: str = "bytes"  # of partial characters; or "replacement", "escape", "empty"
    lists_end: bool = True
    streams_logprobs: bool = True
    n: str = "refuse"  # or "honour", "ignore"
    token_ids: dict = field(default_factory=dict)  # of the pieces that a logit_bias can name
    refuses_bias: bool = False
    obeys_opening: bool = True
    token_seconds: float = 0.0
    first_token_seconds: float = 0.0
    prompt_tokens: int = 10  # as it counts any prompt, before the prefill
    name: str = "toy"
    drafted: int = 0

    def __call__(self, request):
        if request.path.endswith("/models"):
            return Reply({"data": [{"id": self.name}]})
        if not request.path.endswith("/chat/completions"):
            return error(404, "no such route")
        body = request.body
        last = body["messages"][-1]
        if "n" in body and self.n == "refuse":
            return error(400, "n is not supported")
        if "logit_bias" in body and self.refuses_bias:
            return error(400, "Unsupported parameter: 'logit_bias' is not supported with this model.")
        if body.get("top_logprobs", 0) > self.max_logprobs and self.over_the_cap == "refuse":
            return error(400, f"top_logprobs must be at most {self.max_logprobs}")
        if last["role"] == "assistant" and self.prefill == "refuse":
            return error(400, "the conversation must end with a user message")
        prefill = last["content"] if last["role"] == "assistant" and self.prefill == "continue" else ""
        prefill = prefill.rstrip() if self.trims else prefill
        if not body.get("stream"):
            return Reply({**joined(list(self._chunks(body, prefill))), "model": self.name})
        return Reply(self._stream(body if self.streams_logprobs else {**body, "logprobs": False}, prefill))

    async def _stream(self, body, prefill):
        await asyncio.sleep(self.first_token_seconds)
        for data in self._choices(body, prefill):
            if data["choices"] and data["choices"][0]["delta"].keys() == {"content"}:
                await asyncio.sleep(self.token_seconds)
            yield event({**data, "model": self.name})
        yield event(b"[DONE]")

    def _choices(self, body, prefill):
        """The chunks of all choices, in turns, and one usage."""
        n = body.get("n", 1) if self.n == "honour" else 1
        seeds = [body.get("seed"), *(f"{body.get('seed')} {index}" for index in range(1, n))]
        usages = []
        for turn in itertools.zip_longest(*(self._chunks({**body, "seed": seed}, prefill) for seed in seeds)):
            for index, data in enumerate(turn):
                if data and data["choices"]:
                    yield {**data, "choices": [{**data["choices"][0], "index": index}]}
                elif data:
                    usages.append(data["usage"])
        completion_tokens = sum(usage["completion_tokens"] for usage in usages)
        yield {"choices": [], "usage": {**usages[0], "completion_tokens": completion_tokens}}

    def _chunks(self, body, prefill):
        rng = random.Random(body.get("seed"))
        asked = [message["content"] for message in body["messages"] if message["role"] != "assistant"]
        question = " ".join(content for content in asked if isinstance(content, str))
        decoder, text = codecs.getincrementaldecoder("utf-8")("replace"), prefill.encode()
        prompt_tokens, finish, count = self.prompt_tokens + len(text), "length", 0
        yield chunk(prefill if self.echoes else "", role="assistant")
        if "“" in question and self.obeys_opening:
            opening = question.split("“")[1].removesuffix("”")
            text = opening.encode()
            yield chunk(opening, [entry(opening)])

        while count < (body.get("max_tokens") or body["max_completion_tokens"]):
            token, listed = self._next(text, question, body, rng)
            count, self.drafted = count + 1, self.drafted + 1
            entries = [listed] if body.get("logprobs") and len(text) < self.logprobs_until else None
            if token.is_end:
                finish = "stop"
                if self.lists_end:
                    yield chunk("", entries)
                break
            text += token.bytes
            yield chunk(decoder.decode(token.bytes), entries)
        yield chunk(finish=finish)
        yield {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": count}}

    def _next(self, text, question, body, rng):
        probing = question == "Name some days of the week."
        step = (_WEEKDAYS if probing else self.toy).step(text)
        raw, temperature = step.logprobs.tolist(), body.get("temperature", 1)
        bias = body.get("logit_bias", {})
        logits = [
            logprob + bias.get(str(self.token_ids.get(token.text)), 0)
            for token, logprob in zip(step.tokens, raw, strict=True)
        ]
        weights = [math.exp((logit - max(logits)) / (temperature or 1e-9)) for logit in logits]
        reported = raw
        if self.tempered and temperature:
            reported = [math.log(weight / sum(weights)) for weight in weights]
        kept = [weight for weight in weights if weight >= body.get("min_p", 0)][: body.get("top_k") or None]
        while sum(kept[:-1]) >= body.get("top_p", 1) * sum(weights[: body.get("top_k") or None]):
            kept.pop()
        (rank,) = rng.choices(range(len(kept)), kept)

        shown = min(body.get("top_logprobs", 0), self.max_logprobs)
        top = [self._spelled(*pair) for pair in zip(step.tokens[:shown], reported, strict=False)]
        return step.tokens[rank], {**self._spelled(step.tokens[rank], reported[rank]), "top_logprobs": top}

    def _spelled(self, token, logprob):
        if token.is_end:
            return {"token": "<|im_end|>", "logprob": logprob, "bytes": None}
        handler = {"replacement": "replace", "empty": "ignore"}.get(self.spelling, "backslashreplace")
        text = token.bytes.decode(errors=handler)
        data = token.bytes if self.spelling == "bytes" else text.encode()
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _weekdays(text):
    """As much of a language model as the probe needs."""
    likeliest = "," if text.endswith(b"day") else " Friday" if text else "Monday"
    return {likeliest: 30.0, **{f" w{rank}": 1 / rank for rank in range(1, 40)}}


_WEEKDAYS = ToyModel(_weekdays)
