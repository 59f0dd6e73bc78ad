"""The decode loop. Every strategy runs through it, on every backend.

`generate` opens a cursor and hands the search a branch. Extending a branch repeats `Loop._step`:

    step = await cursor.peek(ask)          the window, and the backend's draft
    excluded = ensemble.excluded(step)     each rule's `exclude`
    ensemble.force(step)                   each rule's `force`, which may settle the step
    kept = chooser.steer(step, excluded)   each rule's `reshape` gives π; keep the draft, or draw again
    output.keep(kept, step)                each rule's `review`, which may rewind; stream what is final

plan         whether the backend can draw by itself, so that `steer` is skipped
call         what the branches of one call share
transcript   a branch's tokens and text, which reader turns into chunks and a sample
turn         keeps the rules away from tool calls
"""
