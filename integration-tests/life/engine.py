"""What the campaign needs to know about a kind of server."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from random import Random

from catalog import Column, Table, read_tables
from servers import Server
from sessions import Refused, Session

# The users that rowferry connects as. Each has only the grants that the manual asks for.
FOLLOWER = "follower"
READER = "reader"
LOADER = "loader"

# The schemas of the target: for tables that rowferry makes, for those with the source's constraints, and
# for the cursors' tables.
TARGET_SCHEMAS = ("plain", "linked", "feed")


@dataclass(frozen=True)
class TwoPhase:
    """The statements of a transaction that is prepared before it ends."""

    begin: str
    prepare: list[str]
    commit: str
    rollback: str


class Engine(ABC):
    SERVER: type[Server]
    # The settings of the oracle's sessions, which fix how values are spelled.
    ORACLE_SETTINGS: list[str]
    # The settings of the application's sessions, which give up at once where they would wait for a lock.
    APPLICATION_SETTINGS: list[str]
    # The query for `read_tables`.
    COLUMNS: str
    # A query for the names of the partitions of `{schema}`.`{name}`.
    PARTITIONS: str
    # A query that gives a row if one of rowferry's sessions waits for a lock.
    WAITING: str
    # The types of new columns.
    TYPES: list[str]
    NOW: str
    VERSION: str

    def admin(self, server: Server) -> Session:
        return server.session("admin", *self.ORACLE_SETTINGS)

    def tables(self, server: Server) -> list[Table]:
        return read_tables(self.admin(server), self.COLUMNS)

    def qualified(self, schema: str, name: str) -> str:
        return f"{self.quote(schema)}.{self.quote(name)}"

    def own_rows(self, table: Table) -> str:
        """What a query reads from to get the table's rows, and not those of tables that inherit from it."""
        return self.qualified(table.schema, table.name)

    @abstractmethod
    def quote(self, name: str) -> str: ...

    @abstractmethod
    def url(self, user: str, port: int, schema: str) -> str: ...

    @abstractmethod
    def set_up(self, source: Server, target: Server, random: Random) -> str:
        """Replaces all that the servers hold with empty tables, and says which variant it chose."""

    @abstractmethod
    def grant(self, source: Server) -> None:
        """Gives rowferry's users the rights to read that the manual asks for."""

    @abstractmethod
    def two_phase(self, name: str) -> TwoPhase: ...

    @abstractmethod
    def upsert(self, table: Table, insert: str, change: str, random: Random) -> str:
        """Turns an INSERT into one that changes the row which has the key already."""

    @abstractmethod
    def retype(self, target: str, column: Column) -> str:
        """The statement that gives a target's column the type of this column of the source."""

    @abstractmethod
    def is_syntax_error(self, refusal: Refused) -> bool: ...

    def current_log(self, source: Server) -> str | None:
        """The log file that is being written, on a server whose logs are purged by hand."""
        return None

    def is_caused_by_rowferry(self, source: Server, refusal: Refused) -> bool:
        """Whether the source would have taken the statement, had rowferry never connected."""
        return False

    def try_writes(self, source: Server, tables: list[Table]) -> Refused | None:
        """Finds out, without changing a row, whether the source still takes writes."""
        return None
