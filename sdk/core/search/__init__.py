"""A call as a search over branches, each of which is one turn.

generate        one call from start to finish
prepare         plans the call on what the backend has been verified to do, and opens its prompt
search          the contract of a search, and a strategy as a search with rules
branch          a turn as a search sees it: fork, extend, peek, choose and publish
attempts        asks for a whole reply again until the rules pass one, on a backend without prefill
next_turn_ids   the token ids with which an episode's next turn goes on from the turn before
"""
