"""SGLang needs a GPU, so this is a mock of its routes, after the source of version 1.0.1."""

from tests.support.http_server import Reply, streamed

PIECES = [b"<|im_end|>", b"Q", b"~", b"\n", b"Hi", b" \xf0\x9f", b"\x98\x8a", b"!"]
OUTPUT, TEXTS = [4, 5, 6, 0], ["Hi", "", " 😊", ""]


# It rejects any other key in sampling_params, and ignores an unknown one beside it.
SAMPLING_PARAMS = {
    *("max_new_tokens", "sampling_seed", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("skip_special_tokens", "spaces_between_special_tokens", "stop_token_ids", "json_schema", "ebnf"),
}


def refusal(message):
    return Reply({"object": "error", "message": message, "type": "BadRequestError", "code": 400}, 400)


def sglang(
    disjoint=False, generate=None, vocab_size=64, enforces_watermark=False, version=lambda count: "default"
):
    def events():
        for count in range(1, len(OUTPUT) + 1):
            shown = slice(count - 1 if disjoint else 0, count)
            meta = {
                "completion_tokens": count,
                "cached_tokens": 1,
                "weight_version": version(count),
                "finish_reason": {"type": "stop", "matched": 0} if count == len(OUTPUT) else None,
                "output_token_logprobs": [[-0.25, id, None] for id in OUTPUT[shown]],
                "output_top_logprobs": [[[-0.25, id, None], [-2.0, 7, None]] for id in OUTPUT[shown]],
            }
            yield {"text": "".join(TEXTS[shown]), "meta_info": meta}

    def handler(request):
        body = request.body
        match request.path:
            case "/v1/models":
                return Reply({"data": [{"id": "m", "owned_by": "sglang"}]})
            case "/tokenize":
                ids = [1, 3] if "messages" in body else [PIECES.index(it.encode()) for it in body["prompt"]]
                return Reply({"tokens": ids, "count": len(ids), "max_model_len": 64})
            case "/detokenize":
                assert body["skip_special_tokens"] is False
                if unknown := [id for id in body["tokens"] if id >= vocab_size]:
                    valid = f"valid range is [0, {vocab_size})."
                    return refusal(f"Invalid input: token id {unknown[0]} is out of vocabulary; {valid}")
                data = b"".join(PIECES[id] for id in body["tokens"] if id < len(PIECES))
                return Reply({"text": data.decode(errors="replace")})
        if unknown := body["sampling_params"].keys() - SAMPLING_PARAMS:
            return refusal(f"unknown field `{unknown.pop()}`")
        if enforces_watermark and body.get("watermark") == {"enabled": False}:
            return refusal(
                "request watermark enabled=false is not allowed when the server sets watermark enforce_all"
            )
        return generate() if generate else streamed(*events())

    return handler
