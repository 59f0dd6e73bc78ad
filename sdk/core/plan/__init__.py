"""Where each rule of a call will run, and which fidelity notes are known beforehand. Nothing here waits.

declarations   what a rule has declared about its hooks, with defaults for the rest
rules          `plan_rules`: whether the backend's drafts are trusted or verified, and how rewinds are done
constraints    whether the backend can enforce a `constrain` rule by itself
call           `plan_call`: the plan of a whole call, with its search, tools and typed output
"""
