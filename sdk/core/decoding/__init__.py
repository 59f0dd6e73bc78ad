"""The one step that every token goes through, under every strategy and on every backend.

To follow a token from the backend to the stream, read three files:

    loop       step = await cursor.peek(ask)       the window, and the backend's draft
    decide     decision = decide(step, sequence)   exclude, a pending token, force, one draw
    sequence   sequence.apply(decision, audit)     keep the token, and stream what is final

After each token, `review` in decide says what follows: a rewind, the end, or more final text. That too is
a decision, and is applied in the same way.

Before a decision is applied, `audit` compares it with the hooks that the plan owes the token. A hook that
is not shown to have run, on the window that it needs, becomes a fidelity note. So a path that forgets a
rule cannot come out as exact.

plan         whether the backend's own draws follow the rules (a binding plan), and the window they need
context      what the sequences of one call share
evidence     what happened on the way to a decision
rule_set     runs the rules' hooks, and records that in the evidence
openers      finds the markers that open a tool call
tool_gate    whether a reply is prose or a tool call; skip it on a first reading
decision     the things that a step can come to
target       from the rules' reshaping to the distribution that is drawn from
call_odds    the part of a draw that the rules must leave to the model, beside tools
rewinds      how a rule's rewind is carried out, where the backend lacks logprobs or prefill too
attempts     whole replies, asked for until one passes, where it lacks prefill
ending       what must be settled before a reply may end
"""
