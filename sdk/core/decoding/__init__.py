"""How the next token is decided, under any rules and on any backend. `turn/` drives it.

To follow a token from the backend to the stream, read these in order:

    loop       `before_draw` gets the window and the backend's draft, and lets the rules force a token.
    draw       `accept_draft` takes the draft, or `draw` verifies it against the rules' distribution.
    sequence   `add` keeps the token.
    loop       `review` shows the token to the rules, and `rewinds` carries out what they object to.
    sequence   `commit` makes the token final once no rule can take it back, which streams it.

`add` audits each token first. A hook that is not shown to have run, on the window that its rule declared,
becomes a fidelity note. So code that forgets a rule cannot give a result that is marked exact.

decision   a token that has been decided, and the evidence of how
audit      turns that evidence into fidelity notes and a behaviour logprob
rule_set   runs each hook of all the rules
editing    a cursor for replacing text in a reply that the backend cannot resume
context    what the sequences of one call share
"""
