"""What a stack of rules means, worked out from full distributions in plain Python.

It shares no code with the decode loop: there are no windows, drafts or streams here. A piece is a string,
a reply is a tuple of pieces, and a rule is a few pure functions.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

END, MARKER, ARGUMENTS = "", "<c>", "{}"
THINK, UNTHINK = "<think>", "</think>"
_DRAW_AGAIN = "draw again"


class DeadEnd(Exception):
    """The rules leave nothing to draw, and what follows depends on how much has been streamed."""


@dataclass(frozen=True)
class PlainRule:
    """Each function takes the model's {piece: probability} in falling order, and the reply so far."""

    exclude: Callable | None = None
    force: Callable | None = None
    """Gives "stop", a tuple of pieces to insert, or None."""
    reshape: Callable | None = None
    """Takes the weights that earlier rules left as well. Gives [(chance, weights)], one for each coin."""
    is_sampler: bool = False
    banned: str | None = None
    replaced: tuple | None = None
    """A piece, and the piece that is inserted in its place."""
    stops_after: Callable | None = None
    """Takes only the model's probability of the newest piece."""


@dataclass(frozen=True)
class _State:
    reply: tuple = ()
    chances: tuple = ()
    """Of each piece, at the draw that it stands by."""
    pending: tuple = ()
    tried: frozenset = frozenset()
    """(position, piece) for what a ban has taken back."""
    prose_from: tuple = ()
    """The openings at which the model has chosen not to call."""
    is_replacing: bool = False

    def plus(self, piece, chance, pending=()):
        grown = {"reply": (*self.reply, piece), "chances": (*self.chances, chance)}
        return replace(self, **grown, pending=pending, is_replacing=False)

    def cut(self, position):
        return _State(
            self.reply[:position],
            self.chances[:position],
            tried=frozenset(pair for pair in self.tried if pair[0] <= position),
            prose_from=tuple(opening for opening in self.prose_from if opening <= position),
        )


