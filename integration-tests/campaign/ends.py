"""A job's real source and target. Nothing here goes through rowferry."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import fastavro
from databases import Server
from jobs import Job
from lab import Lab
from model import Change, Row, first_rows

LEDGER = "_rowferry_loads"
COLUMNS = "id BIGINT NOT NULL, stamp BIGINT NOT NULL, cents BIGINT, note TEXT NOT NULL"
# NULL if a version's two marks disagree.
IS_CURRENT = "CASE WHEN is_current <> (valid_to IS NULL) THEN NULL WHEN is_current THEN 1 ELSE 0 END"


def literals(row: Row) -> tuple[str, str, str, str]:
    cents = "NULL" if row.cents is None else str(row.cents)
    return str(row.id), str(row.stamp), cents, "'" + row.note.replace("'", "''") + "'"


def insertion(table: str, rows: Iterable[Row]) -> list[str]:
    values = ", ".join(f"({', '.join(literals(row))})" for row in rows)
    return [f"INSERT INTO {table} VALUES {values}"] if values else []


def line(values: Iterable[object]) -> str:
    return "|".join("NULL" if value is None else str(value) for value in values)


class Source:
    def __init__(self, lab: Lab, job: Job) -> None:
        self._server = lab.sources.get(job.source)
        self._file = lab.sqlite_source
        self._table = job.name
        # An audit trail has the whole row from before a change.
        whole = f"ALTER TABLE {job.name} REPLICA IDENTITY FULL" if job.source == "postgres" else ""
        self.execute(f"CREATE TABLE {job.name} ({COLUMNS}, PRIMARY KEY (id)); {whole}")

    def execute(self, statements: str) -> None:
        if self._server:
            self._server.sql(statements)
        else:
            with closing(sqlite3.connect(self._file, timeout=30, isolation_level=None)) as database:
                database.executescript(statements)

    def leftovers(self, is_deleted: bool) -> list[str]:
        server = self._server
        if server is None:
            return [f"the file {path.name}" for path in self._file.parent.glob(f"{self._file.name}?*")]
        return server.sql(f"{server.TRANSIENT}; {server.LASTING}" if is_deleted else server.TRANSIENT)

    def commit(self, transactions: list[list[Change]]) -> None:
        statements = []
        for changes in transactions:
            statements.append("BEGIN")
            for before, after in changes:
                if before and after:
                    key, stamp, cents, note = literals(after)
                    values = f"stamp = {stamp}, cents = {cents}, note = {note}"
                    statements.append(f"UPDATE {self._table} SET {values} WHERE id = {key}")
                elif before:
                    statements.append(f"DELETE FROM {self._table} WHERE id = {before.id}")
            statements += insertion(self._table, (after for before, after in changes if after and not before))
            statements.append("COMMIT")
        self.execute(";\n".join(statements))

    def drop(self) -> None:
        self.execute(f"DROP TABLE {self._table}")


class Target(ABC):
    def __init__(self, job: Job) -> None:
        self._job = job

    @abstractmethod
    def rows(self) -> list[str]:
        """Spelled as the model's. A target that is not there yet has none."""

    @abstractmethod
    def leftovers(self) -> list[str]: ...

    @abstractmethod
    def forget_ledger(self) -> bool:
        """Does what `ledger_mismatch` asks for, and says whether the rows are still there."""

    @abstractmethod
    def drop(self) -> None: ...


class Table(Target):
    @abstractmethod
    def sql(self, statement: str) -> list[str]: ...

    @abstractmethod
    def _tables(self) -> list[str]: ...

    def create(self) -> None:
        """Only where a load cannot, or would give it a primary key that hides a doubled row."""
        job = self._job
        if job.load in ("update", "delete") or job.load == "insert" and not job.sends_changes():
            self.sql(f"CREATE TABLE {job.name} ({COLUMNS})")
            for statement in insertion(job.name, (held.row for held in first_rows(job))):
                self.sql(statement)

    def rows(self) -> list[str]:
        job, columns = self._job, list(Row._fields)
        if job.load == "scd":
            columns.append(IS_CURRENT)
        elif job.load == "insert" and job.sends_changes():
            columns.append("_op")
        return self.sql(f"SELECT {', '.join(columns)} FROM {job.name}") if job.name in self._tables() else []

    def leftovers(self) -> list[str]:
        return [f"the table {table}" for table in self._tables() if table not in (self._job.name, LEDGER)]

    def forget_ledger(self) -> bool:
        self.sql(f"DELETE FROM {LEDGER}")
        return True

    def drop(self) -> None:
        for table in (self._job.name, LEDGER):
            self.sql(f"DROP TABLE IF EXISTS {table}")


class ServerTable(Table):
    def __init__(self, job: Job, server: Server) -> None:
        super().__init__(job)
        self.server = server

    def sql(self, statement: str) -> list[str]:
        return self.server.sql(statement)

    def _tables(self) -> list[str]:
        return self.sql(self.server.TABLES)

    def leftovers(self) -> list[str]:
        return super().leftovers() + self.sql(self.server.TRANSIENT)


class SqliteTable(Table):
    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job)
        self.path = folder / "target.db"
        self.path.touch()

    def sql(self, statement: str) -> list[str]:
        with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as database:
            return [line(row) for row in database.execute(statement)]

    def _tables(self) -> list[str]:
        return self.sql("SELECT name FROM sqlite_master WHERE type = 'table'")

    def leftovers(self) -> list[str]:
        return super().leftovers() + strangers(self.path)

    def drop(self) -> None:
        self.path.unlink()


class AvroFile(Target):
    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job)
        self.path = folder / f"{job.name}.avro"

    def rows(self) -> list[str]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            records: list[Any] = list(fastavro.reader(file))
        return [line(record[name] for name in [*Row._fields, "_op"] if name in record) for record in records]

    def leftovers(self) -> list[str]:
        return strangers(self.path)

    def forget_ledger(self) -> bool:
        self.path.unlink()
        return False

    def drop(self) -> None:
        self.path.unlink()


def strangers(beside: Path) -> list[str]:
    return [f"the file {path.name}" for path in beside.parent.iterdir() if path != beside]


def open_target(lab: Lab, job: Job) -> Target:
    if job.target == "avro":
        return AvroFile(job, lab.files)
    table = (
        ServerTable(job, lab.targets[job.target]) if job.has_server_target() else SqliteTable(job, lab.files)
    )
    table.create()
    return table
