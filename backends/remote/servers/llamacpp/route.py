"""Rendering and tokenizing a prompt on llama.cpp, and asking it for a draft."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec

from forkpoint.backends.remote.dialects import Dialect
from forkpoint.backends.remote.servers.llamacpp import samplers
from forkpoint.backends.remote.servers.llamacpp.reader import Chunk, LlamaCppReader, Vocabulary
from forkpoint.backends.remote.servers.llamacpp.slots import SlotKeeper, Slots
from forkpoint.backends.remote.wire.extra_body import ExtraFields
from forkpoint.backends.remote.wire.openai import OpenAIRoute
from forkpoint.backends.remote.wire.request import DraftRequest, RenderedPrompt
from forkpoint.backends.remote.wire.route import Placement, Post, template_fields
from forkpoint.backends.remote.wire.templated import TemplatedRoute
from forkpoint.backends.templates import continuation, with_one_bos
from forkpoint.core.contracts.ledger import Ledger
from forkpoint.core.errors import BackendError
from forkpoint.core.fidelity import NOTES
from forkpoint.core.formats.calls import TAG
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.kept import Kept
from forkpoint.core.sampling.samplers import Sampler
from forkpoint.core.sampling.tokens import Token, ids_of

Reply = TypeVar("Reply")

_SCORED_RANKS = 128
_EVERY_TOKEN = 1 << 20  # as n_probs, which the server cuts to its vocabulary


class _Piece(msgspec.Struct):
    id: int
    piece: str | list[int]


class _Pieces(msgspec.Struct):
    tokens: list[_Piece]


class LlamaCppRoute(TemplatedRoute, OpenAIRoute):
    prefill = "ids"
    constraints = "grammar"
    scores_singly = True
    drafts_inside_character = False  # it fails on a reply that begins with the rest of a character
    # It hangs up after a streamed reply without saying so, and the next request there would be lost.
    stream_headers: ClassVar[Mapping[str, str]] = {"connection": "close"}
    extra_fields = ExtraFields(
        "logit_bias presence_penalty frequency_penalty repeat_last_n ignore_eos grammar grammar_lazy "
        "grammar_triggers json_schema lora samplers min_keep typical_p top_n_sigma "
        "xtc_probability xtc_threshold "
        "dynatemp_range dynatemp_exponent mirostat mirostat_tau mirostat_eta dry_multiplier dry_base "
        "dry_allowed_length dry_penalty_last_n dry_sequence_breakers n_keep n_indent t_max_predict_ms "
        "cache_prompt n_cache_reuse id_slot"
    )

    async def setup(self, dialect: Dialect) -> dict[str, Any]:
        vocabulary = self._vocabulary = Vocabulary(self._list_every_token, self._detokenize)
        # /props names one end-of-text token of several. ignore_eos bans them all, and reports the bans.
        body = {"prompt": "a", "n_predict": 1, "ignore_eos": True, "temperature": 0}
        used = (await self._call("completion", dict[str, Any], body)).get("generation_settings", {})
        end_ids = [ban["token"] for ban in used.get("logit_bias", ())]
        if not end_ids:
            raise BackendError("llama.cpp named no end-of-text token. Upgrade it, or use dialect='generic'.")

        *added, letter = await self._pieces("a", add_special=True)
        self._bos = added[0].id if added and added[0].piece != " " else None  # put before any text
        has_dummy_space = letter.piece == " a" or any(token.piece == " " for token in added)
        control_ids: dict[str, int] = {}

        async def control_tokens(text: str) -> Collection[str]:
            tags = set(TAG.findall(text)) | {
                *(self.format_choice.thinking or ()),
                *self.format_choice.end_tokens,
            }
            for token in await self._pieces("\n".join(sorted(tags))):
                if isinstance(token.piece, str) and token.piece in tags:
                    control_ids[token.piece] = token.id
            return control_ids

        chat = await self.find_format(dialect, control_tokens, has_dummy_space=has_dummy_space)
        for name, id in control_ids.items():
            if name in chat.model.end_tokens:
                end_ids.append(id)
            elif name in chat.markup:
                vocabulary.tokens[id] = Token(
                    name.encode(), id
                )  # the server shows no text for a control token
        vocabulary.end_ids = [id for id in dict.fromkeys(end_ids) if id not in vocabulary.tokens]
        self._slots = await Slots.find(self.endpoint)
        return {}

    async def render(self, prompt: Prompt, dialect: Dialect, ledger: Ledger) -> RenderedPrompt:
        body = {"messages": prompt.messages, **template_fields(prompt)}
        return RenderedPrompt(prompt, (await self._call("apply-template", dict[str, str], body))["prompt"])

    async def complete(self, start: RenderedPrompt, kept: str, added: str) -> RenderedPrompt:
        body = {"content": kept + added, "add_special": True}
        encoded = await self._call("tokenize", dict[str, list[int]], body)
        return RenderedPrompt(start.prompt, kept + added, with_one_bos(encoded["tokens"], self._bos))

    async def untemplated(self, prompt: Prompt) -> RenderedPrompt:
        if prompt.token_ids is None:
            return await self.complete(RenderedPrompt(prompt), prompt.raw or "", prompt.prefill)
        ids = (*prompt.token_ids, *ids_of(await self.tokenize(prompt.prefill)))
        return RenderedPrompt(prompt, await self._detokenize(ids), ids)

    async def tokenize(self, text: str) -> list[Token]:
        async def encode(text: str) -> list[Token]:
            pieces = await self._pieces(text)
            data = [
                token.piece.encode() if isinstance(token.piece, str) else bytes(token.piece)
                for token in pieces
            ]
            return [
                self._vocabulary.new_token(token.id, piece) for token, piece in zip(pieces, data, strict=True)
            ]

        return await continuation(text, encode)

    def runs_samplers(self, chain: Sequence[Sampler]) -> bool:
        return samplers.runs(chain)

    def placement(self) -> Placement:
        return SlotKeeper(self._slots)

    def draft(self, request: DraftRequest) -> Post:
        body = {
            "model": self.model,
            "prompt": request.ids(),
            "n_predict": request.length,
            "n_probs": max(1, request.ranks),
            "seed": samplers.seed_for(request),
            "stream": True,
            "timings_per_token": True,  # the only way that an aborted stream reports cache hits
            "response_fields": ["stop_type", "tokens_predicted", "timings", "id_slot"],
            **request.dialect.sampler_fields(request.sampling),
        }
        if request.samplers:
            body |= samplers.fields(request.samplers, request.whole_context)
        if request.slot is not None:
            body["id_slot"] = request.slot
        if request.window_only:
            body.update(self._force_end())
        elif request.grammar is not None:
            body["grammar"] = request.grammar
        elif request.schema is not None:
            body["json_schema"] = request.schema

        # The first toss comes before any draw.
        shares_seed = request.is_seeded and request.length > 1 and samplers.tosses_coin(request.samplers)
        notes = [NOTES["shared_seed"]] if shares_seed else []
        reader = LlamaCppReader(self._vocabulary, request)
        return self.post(f"{self.root}/completion", body, request, reader, notes)

    async def score_next(self, ids: Sequence[int], id: int) -> Kept:
        for ranks in (_SCORED_RANKS, _EVERY_TOKEN):
            (drafted,) = (await self._window(ids, ranks)).completion_probabilities
            listed = list(zip(*self._vocabulary.listing(drafted), strict=True))
            for token, logprob in listed:
                if token.id == id:
                    return Kept(token, "sampled", logprob, None, top_logprobs=tuple(listed[:_SCORED_RANKS]))
        raise BackendError(f"llama.cpp does not list the token {id}, which it has drawn. Check its log.")

    async def _list_every_token(self) -> Chunk:
        """Fetch the whole vocabulary, as one very wide window."""
        return await self._window("a", _EVERY_TOKEN)

    async def _window(self, prompt: str | Sequence[int], ranks: int) -> Chunk:
        return await self._call(
            "completion", Chunk, {"prompt": prompt, "n_probs": ranks, **self._force_end()}
        )

    def _force_end(self) -> dict[str, Any]:
        """A token that ends inside a character gets no entry. End-of-text always gets one."""
        return {"n_predict": 1, "logit_bias": [[self._vocabulary.end_ids[0], 1000]], "temperature": 0}

    async def _pieces(self, text: str, **fields: bool) -> list[_Piece]:
        return (
            await self._call("tokenize", _Pieces, {"content": text, "with_pieces": True, **fields})
        ).tokens

    async def _detokenize(self, ids: Sequence[int]) -> str:
        return (await self._call("detokenize", dict[str, str], {"tokens": ids}))["content"]

    async def _call(self, path: str, reply: type[Reply], body: Mapping[str, Any]) -> Reply:
        return await self.endpoint.call(f"{self.root}/{path}", reply, {"model": self.model, **body})
