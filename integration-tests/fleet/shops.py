"""What the sites and the head office write. Each write is a *tick*, whose number goes into its rows."""

import csv
import os
import time
from decimal import Decimal
from pathlib import Path
from random import Random

from engines import Database, PostgresDatabase, Row

# The cursor's row with this amount breaks a rule of the warehouse, and so does a file's row with this weight.
BAD_CENTS = -1
BAD_WEIGHT = "n/a"

SHOP_TABLES = {
    "orders": "id integer PRIMARY KEY, tick integer, cents integer",
    "customers": "id integer PRIMARY KEY, tick integer, city varchar(20), visits integer",
    "sales": "id integer PRIMARY KEY, tick integer, cents integer",
    "stock": "id integer PRIMARY KEY, tick integer, pieces integer",
    "prices": "id integer PRIMARY KEY, tick integer, store varchar(40), cents integer",
}
# The sites' files have the same columns, but rowferry infers other types from their values.
FILE_STYLES = [("{}", "{}"), ("{}.25", "A-{}"), ("{}.5", "20{:02}-01-31"), ("{}", "0{}")]


class Shop:
    """The program that uses a site's database. The faults change its attributes."""

    def __init__(self, database: Database, random: Random) -> None:
        self.database = database
        self._random = random
        # These are the present names of the tables, and of the customers' column `city`.
        self.names = {table: table for table in SHOP_TABLES}
        self.city = "city"
        self.has_points = False
        self.has_wide_values = False
        self.is_open = True
        self.next_sale_is_bad = False
        self.last_id = 0
        database.run(*(f"CREATE TABLE {table} ({columns})" for table, columns in SHOP_TABLES.items()))

    def write(self, tick: int) -> None:
        if not self.is_open:
            return
        statements = []
        earlier = self.last_id
        for _ in range(2):
            self.last_id += 1
            statements += self._insertions(tick)
        if earlier > 0:
            for table, column in [("orders", "cents"), ("customers", "visits"), ("stock", "pieces")]:
                name = self.names[table]
                updated = self._random.randint(1, earlier)
                deleted = self._random.randint(1, earlier)
                statements.append(f"UPDATE {name} SET {column} = {column} + 1 WHERE id = {updated}")
                statements.append(f"DELETE FROM {name} WHERE id = {deleted}")
        self.database.commit(statements)

    def _insertions(self, tick: int) -> list[str]:
        amount = self._random.randrange(10_000)
        city = f"Town {amount}"
        visits = amount
        if self.has_wide_values:
            city += " upon the Long River"
            visits += 2**40
        rows: dict[str, dict[str, object]] = {
            "orders": {"cents": amount},
            "customers": {self.city: f"'{city}'", "visits": visits},
            "sales": {"cents": BAD_CENTS if self.next_sale_is_bad else amount},
            "stock": {"pieces": amount},
        }
        self.next_sale_is_bad = False
        if self.has_points:
            rows["customers"]["points"] = amount % 100
            rows["sales"]["points"] = amount % 10
        statements = []
        for table, row in rows.items():
            values = ", ".join(map(str, [self.last_id, tick, *row.values()]))
            statements.append(
                f"INSERT INTO {self.names[table]} (id, tick, {', '.join(row)}) VALUES ({values})"
            )
        return statements

    def rows(self, table: str) -> list[Row]:
        """The rows have the warehouse's names for their columns."""
        rows = self.database.rows(f"SELECT * FROM {self.names[table]}")
        return [{"city" if name == self.city else name: value for name, value in row.items()} for row in rows]


class Exports:
    """A site's folder of CSV files, which gets a new file in each tick."""

    def __init__(self, folder: Path, style: int, random: Random) -> None:
        self.folder = folder
        self._weight, self._code = FILE_STYLES[style % len(FILE_STYLES)]
        self._random = random
        self._last_id = 0
        self.next_row_is_bad = False
        folder.mkdir()

    def write(self, tick: int) -> None:
        lines = ["id,tick,weight,code"]
        for _ in range(2):
            self._last_id += 1
            number = self._random.randrange(10, 100)
            weight = BAD_WEIGHT if self.next_row_is_bad else self._weight.format(number)
            self.next_row_is_bad = False
            lines.append(f"{self._last_id},{tick},{weight},{self._code.format(number)}")
        self._deliver(self.folder / f"deliveries-{tick:05}.csv", "\n".join(lines) + "\n")

    def correct(self) -> None:
        for path in self.folder.glob("*.csv"):
            if BAD_WEIGHT in path.read_text():
                self._deliver(path, path.read_text().replace(BAD_WEIGHT, "1"))

    def _deliver(self, path: Path, text: str) -> None:
        draft = self.folder / ".draft"
        draft.write_text(text)
        # A run would otherwise wait two seconds to see whether the file is still being written.
        a_while_ago = time.time() - 60
        os.utime(draft, (a_while_ago, a_while_ago))
        draft.replace(path)

    def rows(self) -> list[Row]:
        """The weights have the warehouse's two decimal places."""
        rows = []
        for path in self.folder.glob("*.csv"):
            for row in csv.DictReader(path.read_text().splitlines()):
                rows.append(row | {"weight": f"{Decimal(row['weight']):.2f}"})
        return rows


class HeadOffice:
    """Sets each site's prices. Some of them change, move to another site, or go."""

    def __init__(self, database: PostgresDatabase, sites: list[str], random: Random) -> None:
        self.database = database
        self._sites = sites
        self._random = random
        self._last_id = 0
        database.run(
            f"CREATE TABLE prices ({SHOP_TABLES['prices']})", "ALTER TABLE prices REPLICA IDENTITY FULL"
        )

    def write(self, tick: int) -> None:
        earlier = self._last_id
        rows = []
        for site in self._sites:
            self._last_id += 1
            rows.append(f"({self._last_id}, {tick}, '{site}', {self._random.randrange(10_000)})")
        statements = [f"INSERT INTO prices VALUES {', '.join(rows)}"]
        if earlier > 0:
            changed, moved, deleted = (self._random.randint(1, earlier) for _ in range(3))
            statements += [
                f"UPDATE prices SET cents = cents + 1 WHERE id = {changed}",
                f"UPDATE prices SET store = '{self._random.choice(self._sites)}' WHERE id = {moved}",
                f"DELETE FROM prices WHERE id = {deleted}",
            ]
        self.database.commit(statements)
