"""The servers during one era, with the record of what has been done to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from random import Random

from catalog import SHOP, Table
from engine import Engine
from findings import Fault, Finding
from servers import Server
from sessions import Refused, Session


class Group(Enum):
    WRITE = "writes"
    TRANSACTION = "transactions that stay open"
    SCHEMA = "changes of the schema and of rights"
    SETTING = "settings"
    MAINTENANCE = "routine maintenance"
    ACCIDENT = "crashes, restores and lost logs"


class NotNow(Exception):
    """The event does not fit the tables as they are. It has changed nothing."""


@dataclass(frozen=True)
class Kind:
    """A kind of event. It is played on a table that `suits` it, even if it concerns the whole server."""

    name: str
    group: Group
    suits: Callable[[Table], bool]
    play: Callable[["World", Table], None]
    weight: float = 1
    is_server_wide: bool = False


@dataclass
class Event:
    kind: Kind
    table: Table
    # The statements and other actions, as they are shown with a finding.
    lines: list[str] = field(default_factory=list)


@dataclass
class Sequel:
    """The second half of an event, such as attaching a partition again. Runs may come in between."""

    kind: Kind
    table: Table
    play: Callable[[], None]
    due_round: int


@dataclass
class Transaction:
    """A transaction that stays open, or prepared, in a session of its own."""

    session_number: int
    table: Table
    commit: str
    rollback: str
    is_prepared: bool


class World:
    def __init__(self, engine: Engine, source: Server, target: Server, random: Random) -> None:
        self.engine = engine
        self.source = source
        self.target = target
        self.random = random
        self.round = 0
        self.events: list[Event] = []
        self.sequels: list[Sequel] = []
        self.transactions: list[Transaction] = []
        # The binary log that the source was writing when the journals last began a run that succeeded.
        self.oldest_needed_log: str | None = None
        self._tables: list[Table] | None = None
        self._names = 0

    @property
    def tables(self) -> list[Table]:
        if self._tables is None:
            self._tables = self.engine.tables(self.source)
        return self._tables

    def forget_tables(self) -> None:
        self._tables = None

    def find(self, schema: str, name: str) -> Table:
        for table in self.tables:
            if table.schema == schema and table.name == name:
                return table
        raise NotNow

    def is_locked(self, table: Table) -> bool:
        """Whether an open transaction has written to the table, or through a cascade may have."""
        for transaction in self.transactions:
            other = transaction.table
            if other.name == table.name or (other.is_linked and table.is_linked):
                return True
        return False

    def new_name(self) -> str:
        self._names += 1
        return f"n{self._names}"

    def spell(self, table: Table) -> str:
        """One of the ways in which an application may write the table's name."""
        if self.random.random() < 0.3:
            return self.engine.qualified(table.schema, table.name)
        if table.schema == SHOP and self.random.random() < 0.7:
            return table.name
        return f"{table.schema}.{table.name}"

    def session(self, number: int = 0) -> Session:
        return self.source.session(f"application {number}", *self.engine.APPLICATION_SETTINGS)

    def record(self, line: str) -> None:
        self.events[-1].lines.append(line)

    def run(self, statement: str, session_number: int = 0) -> None:
        label = f"/* session {session_number} */ " if session_number else ""
        self._run(self.session(session_number), label, statement)

    def run_on_target(self, statement: str) -> None:
        self._run(self.engine.admin(self.target), "/* target */ ", statement)

    def _run(self, session: Session, label: str, statement: str) -> None:
        try:
            session.run(statement)
        except Refused as refusal:
            self.record(f"-- refused ({refusal}): {label}{statement}")
            if self.engine.is_syntax_error(refusal):
                raise ValueError(f"the campaign wrote bad SQL: {statement}") from refusal
            if self.engine.is_caused_by_rowferry(self.source, refusal):
                raise Finding(Fault.SOURCE_HARMED, refusal.message) from refusal
            raise
        self.record(f"{label}{statement};")

    def later(self, play: Callable[[], None], least_rounds: int = 0) -> None:
        """Plans the second half of the event that is being played."""
        event = self.events[-1]
        due_round = self.round + least_rounds + self.random.choice([0, 1, 1, 2])
        self.sequels.append(Sequel(event.kind, event.table, play, due_round))
