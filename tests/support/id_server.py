"""A toy model behind the routes of vLLM 0.36 or SGLang 1.0.1, after their source.

The vocabulary has every single byte, as real ones do. No grammar is enforced, as on a server that has
failed to compile one.
"""

import codecs
import math
import random
from dataclasses import dataclass, field

from forkpoint.testing import ToyModel
from tests.support.http_server import Reply, streamed

END_TEXT = b"<|im_end|>"


@dataclass
class IdServer:
    toy: ToyModel
    kind: str = "vllm"
    pieces: list = field(default_factory=list)
    """The tokens of several bytes."""
    adapters: tuple = ()
    context: int = 4096
    reads_effort: bool = True
    refuse: object = None
    """Given a draft request's body, it returns a reply to send instead, or None."""

    def __post_init__(self):
        longer = [piece.encode() if isinstance(piece, str) else piece for piece in self.pieces]
        self.vocabulary = [END_TEXT, *(bytes([byte]) for byte in range(256)), *longer]

    def __call__(self, request):
        body = request.body
        match request.path:
            case "/v1/models":
                cards = [{"id": "base", "max_model_len": self.context}]
                cards += [{"id": name, "parent": "base"} for name in self.adapters]
                return Reply({"data": [{**card, "owned_by": self.kind} for card in cards]})
            case "/tokenize":
                ids = self.encode(self._render(body) if "messages" in body else body["prompt"])
                # SGLang states the tokenizer's own limit here.
                return Reply({"tokens": ids, "max_model_len": self.context if self.kind == "vllm" else 64})
            case "/detokenize":
                if max(body["tokens"]) >= len(self.vocabulary):  # Mistral's tokenizer raises a KeyError
                    return Reply({"error": {"message": "unknown id"}}, 500 if self.kind == "vllm" else 400)
                text = self.decode(body["tokens"]).decode(errors="replace")
                return Reply({"prompt" if self.kind == "vllm" else "text": text})
        if refusal := self.refuse and self.refuse(body):
            return refusal
        return streamed(*(self._vllm(body) if self.kind == "vllm" else self._sglang(body)))

    def encode(self, text):
        data, ids = text.encode(), []
        while data:
            piece = max((piece for piece in self.vocabulary if data.startswith(piece)), key=len)
            ids.append(self.vocabulary.index(piece))
            data = data[len(piece) :]
        return ids

    def decode(self, ids):
        return b"".join(self.vocabulary[id] for id in ids)

    def _render(self, body):
        effort = body.get("chat_template_kwargs", {}).get("reasoning_effort")
        head = f"Effort: {effort}\n" if effort and self.reads_effort else ""
        turns = "".join(f"{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in body["messages"])
        return f"{head}{turns}assistant\n"

    def _draw(self, prompt, settings, length, seed):
        """For each token: its id, its text, its logprob, its window and the finish reason."""
        rng = random.Random(seed)
        written = self.decode(prompt).rpartition(b"assistant\n")[2]
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        for count in range(1, length + 1):
            step = self.toy.step(written)
            ids = [self.vocabulary.index(token.bytes or END_TEXT) for token in step.tokens]
            window = list(zip(ids, step.logprobs.tolist(), strict=True))
            kept = window[: settings["top_k"]] if settings["top_k"] > 0 else window
            weights = [
                math.exp((value - kept[0][1]) / (settings["temperature"] or 1e-9)) for _, value in kept
            ]
            ((id, logprob),) = rng.choices(kept, weights)
            if id == 0:
                yield id, "", logprob, window, "stop"
                return
            written += self.vocabulary[id]
            yield (
                id,
                decoder.decode(self.vocabulary[id]),
                logprob,
                window,
                "length" if count == length else None,
            )

    def _vllm(self, body):
        for id, text, logprob, window, finish in self._draw(
            body["prompt"], body, body["max_tokens"], body["seed"]
        ):
            top = {f"token_id:{id}": value for id, value in window[: body["logprobs"]]}
            logprobs = {"tokens": [f"token_id:{id}"], "token_logprobs": [logprob], "top_logprobs": [top]}
            yield {"choices": [{"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish}]}

    def _sglang(self, body):
        settings = body["sampling_params"]
        drawn = self._draw(body["input_ids"], settings, settings["max_new_tokens"], settings["sampling_seed"])
        for count, (id, text, logprob, window, finish) in enumerate(drawn, 1):
            meta = {
                "completion_tokens": count,
                "finish_reason": finish and {"type": finish},
                "output_token_logprobs": [[logprob, id, None]],
                "output_top_logprobs": [
                    [[value, id, None] for id, value in window[: body["top_logprobs_num"]]]
                ],
            }
            yield {"text": text, "meta_info": meta}
