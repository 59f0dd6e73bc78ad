"""The arithmetic of one step.

calls          the parts of a tool call that a token can spell
tokens         a token is bytes
window         finding tokens among those that a backend lists
step           what a backend knows about the next one: a window, and perhaps a draft
tail           a power law for the tokens that the window leaves out
distribution   weights over the window, and the usual ways to reshape them; ranked is its fast path
samplers       the stages of a server's own chain, to which a rule can hand its work
verify         the draw that keeps a draft as often as is exact
masks          the ids that a token could have been drawn from
rng            the one source of randomness
"""
