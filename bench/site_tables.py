"""A table that every site of a fleet has, the job that gathers it, and the check of what has arrived."""

import random
import sqlite3
import sys
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

import many_agents
import servers

COLUMNS = "id integer PRIMARY KEY, cents integer, note text"
SUMS = "count(*), count(DISTINCT id), sum(CAST(id AS bigint) * cents), sum(length(note))"


class SiteTable(ABC):
    """The table at the sites, its job and its target all have the same name."""

    def __init__(self, fleet: many_agents.Fleet, stem: str) -> None:
        self.fleet = fleet
        self.name = many_agents.new_name(stem)
        self.rows_per_site = 0

    @abstractmethod
    def add_rows(self, count: int) -> None:
        """Adds this many rows at every site, and creates the table first if it is missing."""

    @abstractmethod
    def source_sums(self) -> list[str]:
        """Gives a line for each site, with its name and its `SUMS`."""

    @abstractmethod
    def apply_job(self, missing: str, **settings: Any) -> None: ...

    def apply_steps(self, read: dict[str, Any], load_type: str, settings: dict[str, Any]) -> None:
        transfer = {"transfer": "read", "agent": many_agents.PATTERN, "table": self.name}
        load = {"load": self.name, "to": "warehouse", "type": load_type}
        self.fleet.client.apply(self.name, transfer | read, load, **settings)

    def delete_job(self) -> None:
        self.fleet.client.call("jobs", "delete", self.name)

    def count_loaded(self) -> int:
        warehouse = self.fleet.warehouse
        if not warehouse.sql("postgres", f"SELECT to_regclass('{self.name}')"):
            return 0
        return int(warehouse.sql("postgres", f"SELECT count(*) FROM {self.name}"))

    def wait_until_loaded(self) -> None:
        rows = self.rows_per_site * len(self.fleet.agents)
        what = f"the {rows:,} rows of {self.name}"
        servers.wait_until(what, lambda: self.count_loaded() >= rows, seconds=180, pause=0.25)
        self.check_target()

    def check_target(self) -> None:
        found = self.fleet.warehouse.sql("postgres", f"SELECT _agent, {SUMS} FROM {self.name} GROUP BY 1")
        if sorted(found.splitlines()) != sorted(self.source_sums()):
            sys.exit(f"the target {self.name} has other rows than the sites")


class CursorTable(SiteTable):
    """Each site has rows of its own in its SQLite file, and a cursor reads them."""

    def add_rows(self, count: int) -> None:
        ids = range(self.rows_per_site + 1, self.rows_per_site + count + 1)
        for site in self.fleet.agents:
            rows = [(row, random.randrange(100_000), random.randbytes(16).hex()) for row in ids]
            with closing(sqlite3.connect(self.fleet.shop(site), timeout=30)) as shop:
                shop.execute("PRAGMA synchronous = off")
                shop.execute(f"CREATE TABLE IF NOT EXISTS {self.name} ({COLUMNS})")
                shop.executemany(f"INSERT INTO {self.name} VALUES (?, ?, ?)", rows)
                shop.commit()
        self.rows_per_site += count

    def source_sums(self) -> list[str]:
        lines = []
        for site in self.fleet.agents:
            with closing(sqlite3.connect(self.fleet.shop(site), timeout=30)) as shop:
                sums = shop.execute(f"SELECT {SUMS} FROM {self.name}").fetchone()
            lines.append("|".join([site, *map(str, sums)]))
        return lines

    def apply_job(self, missing: str, **settings: Any) -> None:
        self.apply_steps({"from": "shop", "cursor": "id", "missing": missing}, "insert", settings)


class JournalTable(SiteTable):
    """All sites follow one PostgreSQL table, each with a replication slot of its own.

    A server for each site would not fit on one machine, and the coordinator cannot tell the difference.
    """

    def add_rows(self, count: int) -> None:
        ids = f"generate_series({self.rows_per_site + 1}, {self.rows_per_site + count}) id"
        self.fleet.source.sql(
            "postgres",
            f"CREATE TABLE IF NOT EXISTS {self.name} ({COLUMNS})",
            f"INSERT INTO {self.name} SELECT id, random() * 100000, md5(id::text) FROM {ids}",
        )
        self.rows_per_site += count

    def source_sums(self) -> list[str]:
        sums = self.fleet.source.sql("postgres", f"SELECT {SUMS} FROM {self.name}")
        return [f"{site}|{sums}" for site in self.fleet.agents]

    def apply_job(self, missing: str, **settings: Any) -> None:
        self.apply_steps({"from": "pos", "mode": "journal", "missing": missing}, "apply", settings)
