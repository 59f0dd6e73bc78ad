"""Backends: each gives the decode loop a cursor, and knows nothing of strategies.

remote/, local/ and tinker/ are the three. They share the files beside them.
The names below are all that it takes to write another.
"""

from forkpoint.core.contracts.backend import Ask, Backend, Cursor
from forkpoint.core.contracts.drafts import DraftCursor
from forkpoint.core.contracts.ledger import Halt, Ledger
from forkpoint.core.request.prompt import Prompt
from forkpoint.core.sampling.step import Draft

__all__ = ["Ask", "Backend", "Cursor", "Draft", "DraftCursor", "Halt", "Ledger", "Prompt"]
