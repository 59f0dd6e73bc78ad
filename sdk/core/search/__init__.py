"""A call as a search over sequences.

branch     a sequence as a search sees it: fork, extend, peek and choose
search     the contract of a search, and a strategy as a search with rules
checks     what a call is refused for, before it costs anything
generate   one call from start to finish
"""
