"""The databases of sites and of the head office, read and written through Python's drivers."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg
import pymysql
from servers import Server

# A row has its columns as text, by name. It leaves out those that are NULL.
Row = dict[str, str]


class Database(ABC):
    def __init__(self) -> None:
        self._connection: Any = None

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def url(self) -> str:
        """Where rowferry finds the database."""

    @abstractmethod
    def back_up(self) -> None: ...

    @abstractmethod
    def restore(self) -> None: ...

    def rows(self, statement: str) -> list[Row]:
        if self._connection is None:
            self._connection = self._connect()
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(statement)
            if cursor.description is None:
                return []
            names = [column[0] for column in cursor.description]
            return [make_row(names, values) for values in cursor.fetchall()]

    def run(self, *statements: str) -> None:
        for statement in statements:
            self.rows(statement)

    def commit(self, statements: list[str]) -> None:
        self.run("BEGIN", *statements, "COMMIT")

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def make_row(names: list[str], values: Iterable[object]) -> Row:
    return {name: str(value) for name, value in zip(names, values, strict=True) if value is not None}


class ServerDatabase(Database):
    """A database on a server, with a user of the same name for rowferry."""

    SCHEME: str
    WITHOUT_TLS: str

    def __init__(self, server: Server, name: str) -> None:
        super().__init__()
        self.server = server
        self.name = name
        self.password = "first"
        # This is the port that rowferry dials, which may be a relay's.
        self.port = server.port
        self._create()

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def change_password(self, password: str) -> None:
        """It also ends the user's sessions, as an administrator would after a leak."""

    @abstractmethod
    def change_type(self, table: str, column: str, new_type: str) -> None: ...

    def url(self) -> str:
        login = f"{self.name}:{self.password}"
        return f"{self.SCHEME}://{login}@127.0.0.1:{self.port}/{self.name}?{self.WITHOUT_TLS}"

    def back_up(self) -> None:
        self.disconnect()
        self.server.back_up()

    def restore(self) -> None:
        self.disconnect()
        self.server.restore()


class PostgresDatabase(ServerDatabase):
    SCHEME = "postgres"
    WITHOUT_TLS = "sslmode=disable"

    def _create(self) -> None:
        self.server.session("admin").run(
            f"CREATE DATABASE {self.name}",
            f"CREATE ROLE {self.name} SUPERUSER LOGIN PASSWORD '{self.password}'",
        )

    def _connect(self) -> Any:
        return psycopg.connect(
            host="127.0.0.1",
            port=self.server.port,
            user="app",
            dbname=self.name,
            sslmode="disable",
            gssencmode="disable",
            # A prepared statement would fail once its table has got another column.
            prepare_threshold=None,
            autocommit=True,
        )

    def change_password(self, password: str) -> None:
        self.password = password
        self.run(
            f"ALTER ROLE {self.name} PASSWORD '{password}'",
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{self.name}'",
        )

    def change_type(self, table: str, column: str, new_type: str) -> None:
        self.run(f"ALTER TABLE {table} ALTER {column} TYPE {new_type}")


class MariadbDatabase(ServerDatabase):
    SCHEME = "mysql"
    WITHOUT_TLS = "ssl-mode=DISABLED"

    def _create(self) -> None:
        self.server.session("admin").run(
            f"CREATE DATABASE {self.name} CHARACTER SET utf8mb4",
            f"CREATE USER {self.name} IDENTIFIED BY '{self.password}'",
            f"GRANT ALL ON *.* TO {self.name}",
        )

    def _connect(self) -> Any:
        return pymysql.connect(
            host="127.0.0.1",
            port=self.server.port,
            user="app",
            database=self.name,
            ssl_disabled=True,
            autocommit=True,
        )

    def change_password(self, password: str) -> None:
        self.password = password
        self.run(f"ALTER USER {self.name} IDENTIFIED BY '{password}'", f"KILL USER {self.name}")

    def change_type(self, table: str, column: str, new_type: str) -> None:
        self.run(f"ALTER TABLE {table} MODIFY {column} {new_type}")


class SqliteDatabase(Database):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._backup = path.with_suffix(".backup")
        self.run("PRAGMA journal_mode = WAL")

    def _connect(self) -> Any:
        return sqlite3.connect(self._path, timeout=60, isolation_level=None)

    def url(self) -> str:
        return f"sqlite://{self._path}"

    def back_up(self) -> None:
        with closing(self._connect()) as live, closing(sqlite3.connect(self._backup)) as backup:
            live.backup(backup)

    def restore(self) -> None:
        with closing(self._connect()) as live, closing(sqlite3.connect(self._backup)) as backup:
            backup.backup(live)

    def commit(self, statements: list[str]) -> None:
        # A transaction that takes the lock only later would fail at once if a load has it.
        self.run("BEGIN IMMEDIATE", *statements, "COMMIT")
