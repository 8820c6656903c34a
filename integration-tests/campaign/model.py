"""What a job's source holds, and what its target must hold. It is written from the manual alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from jobs import Job

# Each row of a source carries this, so that a relay can tell when rows pass.
MARK = "note~"
FEWEST_CHANGES = 120
LARGE_ROWS = 24_000
LONG_ROW_BYTES = 4500


class Row(NamedTuple):
    id: int
    # Rises with every transaction, whose rows tie.
    stamp: int
    cents: int | None
    note: str


class Change(NamedTuple):
    before: Row | None
    after: Row | None


class Held(NamedTuple):
    """A row of a target. `tag` is `is_current` in a dimension, and `_op` in an audit trail."""

    row: Row
    tag: str = ""

    def __str__(self) -> str:
        values = [*self.row, self.tag] if self.tag else self.row
        return "|".join("NULL" if value is None else str(value) for value in values)


CURRENT, CLOSED = "1", "0"


@dataclass(frozen=True)
class Batch:
    changes: list[Change]
    is_whole: bool


def first_rows(job: Job) -> list[Held]:
    """`update` and `delete` need a target with rows. Every third key has no match."""
    keys = range(1200 if job.load in ("update", "delete") else 0)
    return [Held(Row(key, 0, -1, "old")) for key in keys if key % 3]


def loaded(job: Job, target: list[Held], batch: Batch) -> list[Held]:
    """The target after one clean load."""

    def mapped(row: Row | None) -> Row | None:
        return row._replace(cents=row.cents + 1) if job.has_map and row and row.cents is not None else row

    changes = [Change(mapped(before), mapped(after)) for before, after in batch.changes]
    rows = {after.id: after for _, after in changes if after}
    match job.load:
        case "insert" if job.sends_changes():
            return target + [held for change in changes for held in audited(change)]
        case "insert":
            return target + [Held(row) for row in rows.values()]
        case "replace":
            return [Held(row) for row in rows.values()]
        case "update":
            return [Held(rows.get(held.row.id, held.row)) for held in target]
        case "delete":
            return [held for held in target if held.row.id not in rows]
        case "scd":
            return versioned(target, changes, closes_missing=batch.is_whole and job.mode != "cursor")
        case _:
            kept = (
                {} if job.load == "apply" and batch.is_whole else {held.row.id: held.row for held in target}
            )
            for before, after in changes:
                if before:
                    del kept[before.id]
                if after:
                    kept[after.id] = after
            return [Held(row) for row in kept.values()]


def audited(change: Change) -> list[Held]:
    operations = ("UB", "UP") if all(change) else ("DL", "PT")
    return [Held(row, operation) for row, operation in zip(change, operations, strict=True) if row]


def versioned(target: list[Held], changes: list[Change], closes_missing: bool) -> list[Held]:
    closed = [held.row for held in target if held.tag == CLOSED]
    current = {held.row.id: held.row for held in target if held.tag == CURRENT}
    if closes_missing:
        closed += [current.pop(key) for key in current.keys() - {after.id for _, after in changes if after}]
    for before, after in changes:
        key = next(row.id for row in (after, before) if row)
        if key in current and current[key] != after:
            closed.append(current.pop(key))
        if after:
            current[key] = after
    return [Held(row, CLOSED) for row in closed] + [Held(row, CURRENT) for row in current.values()]


def net_changes(log: list[Change]) -> list[Change]:
    """A diff sees only how each row was at first, and how it is at last."""
    net: dict[int, Change] = {}
    for change in log:
        key = next(row.id for row in change if row)
        net[key] = Change(net.get(key, change).before, change.after)
    return [change for change in net.values() if change.before != change.after]


def difference(expected: list[Held], found: Iterable[str]) -> str:
    """Empty if the target is as expected."""
    wanted, held = Counter(map(str, expected)), Counter(found)
    sides = [("missing", wanted - held), ("surplus", held - wanted)]
    return "; ".join(f"{rows.total()} rows {side}, such as {min(rows):.50}" for side, rows in sides if rows)


class Model:
    def __init__(self, job: Job, chance: Random) -> None:
        self._job, self._chance, self._stamp, self._next_id = job, chance, 0, 0
        self._source: dict[int, Row] = {}
        self._log: list[Change] = []
        # How much of the log the job has read, if it has a position.
        self.position: int | None = None
        # Batches that are read and not yet loaded, oldest first.
        self.due: list[Batch] = []
        self.target = first_rows(job)

    def write(self) -> list[list[Change]]:
        """Changes the source, and gives the transactions that do the same to the real one."""
        if not self._source:
            transactions = [self._transact(LARGE_ROWS if self._job.is_large else 200, 0, 0)]
        else:
            transactions = [self._transact(25, 30, 8) for _ in range(3)]
        self._log += [change for changes in transactions for change in changes]
        return transactions

    def _transact(self, inserts: int, updates: int, deletes: int) -> list[Change]:
        self._stamp += 1
        old = [self._source.pop(key) for key in self._chance.sample(list(self._source), updates + deletes)]
        changes = [Change(row, None) for row in old[updates:]]
        changes += [Change(row, self._row(row.id)) for row in old[:updates]]
        changes += [Change(None, self._row(self._next_id + offset)) for offset in range(inserts)]
        self._next_id += inserts
        self._source |= {after.id: after for _, after in changes if after}
        return changes

    def _row(self, key: int) -> Row:
        cents = None if self._chance.random() < 0.1 else self._chance.randrange(-(10**15), 10**15)
        # Noise, so that a segment is several times the size of a TLS handshake.
        noise = self._chance.randbytes(LONG_ROW_BYTES if self._job.has_long_rows else 150)
        return Row(key, self._stamp, cents, f"{MARK}ü'{noise.hex()}")

    def whole_source(self) -> Batch:
        return Batch([Change(None, row) for row in self._source.values()], is_whole=True)

    def next_batch(self) -> Batch:
        """What a transfer would read now."""
        if self.position is None:
            return self.whole_source()
        unread = self._log[self.position :]
        if self._job.mode == "journal":
            return Batch(unread, is_whole=False)
        if self._job.mode == "diff":
            return Batch(net_changes(unread), is_whole=False)
        keys = {after.id for _, after in unread if after} & self._source.keys()
        return Batch([Change(None, self._source[key]) for key in keys], is_whole=False)

    def read(self) -> None:
        self.due.append(self.next_batch())
        self.position = None if self._job.mode == "extract" else len(self._log)

    def load(self) -> None:
        self.target = loaded(self._job, self.target, self.due.pop(0))

    def begin_run(self) -> None:
        """An extract has no backlog."""
        if self._job.mode == "extract":
            self.due = []

    def reset(self) -> None:
        self.position, self.due = None, []
