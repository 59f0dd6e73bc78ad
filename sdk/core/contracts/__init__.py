"""What a backend and a rule implement, and what each is handed.

backend   offers a cursor, and books its costs in the ledger; drafts has a cursor that streams
rule      decides one step, looking at a run
"""
