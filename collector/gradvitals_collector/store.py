"""The SQLite file. It holds each run's sections and recorded steps as bytes, and knows nothing of what is in them."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gradvitals_collector.frozen import DamagedError

_APPLICATION_ID = int.from_bytes(b"grvt")
# Entry N takes a store from format version N to N + 1, in one transaction. Released entries never change.
MIGRATIONS = (
    f"""
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE meta (key TEXT PRIMARY KEY, value);
    CREATE TABLE runs (
        run TEXT PRIMARY KEY, state TEXT, step INTEGER, ending TEXT, critical INTEGER, warning INTEGER, updated_s REAL,
        ended_s REAL, is_archived INTEGER
    );
    CREATE TABLE sections (run TEXT, key TEXT, data BLOB, PRIMARY KEY (run, key));
    CREATE TABLE steps (run TEXT, position INTEGER, data BLOB, PRIMARY KEY (run, position));
    """,
)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)


class StoreError(Exception):
    """It cannot be used now, as when the disk is full. Nothing in it is harmed."""


class Listing(NamedTuple):
    run: str
    state: str
    step: int | None
    ending: str | None
    critical: int  # incidents
    warning: int
    updated_s: float | None
    ended_s: float | None
    is_archived: bool  # it has left the metrics, and the collector's memory

    def headline(self) -> dict[str, Any]:
        return dict(list(self._asdict().items())[:-2])


class Store:
    """With no path, it lasts as long as the process. One thread at a time may use it."""

    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        self.path, self._is_read_only = path, read_only
        self._connection: sqlite3.Connection | None = None

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self) -> None:
        """Checks the file, and brings it to the current format."""
        if self._connection is not None:
            return
        try:
            with self._errors():
                self._connect()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        address = ""
        if self.path is not None:
            if not self._is_read_only:  # SQLite gives its other files this one's mode
                os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600))
            address = self.path.absolute().as_uri() + "?mode=ro" * self._is_read_only
        database = sqlite3.connect(address, timeout=1, autocommit=True, check_same_thread=False, uri=True)
        self._connection = database
        version, owner, has_tables = (
            self._value(f"PRAGMA {name}") for name in ("user_version", "application_id", "schema_version")
        )
        if has_tables and owner != _APPLICATION_ID:
            raise StoreError("it is another program's database")
        if version > len(MIGRATIONS):
            raise StoreError(
                f"it has format version {version}, and this release reads up to {len(MIGRATIONS)}. Upgrade"
            )
        if self._is_read_only:
            database.execute("BEGIN")  # all that follows sees one moment
            return
        if (problem := self._value("PRAGMA quick_check(1)")) != "ok":
            raise DamagedError(str(problem).splitlines()[-1])
        database.executescript(
            "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; "
            "PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF; PRAGMA wal_autocheckpoint = 256; "
            f"PRAGMA journal_size_limit = {2**24}"
        )
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            database.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def set_aside(self) -> Path | None:
        """Moves a damaged file out of the way, so that the next `open` makes a new one."""
        if self.path is None:
            self.close()
            return None
        aside = self.path.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.db")
        with self._errors():
            for suffix in ("-wal", ""):  # first, since closing would delete a log that it cannot read
                with suppress(FileNotFoundError):
                    os.rename(f"{self.path}{suffix}", f"{aside}{suffix}")
            self.close()
            Path(f"{self.path}-shm").unlink(missing_ok=True)
        return aside

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.open()
        self._execute("BEGIN IMMEDIATE")
        try:
            yield
            self._execute("COMMIT")
        finally:
            if self._connection is not None and self._connection.in_transaction:
                self._execute("ROLLBACK")

    def meta(self, key: str) -> Any:
        return self._value("SELECT max(value) FROM meta WHERE key = ?", key)

    def set_meta(self, key: str, value: object) -> None:
        self._execute("REPLACE INTO meta VALUES (?, ?)", key, value)

    def listings(self) -> list[Listing]:
        """Those that ended first come first."""
        query = f"SELECT {', '.join(Listing._fields)} FROM runs ORDER BY ended_s IS NULL, ended_s"
        return list(map(Listing._make, self._execute(query)))

    def sections(self, run: str) -> dict[str, bytes]:
        return dict(self._execute("SELECT key, data FROM sections WHERE run = ?", run))

    def positions(self, run: str) -> list[int]:
        return [position for (position,) in self._execute("SELECT position FROM steps WHERE run = ? ORDER BY 1", run)]

    def step(self, run: str, position: int) -> bytes | None:
        data: bytes | None = self._value("SELECT max(data) FROM steps WHERE run = ? AND position = ?", run, position)
        return data

    def write_run(self, listing: Listing, sections: Mapping[str, bytes | None]) -> None:
        """A section of None is removed, and one that is not given stays."""
        self._execute("REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *listing)
        for key, data in sections.items():
            if data is None:
                self._execute("DELETE FROM sections WHERE run = ? AND key = ?", listing.run, key)
            else:
                self._execute("REPLACE INTO sections VALUES (?, ?, ?)", listing.run, key, data)

    def write_steps(self, run: str, steps: Iterable[tuple[int, bytes]], kept: Iterable[list[int]]) -> None:
        """Removes the steps outside the stretches that are `kept`, which come in order of their first positions."""
        end = -1
        for first, last in kept:
            self._execute("DELETE FROM steps WHERE run = ? AND position > ? AND position < ?", run, end, first)
            end = max(end, last)
        for position, data in steps:
            self._execute("REPLACE INTO steps VALUES (?, ?, ?)", run, position, data)

    def delete_run(self, run: str) -> None:
        for table in ("runs", "sections", "steps"):
            self._execute(f"DELETE FROM {table} WHERE run = ?", run)

    def size_bytes(self) -> int:
        pages, free, size = (self._value(f"PRAGMA {name}") for name in ("page_count", "freelist_count", "page_size"))
        return int((pages - free) * size)

    def shrink(self) -> None:
        with self._errors():
            assert self._connection is not None
            self._connection.executescript("PRAGMA incremental_vacuum")

    def _value(self, query: str, *values: object) -> Any:
        return self._execute(query, *values)[0][0]

    def _execute(self, query: str, *values: object) -> list[Any]:
        if self._connection is None:
            self.open()
        assert self._connection is not None
        with self._errors():
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            is_damage = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _DAMAGE
            raise (DamagedError if is_damage else StoreError)(str(error)) from None
        except UnicodeDecodeError:  # of a damaged schema, in SQLite's own message
            raise DamagedError("malformed database schema") from None
        except OSError as error:
            raise StoreError(error.strerror) from None
