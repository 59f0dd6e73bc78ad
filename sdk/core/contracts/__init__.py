"""The three things that others implement, and what each is handed.

backend   offers a cursor, and books its costs in the ledger; drafts has a cursor that streams
rule      decides one step, looking at a run
search    forks, scores and picks among branches
"""
