"""Random DML for whatever columns a table has now. Keys come from a small range, so they are often reused."""

from collections.abc import Callable

import values
from catalog import FEED, Column, Table
from world import NotNow, World

IDS = range(1, 75)
# Tables stay small, so that runs and comparisons are quick.
MOST_ROWS = 24
# Keys that only a binary collation tells apart.
CODES = ["ab", "aB", "Ab", "äb"]
# The application's own session, and those whose transactions stay open.
SESSIONS = 3


class Writer:
    """Writes to one table through one session."""

    def __init__(self, world: World, table: Table, session_number: int = 0) -> None:
        self._world = world
        self._table = table
        self._session_number = session_number
        self._random = world.random
        self._name = world.spell(table)

    def _run(self, statement: str) -> None:
        self._world.run(statement, self._session_number)

    def _ids(self, name: str | None = None) -> list[int]:
        query = f"SELECT DISTINCT id FROM {name or self._name} ORDER BY id"
        return [int(text) for text in self._world.session(self._session_number).column(query)]

    def _used_ids(self, count: int = 1) -> list[int]:
        ids = self._ids()
        if len(ids) < count:
            raise NotNow
        return self._random.sample(ids, count)

    def _free_ids(self, count: int = 1) -> list[int]:
        used = self._ids()
        free = [number for number in IDS if number not in used]
        if len(free) < count:
            raise NotNow
        return self._random.sample(free, count)

    def _value(self, column: Column, row_id: int) -> str:
        if column.name == "id":
            return str(row_id)
        if column.name == "code":
            return f"'{self._random.choice(CODES)}{row_id // 3}'"
        if column.name == "tenant":
            return str(self._random.randint(1, 3))
        if column.name == "pos":
            return str(self._random.randrange(1_000_000))
        if column.name.endswith("_id"):
            parents = self._ids(f"shop.{column.name.removesuffix('_id')}")
            if not parents or (column.is_nullable and self._random.random() < 0.3):
                return "NULL"
            return str(self._random.choice(parents))
        return values.value(column, self._random)

    def _insert_statement(self, columns: list[Column], ids: list[int]) -> str:
        rows = [f"({', '.join(self._value(column, number) for column in columns)})" for number in ids]
        names = ", ".join(column.name for column in columns)
        return f"INSERT INTO {self._name} ({names}) VALUES {', '.join(rows)}"

    def _assignments(self) -> str:
        references = [column for column in self._table.columns if column.name.endswith("_id")]
        columns = self._table.plain_columns + references
        if not columns:
            raise NotNow
        chosen = self._random.sample(columns, min(len(columns), self._random.randint(1, 2)))
        return ", ".join(f"{column.name} = {self._value(column, 0)}" for column in chosen)

    def _some_rows(self) -> str:
        [first] = self._used_ids()
        return self._random.choice([f"id = {first}", f"id BETWEEN {first} AND {first + 8}"])

    def insert(self) -> None:
        if len(self._ids()) > MOST_ROWS:
            self.delete()
            return
        ids = self._free_ids(self._random.randint(1, 4))
        if self._table.has("tenant") and self._ids():
            # Under a key of two columns, another tenant may have the same id.
            ids[0] = self._used_ids()[0]
        self._run(self._insert_statement(self._table.writable_columns, ids))

    def update(self) -> None:
        self._run(f"UPDATE {self._name} SET {self._assignments()} WHERE {self._some_rows()}")

    def delete(self) -> None:
        self._run(f"DELETE FROM {self._name} WHERE {self._some_rows()}")

    def upsert(self) -> None:
        insert = self._insert_statement(self._table.writable_columns, self._used_ids() + self._free_ids())
        self._run(self._world.engine.upsert(self._table, insert, self._assignments(), self._random))

    def change_key(self) -> None:
        [old] = self._used_ids()
        [new] = self._free_ids()
        code = f", code = '{self._random.choice(CODES)}{old // 3}'" if self._table.has("code") else ""
        self._run(f"UPDATE {self._name} SET id = {new}{code} WHERE id = {old}")

    def swap_keys(self) -> None:
        first, second = self._used_ids(2)
        [spare] = self._free_ids()
        for old, new in ((first, spare), (second, first), (spare, second)):
            self._run(f"UPDATE {self._name} SET id = {new} WHERE id = {old}")

    def swap_unique_values(self) -> None:
        if not self._table.has("pos"):
            raise NotNow
        query = f"SELECT pos FROM {self._name} WHERE pos >= 0 ORDER BY pos"
        taken = self._world.session(self._session_number).column(query)
        if len(taken) < 2:
            raise NotNow
        first, second = self._random.sample(taken, 2)
        for old, new in ((first, "-1"), (second, first), ("-1", second)):
            self._run(f"UPDATE {self._name} SET pos = {new} WHERE pos = {old}")

    def delete_and_insert(self) -> None:
        ids = self._used_ids()
        self._run(f"DELETE FROM {self._name} WHERE id = {ids[0]}")
        self._run(self._insert_statement(self._table.writable_columns, ids))

    def write_large_value(self) -> None:
        columns = [column for column in self._table.plain_columns if values.is_long_text(column.type)]
        if not columns:
            raise NotNow
        change = f"{self._random.choice(columns).name} = {values.large_text(self._random)}"
        self._run(f"UPDATE {self._name} SET {change} WHERE id = {self._used_ids()[0]}")

    def append(self) -> None:
        """Adds rows to a cursor's table, whose defaults give the cursor's column its value."""
        self._run(self._insert_statement(self._table.plain_columns, [0] * self._random.randint(1, 3)))

    def revise(self) -> None:
        """Changes a row of a cursor's table, and moves its time of change."""
        if self._table.name != "account":
            raise NotNow
        # Each session has rows of its own, so that none waits for another.
        own = [number for number in self._ids() if number % SESSIONS == self._session_number]
        if not own:
            raise NotNow
        changes = f"{self._assignments()}, changed_at = {self._world.engine.NOW}"
        self._run(f"UPDATE {self._name} SET {changes} WHERE id = {self._random.choice(own)}")

    def write_anything(self) -> None:
        """One write of a random kind, among those that the table's job can follow."""
        writes: list[Callable[[], None]]
        if self._table.schema == FEED:
            writes = [self.append, self.revise]
        else:
            writes = [
                self.insert,
                self.insert,
                self.update,
                self.update,
                self.update,
                self.delete,
                self.upsert,
            ]
            writes += [self.change_key, self.swap_keys, self.swap_unique_values, self.delete_and_insert]
        try:
            self._random.choice(writes)()
        except NotNow:
            writes[0]()
