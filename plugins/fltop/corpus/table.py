"""A table in a temporary file, so that memory does not grow with the size of a corpus."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class DiskTable(Generic[Value]):
    """Values with a lookup key and a sort key. Only one thread may use it at a time."""

    def __init__(self) -> None:
        # An empty name creates a private file, which is unlinked at once.
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._execute("CREATE TABLE items (key BLOB UNIQUE, major, minor, value BLOB)")

    def add(
        self, value: Value, key: str | None = None, sort_key: tuple[bytes | int, float] = (0, 0)
    ) -> Value | None:
        """Add `value`. If `key` is already present, return its value instead."""
        row = _encode_key(key), *sort_key, pickle.dumps(value)
        is_added = self._execute("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?)", *row).rowcount
        return None if is_added or key is None else self.get(key)

    def get(self, key: str) -> Value | None:
        row = self._execute("SELECT value FROM items WHERE key = ?", _encode_key(key)).fetchone()
        return pickle.loads(row[0]) if row else None

    def __len__(self) -> int:
        return self._execute("SELECT count(*) FROM items").fetchone()[0]

    def __iter__(self) -> Iterator[Value]:
        """Yield the values by sort key, and those with equal sort keys in the order of `add`."""
        for (value,) in self._execute("SELECT value FROM items ORDER BY major, minor, rowid"):
            yield pickle.loads(value)

    def _execute(self, statement: str, *parameters: Any) -> sqlite3.Cursor:
        try:
            return self._connection.execute(statement, parameters)
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot write a temporary file ({error}); set TMPDIR") from None


def _encode_key(key: str | None) -> bytes | None:
    return None if key is None else key.encode(errors="surrogatepass")  # Paths may not be UTF-8.
