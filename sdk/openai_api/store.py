"""The responses that `previous_response_id` and `item_reference` refer to.

Messages form a tree, in which each is keyed by a hash of the conversation up to it. So a turn is stored once,
whether a client names the response before or sends the whole conversation again.
"""

from __future__ import annotations

import hashlib
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from forkpoint.core.request.prompt import Message
from forkpoint.openai_api.errors import Refusal
from forkpoint.openai_api.guard import Limits

_TABLES = """
PRAGMA journal_mode = MEMORY;
PRAGMA temp_store = MEMORY;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS messages (key BLOB PRIMARY KEY, parent BLOB, data BLOB);
CREATE TABLE IF NOT EXISTS responses (id TEXT PRIMARY KEY, last_message BLOB, used_at INTEGER);
CREATE TABLE IF NOT EXISTS items (id TEXT PRIMARY KEY, response TEXT, data BLOB);
CREATE TABLE IF NOT EXISTS totals AS SELECT 0 AS bytes;
CREATE INDEX IF NOT EXISTS by_parent ON messages (parent);
CREATE INDEX IF NOT EXISTS by_last_message ON responses (last_message);
CREATE INDEX IF NOT EXISTS by_use ON responses (used_at);
CREATE INDEX IF NOT EXISTS by_response ON items (response);
"""
_CONVERSATION = """
WITH RECURSIVE path (parent, data, depth) AS (
    SELECT parent, data, 0 FROM messages JOIN responses ON key = last_message WHERE id = ?
    UNION ALL SELECT messages.parent, messages.data, depth + 1 FROM messages JOIN path ON key = path.parent
) SELECT data FROM path ORDER BY depth DESC
"""
_DELETE_IF_UNUSED = """
DELETE FROM messages WHERE key = :key
    AND NOT EXISTS (SELECT 1 FROM messages WHERE parent = :key)
    AND NOT EXISTS (SELECT 1 FROM responses WHERE last_message = :key)
RETURNING parent, length(data)
"""
_ROW_BYTES = 100  # for a row's keys and indexes


class Store:
    """A bounded store, from which the response that was used longest ago goes first. Its methods block.

    It is in memory, unless several workers share it as a `file`.
    """

    def __init__(self, limits: Limits, file: str = ":memory:") -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._database = sqlite3.connect(file, timeout=60, isolation_level=None, check_same_thread=False)
        self._database.executescript(_TABLES)

    def keep(self, id: str, conversation: Sequence[Message], output: Sequence[Mapping[str, Any]]) -> None:
        messages = []
        key = b""
        for message in conversation:
            data = msgspec.json.encode(message, order="sorted")
            parent = key
            key = hashlib.blake2b(parent + data, digest_size=16).digest()
            messages.append((key, parent, data))
        items = [(item["id"], id, msgspec.json.encode(item)) for item in output]
        if sum(len(data) + _ROW_BYTES for *_, data in (*messages, *items)) > self._limits.stored_bytes:
            return  # it would only push all the others out

        with self._transaction() as database:
            for row in reversed(messages):
                if not database.execute("INSERT OR IGNORE INTO messages VALUES (?, ?, ?)", row).rowcount:
                    break  # this message is stored, and so are all before it
                self._count(len(row[-1]) + _ROW_BYTES)
            database.executemany("INSERT INTO items VALUES (?, ?, ?)", items)
            self._count(sum(len(data) + _ROW_BYTES for *_, data in items))
            database.execute("INSERT INTO responses VALUES (?, ?, ?)", (id, key, time.time_ns()))
            while self._is_over_limits():
                self._drop_oldest()

    def conversation(self, id: str) -> list[dict[str, Any]]:
        with self._transaction() as database:
            rows = database.execute(_CONVERSATION, (id,)).fetchall()
            self._mark_used(id)
        if not rows:
            raise self._not_stored(f"The response {id!r:.80}", "previous_response_not_found")
        return [msgspec.json.decode(data) for (data,) in rows]

    def item(self, id: str) -> dict[str, Any]:
        with self._transaction() as database:
            row = database.execute("SELECT response, data FROM items WHERE id = ?", (id,)).fetchone()
            if row is None:
                raise self._not_stored(f"The item {id!r:.80}", "item_not_found")
            response, data = row
            self._mark_used(response)
        return msgspec.json.decode(data, type=dict[str, Any])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield self._database

    def _mark_used(self, id: str) -> None:
        self._database.execute("UPDATE responses SET used_at = ? WHERE id = ?", (time.time_ns(), id))

    def _count(self, added_bytes: int) -> None:
        self._database.execute("UPDATE totals SET bytes = bytes + ?", (added_bytes,))

    def _is_over_limits(self) -> bool:
        count, size = self._database.execute(
            "SELECT (SELECT count(*) FROM responses), bytes FROM totals"
        ).fetchone()
        return bool(count > self._limits.stored_responses or size > self._limits.stored_bytes)

    def _drop_oldest(self) -> None:
        database = self._database
        id, key = database.execute(
            "SELECT id, last_message FROM responses ORDER BY used_at LIMIT 1"
        ).fetchone()
        database.execute("DELETE FROM responses WHERE id = ?", (id,))
        items = database.execute("DELETE FROM items WHERE response = ? RETURNING length(data)", (id,))
        self._count(-sum(length + _ROW_BYTES for (length,) in items.fetchall()))
        while deleted := database.execute(_DELETE_IF_UNUSED, {"key": key}).fetchall():
            ((key, length),) = deleted
            self._count(-length - _ROW_BYTES)

    def _not_stored(self, what: str, code: str) -> Refusal:
        limits = self._limits
        message = (
            f"{what} is not stored. This server keeps the {limits.stored_responses:,} responses that were "
            f"used last, up to {limits.stored_bytes:,} bytes (stored_responses, stored_bytes), and none "
            "that had store=false. Send the whole conversation as input."
        )
        return Refusal(400, message, code)
