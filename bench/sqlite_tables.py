"""Makes SQLite tables for the benchmarks, and compares them without rowferry."""

import hashlib
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any


def connection(path: Path, *, writable: bool = False) -> dict[str, Any]:
    return {"url": f"sqlite://{path}", "writable": writable}


def execute(path: Path, *statements: str) -> None:
    with closing(sqlite3.connect(path, timeout=30)) as database:
        database.execute("PRAGMA synchronous = off")
        for statement in statements:
            database.execute(statement)
        database.commit()


def make_noise(path: Path, size: int, cell_bytes: int) -> None:
    """Makes the table `noise`, whose cells cannot be compressed."""
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE noise (id integer PRIMARY KEY, cell blob)")
        cells = ((row, os.urandom(cell_bytes)) for row in range(1, size + 1))
        database.executemany("INSERT INTO noise VALUES (?, ?)", cells)
        database.commit()


def rows(path: Path, query: str) -> list[Any]:
    with closing(sqlite3.connect(path, timeout=30)) as database:
        return database.execute(query).fetchall()


def count(path: Path, table: str) -> int:
    """A file or a table that no load has made yet has no rows."""
    if not path.exists() or not rows(path, f"SELECT 1 FROM sqlite_master WHERE name = '{table}'"):
        return 0
    return int(rows(path, f"SELECT count(*) FROM {table}")[0][0])


def digest(path: Path, query: str) -> str:
    total = hashlib.sha256()
    with closing(sqlite3.connect(path, timeout=30)) as database:
        cursor = database.execute(query)
        while some := cursor.fetchmany(1000):
            total.update(repr(some).encode())
    return total.hexdigest()


def verify(source: Path, target: Path, table: str, columns: str) -> None:
    query = f"SELECT {columns} FROM {table} ORDER BY id"
    if digest(source, query) != digest(target, query):
        sys.exit(f"the target {table} has other rows than the source")
