"""Connections to the servers through Python's drivers. Values stay in the server's own spelling."""

import re
from abc import ABC, abstractmethod

import psycopg
import pymysql
from psycopg.pq import DiagnosticField, ExecStatus

Row = tuple[bytes | None, ...]


class Refused(Exception):
    """The server did not accept a statement. Random statements often clash, so this is usual."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message


class Session(ABC):
    @abstractmethod
    def rows(self, statement: str) -> list[Row]: ...

    @abstractmethod
    def close(self) -> None: ...

    def run(self, *statements: str) -> None:
        for statement in statements:
            self.rows(statement)

    def texts(self, query: str) -> list[list[str]]:
        """The rows as text, with an empty text for NULL."""
        return [[(value or b"").decode() for value in row] for row in self.rows(query)]

    def column(self, query: str) -> list[str]:
        return [row[0] for row in self.texts(query)]


def encode(statement: str, encoding: str) -> bytes:
    try:
        return statement.encode(encoding)
    except UnicodeEncodeError as error:
        raise Refused("client", f"the statement cannot be written in {encoding}") from error


class PostgresSession(Session):
    def __init__(self, port: int, database: str) -> None:
        try:
            self._connection = psycopg.connect(
                host="127.0.0.1",
                port=port,
                user="app",
                dbname=database,
                client_encoding="UTF8",
                sslmode="disable",
                gssencmode="disable",
                autocommit=True,
            )
        except psycopg.OperationalError as error:
            raise ConnectionError(str(error)) from error

    def rows(self, statement: str) -> list[Row]:
        result = self._connection.pgconn.exec_(encode(statement, self._connection.info.encoding))
        if result.status == ExecStatus.FATAL_ERROR:
            code = result.error_field(DiagnosticField.SQLSTATE)
            if code is None:
                raise ConnectionError(result.error_message.decode(errors="replace"))
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or b""
            raise Refused(code.decode(), message.decode(errors="replace"))
        columns = range(result.nfields)
        return [tuple(result.get_value(row, column) for column in columns) for row in range(result.ntuples)]

    def close(self) -> None:
        self._connection.close()


class MysqlSession(Session):
    # Python's names for the character sets that a session may switch to.
    ENCODINGS = {"utf8mb4": "utf-8", "utf8mb3": "utf-8", "latin1": "cp1252", "gbk": "gbk", "cp850": "cp850"}
    # The driver's own errors have these numbers, and the server's have others.
    CLIENT_ERRORS = range(2000, 3000)

    def __init__(self, port: int) -> None:
        try:
            self._connection = pymysql.connect(
                host="127.0.0.1",
                port=port,
                user="app",
                charset="utf8mb4",
                use_unicode=False,
                conv={},
                ssl_disabled=True,
                autocommit=None,
            )
        except pymysql.OperationalError as error:
            raise ConnectionError(str(error)) from error

    def rows(self, statement: str) -> list[Row]:
        encoding = self._connection.encoding
        try:
            with self._connection.cursor() as cursor:
                # The driver takes bytes too, although its type hints do not say so.
                cursor.execute(encode(statement, encoding))  # type: ignore[call-overload]
                rows = list(cursor.fetchall())
        except pymysql.DatabaseError as error:
            number, message = error.args
            if number in self.CLIENT_ERRORS:
                raise ConnectionError(message) from error
            raise Refused(str(number), message) from error
        if names := re.fullmatch(r"SET NAMES (\w+)", statement):
            self._connection.encoding = self.ENCODINGS[names[1]]
        return rows

    def close(self) -> None:
        self._connection.close()
