"""The decode loop. Every strategy runs through it, on every backend.

`generate` opens a cursor and hands the search a branch. Extending a branch repeats `Loop._step`:

    step = await cursor.peek(ask)          the window, and the backend's draft
    excluded = ensemble.excluded(step)     each rule's `exclude`
    ensemble.force(step)                   each rule's `force`, which may settle the step
    kept = chooser.steer(step, excluded)   each rule's `reshape` gives π; keep the draft, or draw again
    output.keep(kept, step)                each rule's `review`, which may rewind; stream what is final

One shortcut: where the rules ask only for settings that the backend can apply, the ask is *binding*. The
backend's draft then is the draw, and `steer` is needed only at a step that has exclusions.

loop         those five lines, forced text, and what is not prose; the cursor is in contracts/backend.py
ensemble     the rules, acting as one
chooser      from the rules to π; the draw against the draft is in sampling/verify.py
output       one branch's cursor, transcript and rules, kept at the same position
plan         whether the ask is binding, and how wide a window the rules need
call         what the branches of one call share
transcript   a branch's tokens and text, which reader turns into chunks and a sample
turn         keeps the rules away from tool calls; skip it on a first reading
"""
