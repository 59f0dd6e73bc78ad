"""What only some routes meet. SGLang and later versions of Ollama cannot run here, so those are mocks."""

import json

import numpy as np
import pytest

import forkpoint as fp
from forkpoint.backends import Ask, Draft, Ledger
from forkpoint.backends.formats.history import HistoryStyle
from forkpoint.backends.tinker.constrained import within_grammar
from forkpoint.core.sampling.rng import Rng
from tests.families.table import ARGUMENTS, FORECAST, TABLE
from tests.support import real_servers
from tests.support.gguf_model import write_gguf
from tests.support.http_server import Reply, streamed
from tests.support.scripted import scripted_model, scripted_tokenizer
from tests.support.sglang import SAMPLING_PARAMS, refusal

pytestmark = pytest.mark.slow


async def test_sglang_keeps_markers_and_takes_a_grammar(serve):
    row = next(row for row in TABLE if row.family == "gpt-oss")
    _, tokenizer = row.build()
    id_of = {tokenizer.decode([id]): id for id in range(len(tokenizer))}
    thought = [*row.opening, "PLAN", *row.closing, "commentary"]

    def generate(settings):
        pieces = row.call[1:] if "ebnf" in settings else [*thought, *row.call[1:]]
        ids = [id_of[piece] for piece in pieces]
        assert ids[-1] in settings["stop_token_ids"]
        meta = {
            "completion_tokens": len(ids),
            "finish_reason": {"type": "stop"},
            "output_token_logprobs": [[0.0, id, None] for id in ids],
        }
        text = tokenizer.decode(ids[:-1], skip_special_tokens=settings.get("skip_special_tokens", True))
        return streamed({"text": text, "meta_info": meta})

    def handler(request):
        body = request.body
        if request.path == "/v1/models":
            return Reply({"data": [{"id": "m", "owned_by": "sglang"}]})
        if request.path == "/detokenize":
            return Reply({"text": tokenizer.decode([id for id in body["tokens"] if id < len(tokenizer)])})
        if request.path == "/tokenize" and "messages" in body:
            options = {"tools": body.get("tools"), "add_generation_prompt": True, "return_dict": False}
            messages = HistoryStyle(parses_arguments=True).apply(body["messages"])
            return Reply({"tokens": tokenizer.apply_chat_template(messages, **options)})
        if request.path == "/tokenize":
            return Reply({"tokens": tokenizer.encode(body["prompt"])})
        unknown = body["sampling_params"].keys() - SAMPLING_PARAMS
        return refusal(f"unknown field `{unknown.pop()}`") if unknown else generate(body["sampling_params"])

    _, llm = await serve(handler)
    for choice, requests in (("auto", 1), ("required", 2)):
        result = await llm.generate("x", tools=[FORECAST], tool_choice=choice, strict=True)
        (sample,) = result.samples
        assert (sample.reasoning, sample.text, result.usage.requests) == ("PLAN", "", requests)
        assert [json.loads(call.arguments) for call in sample.tool_calls] == [ARGUMENTS]


async def test_a_control_token_that_llamacpp_shows_no_text_for_is_noted(llama_program, tmp_path):
    script = ["<|begin_thought|>", "PLAN", "</s>"]
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = scripted_tokenizer(script, template, special=["</s>", "<s>", script[0]], bos="<s>")
    write_gguf(scripted_model(tokenizer, [script]), tokenizer, tmp_path / "model.gguf", quantize=False)
    with real_servers.llama_server(model=tmp_path / "model.gguf") as url:
        async with fp.connect(url) as llm:
            (note,) = (await llm.generate("x")).fidelity.notes
        async with fp.connect(url, format={"thinking": [script[0], "<|end_thought|>"]}) as llm:
            assert (await llm.generate("x", strict=True)).samples[0].reasoning == "PLAN"
    assert (note.code, script[0] in note.message) == ("unknown_format", True)


@pytest.mark.parametrize(("version", "codes"), [("0.24.0", []), ("0.33.0", ["unknown_format"])])
async def test_an_ollama_that_may_hide_markers_is_noted(serve, version, codes):
    vocabulary = {"tokenizer.ggml.tokens": ["[THINK]", "[/THINK]"], "tokenizer.ggml.token_type": [3, 3]}
    replies = {
        "/v1/models": {"data": [{"id": "m"}]},
        "/api/version": {"version": version},
        "/api/show": {"model_info": vocabulary},
        "/api/chat": {"_debug_info": {"rendered_template": "[INST]x[/INST]"}},
        "/api/generate": {"response": "Hi", "done_reason": "stop"},
    }
    _, llm = await serve(lambda request: Reply(replies[request.path]), dialect="ollama")
    assert list((await llm.generate("x")).fidelity.codes) == codes


def test_a_draft_that_is_checked_here_follows_the_model_under_the_grammar():
    tokens = [fp.Token(bytes([byte]), id) for id, byte in enumerate(b"abc")]
    probabilities = np.array([0.5, 0.4, 0.1])
    ask = Ask(ranks=3, limit=1, rng=Rng(0), sampling=fp.Sampling())
    ledger = Ledger()
    drawn = []
    for rank in np.random.default_rng(0).choice(3, 4000, p=probabilities):
        step = fp.Step(tokens, np.log(probabilities), Draft(tokens[rank]), vocabulary=3)
        drawn.append(within_grammar(step, np.array([False, True, True]), tokens, ask, ledger).token.text)
    assert [drawn.count(text) / 4000 for text in "abc"] == pytest.approx([0, 0.8, 0.2], abs=0.02)
    assert ledger.fidelity().exact

    narrow = fp.Step(tokens[:2], np.log(probabilities[:2]), Draft(tokens[0]), vocabulary=3)
    within_grammar(narrow, np.array([False, True, True]), tokens, ask, ledger)
    assert ledger.fidelity().codes == ("partial_window",)