@dataclass
class Reference:
    model: Callable
    """From the text so far to {piece: probability}."""
    rules: list
    max_tokens: int
    tools: bool = False
    prefill: str = ""
    plain_settings: Callable = dict
    """Reshapes the model's distribution where no rule has a say."""
    chances: dict = field(default_factory=lambda: defaultdict(set))
    """For (reply, position), the probabilities that its piece can have been drawn with."""

    def replies(self):
        """The probability of each reply."""
        return self._first_try(_State(), 0) if self.tools and not self.prefill else self._prose(_State())

    def _first_try(self, state, opening):
        """The model alone says whether the answer opens with a call."""

        def after(piece, chance):
            grown = state.plus(piece, chance)
            written = "".join(grown.reply[opening:]).lstrip()
            if written.startswith(MARKER):
                return self._call(grown)
            if MARKER.startswith(written) and piece != END and len(grown.reply) < self.max_tokens:
                return self._first_try(grown, opening)
            return self._prose(replace(state.cut(opening), prose_from=(*state.prose_from, opening)))

        return _mix((p, after(piece, p)) for piece, p in _normalised(self._plain(state)).items())

    def _prose(self, state):
        replies = self._step(state)
        if len(state.reply) in state.prose_from[-1:]:  # given that no call comes here
            replies.pop(_DRAW_AGAIN, None)
            return _normalised(replies)
        return replies

    def _step(self, state):
        raw = self._raw(state)
        excluded = {piece for position, piece in state.tried if position == len(state.reply)}
        rules = [rule for rule in self.rules if rule.exclude]

        def is_allowed(piece):
            shown = {**raw, piece: raw.get(piece, 0.0)}
            return piece not in excluded and not any(piece in it.exclude(shown, state.reply) for it in rules)

        if state.pending and is_allowed(state.pending[0]):
            return self._keep(state.plus(state.pending[0], 1.0, state.pending[1:]), is_drawn=False)
        if state.is_replacing:
            raise DeadEnd  # the replaced piece could be drawn again for ever
        actions = (rule.force(raw, state.reply) for rule in self.rules if rule.force)
        action = next(filter(None, actions), None)
        if action == "stop":
            return self._finish(state)
        if action and is_allowed(action[0]):
            return self._keep(state.plus(action[0], 1.0, action[1:]), is_drawn=False)

        allowed = {piece: p for piece, p in raw.items() if is_allowed(piece)}
        markers = self._markers(state, allowed)
        plain = _normalised(self._plain(state))
        draws = [(plain[piece], piece, plain[piece]) for piece in markers if piece in plain]
        rest = 1 - sum(chance for chance, _, _ in draws)
        if rest > 1e-12:
            for coin, weights in self._reshaped(
                {p: w for p, w in allowed.items() if p not in markers}, state
            ):
                draws += [(rest * coin * p, piece, rest * p) for piece, p in _normalised(weights).items()]
        return _mix((p, self._keep(state.plus(piece, chance), is_drawn=True)) for p, piece, chance in draws)

    def _reshaped(self, weights, state):
        outcomes = [(1.0, weights)]
        for rule in self.rules:
            if rule.reshape:
                outcomes = [
                    (chance * coin, shaped)
                    for chance, given in outcomes
                    for coin, shaped in rule.reshape(_normalised(given), self._raw(state))
                ]
        return outcomes

    def _markers(self, state, allowed):
        """The pieces that head for a call. They keep the model's own chance, unless a sampler is all."""
        reshaping = [rule for rule in self.rules if rule.reshape]
        is_plain = not reshaping or (len(reshaping) == 1 and reshaping[0].is_sampler)
        if not self.tools or is_plain or self._answer(state) is None:
            return []
        rest = MARKER[1:] if self._answer(state).endswith(MARKER[0]) else MARKER
        return [piece for piece in allowed if piece and rest.startswith(piece)]

    def _keep(self, state, is_drawn):
        text = "".join(state.reply)
        if self.tools and (self._answer(state) or "").endswith(MARKER):
            since_opening = "".join(state.reply[state.prose_from[-1] :]) if state.prose_from else ""
            if is_drawn and since_opening.strip() == MARKER:
                return {_DRAW_AGAIN: 1.0}
            return self._call(state)
        for rule in self.rules:
            if rule.banned and (self.prefill + text).endswith(rule.banned):
                # Its pieces are single letters. If it begins in the prefill, the reply's first piece goes.
                start = max(0, len(state.reply) - len(rule.banned))
                earlier = state.cut(start)
                return self._prose(replace(earlier, tried=earlier.tried | {(start, state.reply[start])}))
            before = state.cut(len(state.reply) - 1)
            if rule.replaced and is_drawn and state.reply[-1] == rule.replaced[0]:
                return self._prose(replace(before, pending=rule.replaced[1:], is_replacing=True))
            if rule.stops_after and rule.stops_after(self._raw(before).get(state.reply[-1], 0)):
                return self._finish(state)
        if state.reply[-1] == END or len(state.reply) == self.max_tokens:
            return self._finish(state)
        has_just_thought = state.reply[-1] == UNTHINK and self._answer(state) == ""
        if self.tools and has_just_thought:
            return self._first_try(state, len(state.reply))
        return self._prose(state)

    def _call(self, state):
        """The backend writes the call in place of its marker, and ends."""
        start = len(state.reply) - (1 if state.reply[-1] == MARKER else 2)
        for piece in (ARGUMENTS, END)[: self.max_tokens - start]:
            state = state.cut(start).plus(piece, 1.0) if piece == ARGUMENTS else state.plus(piece, 1.0)
        return self._finish(state)

    def _finish(self, state):
        for position, chance in enumerate(state.chances):
            self.chances[state.reply, position].add(chance)
        return {state.reply: 1.0}

    def _answer(self, state):
        """The text after any thinking, or None while the model thinks."""
        text = "".join(state.reply)
        if self.prefill != THINK and not text.lstrip().startswith(THINK):
            return text
        return text.partition(UNTHINK)[2] if UNTHINK in text else None

    def _raw(self, state):
        return self.model(self.prefill + "".join(state.reply))

    def _plain(self, state):
        return self.plain_settings(self._raw(state))


def _normalised(weights):
    total = sum(weights.values())
    if total < 1e-12:
        raise DeadEnd
    return {key: weight / total for key, weight in weights.items() if weight > 0}


def _mix(parts):
    mixture = defaultdict(float)
    for weight, distribution in parts:
        for key, probability in distribution.items():
            mixture[key] += weight * probability
    return mixture
