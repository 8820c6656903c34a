"""Compares a target with its source, as the servers themselves spell their values."""

import re
from collections import Counter

from catalog import Table
from flows import Flow
from servers import Server
from sessions import Row
from world import World

# For each transfer, changes of its target that the oracle must notice.
TAMPERINGS = {
    "plain": [
        "DELETE FROM plain.line WHERE id IN (SELECT id FROM (SELECT min(id) AS id FROM plain.line) lowest)",
        "INSERT INTO plain.sale (id) VALUES (99)",
        "UPDATE plain.online SET body = CASE WHEN body IS NULL THEN '' END",
    ],
    "linked": ["UPDATE linked.customer SET name = concat(left(name, 39), ' ')"],
    "visit": ["INSERT INTO feed.visit (id) VALUES (9999)"],
    "account": ["UPDATE feed.account SET changed_at = changed_at + INTERVAL '1' SECOND"],
    "reading": ["INSERT INTO feed.reading SELECT * FROM feed.reading LIMIT 1"],
}


def without_padding(value: bytes | None) -> bytes | None:
    """Drops the zeros that a number or a time has only because of its column's scale."""
    if value is None or not re.fullmatch(rb"(-?(0|[1-9]\d*)|[\d :-]+:\d\d)\.\d+", value):
        return value
    return value.rstrip(b"0").removesuffix(b".")


def show(names: list[str], row: Row) -> str:
    texts = ["NULL" if value is None else repr(value[:40].decode(errors="replace")) for value in row]
    return ", ".join(f"{name}={text}" for name, text in zip(names, texts, strict=True))


class Oracle:
    def __init__(self, world: World) -> None:
        self._world = world
        self._engine = world.engine
        # For each cursor's table, the most copies that the source has ever had of each row's identity.
        self._ever_seen: dict[str, Counter[Row]] = {}
        # The unlogged tables that a receipt has named, and so has not left out in silence.
        self._named_unlogged: set[str] = set()

    def hear(self, notes: list[str]) -> None:
        unlogged = {table.name for table in self._world.tables if not table.is_logged}
        named = {name for name in unlogged if any(re.search(rf"\b{name}\b", note) for note in notes)}
        self._named_unlogged = (self._named_unlogged & unlogged) | named

    def differences(self, flows: list[Flow]) -> list[str]:
        targets = {(table.schema, table.name): table for table in self._engine.tables(self._world.target)}
        found = []
        for flow in flows:
            for table in self._world.tables:
                if not flow.copies(table) or (table.name in self._named_unlogged and not flow.is_cursor):
                    continue
                if difference := self._compare(flow, table, targets.get((flow.target_schema, table.name))):
                    found.append(f"{flow.target_schema}.{table.name} {difference}")
        return found

    def _read(self, server: Server, table: Table, names: list[str]) -> list[Row]:
        columns = ", ".join(map(self._engine.quote, names))
        return self._engine.admin(server).rows(f"SELECT {columns} FROM {self._engine.own_rows(table)}")

    def _compare(self, flow: Flow, source: Table, target: Table | None) -> str | None:
        if target is None:
            return "does not exist"
        # A column that the source has dropped stays in the target, and means nothing any more.
        names = [column.name for column in source.columns]
        if lacking := [name for name in names if not target.has(name)]:
            return f"lacks the column {lacking[0]}"
        source_rows = self._read(self._world.source, source, names)
        target_rows = self._read(self._world.target, target, names)

        target_types = {column.name: column.type for column in target.columns}
        retyped = [column.type != target_types[column.name] for column in source.columns]

        def comparable(rows: list[Row]) -> Counter[Row]:
            return Counter(
                tuple(
                    without_padding(value) if loose else value
                    for value, loose in zip(row, retyped, strict=True)
                )
                for row in rows
            )

        wanted = comparable(source_rows)
        present = comparable(target_rows)
        missing = wanted - present
        extra = present - wanted
        if flow.is_cursor:
            extra = self._without_deleted(source, names, wanted, extra)
        if not missing and not extra:
            return None
        lines = [f"lacks {missing.total()} rows and has {extra.total()} that the source has not"]
        lines += [f"      source only: {show(names, row)}" for row in list(missing)[:3]]
        lines += [f"      target only: {show(names, row)}" for row in list(extra)[:3]]
        return "\n".join(lines)

    def _without_deleted(
        self, table: Table, names: list[str], wanted: Counter[Row], extra: Counter[Row]
    ) -> Counter[Row]:
        """A cursor never sees a delete, so its target keeps rows that a truncate or a restore has taken."""
        place = names.index("id" if table.has("id") else "changed_at")
        now: Counter[Row] = Counter((row[place],) for row in wanted.elements())
        ever = self._ever_seen.get(table.name, Counter()) | now
        self._ever_seen[table.name] = ever
        deleted = ever - now
        unexplained: Counter[Row] = Counter()
        for row in extra.elements():
            if deleted[(row[place],)] > 0:
                deleted[(row[place],)] -= 1
            else:
                unexplained[row] += 1
        return unexplained

    def check_itself(self, flows: list[Flow]) -> int:
        """Tampers with the targets, which must be equal, and gives the number of changes that it found."""
        session = self._engine.admin(self._world.target)
        for flow in flows:
            for statement in TAMPERINGS[flow.name]:
                session.run("BEGIN", statement)
                is_found = bool(self.differences([flow]))
                session.run("ROLLBACK")
                if not is_found:
                    raise AssertionError(f"the oracle has not noticed this change of a target: {statement}")
        return sum(len(TAMPERINGS[flow.name]) for flow in flows)
