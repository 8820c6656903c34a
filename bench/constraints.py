"""What bad rows, a busy key and a large dimension cost rowferry and the server together."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import engines
import isolation
import meter
import options
import servers
from engines import Engine
from report import Figure, spread, summary, table

ENGINES = ["postgres", "mysql", "sqlite"]
ROWS = 100_000
# One row in so many is bad.
EVERY = 20
UPDATES = 20_000
LARGE_DIMENSION = 500_000
REST_SECONDS = 1.5

GOOD_VALUES = "{id},1,1"
# For each constraint: its clause in the table, and the values of `u`, `n` and `parent` that break it.
CONSTRAINTS = {
    "check": ("n int CHECK (n > 0)", "{id},-1,1"),
    "unique": ("n int, UNIQUE (u)", "1,1,1"),
    "foreign key": ("n int, FOREIGN KEY (parent) REFERENCES parents (id)", "{id},1,2"),
    "not null": ("n int NOT NULL", "{id},,1"),
}


def await_rest(server: servers.Process) -> None:
    """InnoDB purges old rows for a while after a large change, which must not count against the next run."""
    while True:
        before = server.cpu_seconds()
        time.sleep(REST_SECONDS)
        if server.cpu_seconds() - before < 0.02 * REST_SECONDS:
            return


@dataclass
class Desk:
    """A folder in which `rowferry run` has the connections `source`, `files` and `target`."""

    binary: Path
    folder: Path
    database: servers.Postgres
    engine: Engine

    def run(self, *steps: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        """Gives the CPU seconds of the run, and the receipt of its last step."""
        (self.folder / "job.yaml").write_text(json.dumps({"name": "bench", "steps": steps}))
        if self.engine.server:
            await_rest(self.engine.server)
        command: meter.Command = ["env", "-C", self.folder, self.binary, "run", "job.yaml", "--json"]
        cost = meter.measure(
            command, self.database, {"server": self.engine.server} if self.engine.server else {}
        )
        return cost.cpu + cost.postgres_cpu, json.loads(cost.output)["steps"][-1]

    def load_csv(self, text: str, **keys: Any) -> tuple[float, dict[str, Any]]:
        (self.folder / "in.csv").write_text(text)
        read = {"transfer": "read", "from": "files", "files": "in.csv"}
        return self.run(read, {"load": "t", "to": "target", **keys})


@contextmanager
def desk(binary: Path, database: servers.Postgres, engine: Engine) -> Iterator[Desk]:
    with tempfile.TemporaryDirectory() as name:
        connections = {
            "source": {"url": database.url("source"), "journal": True},
            "files": {"url": name},
            "target": {"url": engine.url, "writable": True},
        }
        Path(name, "connections.yaml").write_text(json.dumps(connections))
        engine.sql("DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS _rowferry_loads")
        yield Desk(binary, Path(name), database, engine)


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        sys.exit(f"{what}: {found}, not {expected}")


def csv(values_of_some: str) -> str:
    lines = ["id,u,n,parent,note\n"]
    for number in range(1, ROWS + 1):
        values = values_of_some if number % EVERY == 0 else GOOD_VALUES
        lines.append(f"{number},{values.format(id=number)},note {number}\n")
    return "".join(lines)


def rejects(at: Desk, rounds: int) -> list[Figure]:
    at.engine.sql("CREATE TABLE parents (id int PRIMARY KEY); INSERT INTO parents VALUES (1)")
    rows, worst = [], 0.0
    for name, (clause, bad_values) in CONSTRAINTS.items():
        for load_type in ["insert", "upsert"]:
            costs: dict[int, list[float]] = {0: [], ROWS // EVERY: []}
            for bad_rows in [*costs] * rounds:
                at.engine.sql(
                    "DROP TABLE IF EXISTS t;"
                    f"CREATE TABLE t (id int PRIMARY KEY, u int, parent int, note varchar(20), {clause})"
                )
                text = csv(bad_values if bad_rows else GOOD_VALUES)
                cpu, receipt = at.load_csv(text, type=load_type, on_error={"reject": ROWS})
                expect("rejected rows", receipt["rejected"], bad_rows)
                expect("loaded rows", at.engine.sql("SELECT count(*) FROM t"), str(ROWS - bad_rows))
                costs[bad_rows].append(cpu)
            clean, dirty = costs.values()
            ratio = median(dirty) / median(clean)
            worst = max(worst, ratio)
            rows.append([name, load_type, spread(clean), spread(dirty), f"{ratio:.1f}"])
    header = ["constraint", "load", "no bad rows", f"{ROWS // EVERY:,} bad rows", "times"]
    table(f"{ROWS:,} rows into {at.engine.name}, in CPU seconds:", header, rows)
    return [Figure(f"{at.engine.name}: the worst cost of bad rows", worst, " times", 1)]


def busy_key(at: Desk, rounds: int) -> list[Figure]:
    """The same number of commits, all for one row or each for another."""
    source = at.database
    source.sql("source", "DROP TABLE IF EXISTS t", "CREATE TABLE t (id int PRIMARY KEY, n int)")
    source.sql("source", f"INSERT INTO t SELECT generate_series(1, {UPDATES}), 0")
    steps: list[dict[str, Any]] = [
        {"transfer": "read", "from": "source", "table": "t", "mode": "journal"},
        {"load": "t", "to": "target", "type": "scd", "scd": {"version": "v"}},
    ]
    at.run(*steps)
    costs: dict[str, list[float]] = {"i": [], "1": []}
    for row in [*costs] * rounds:
        updates = f"FOR i IN 1..{UPDATES} LOOP UPDATE t SET n = n + 1 WHERE id = {row}; COMMIT; END LOOP"
        source.sql("source", "SET synchronous_commit = off", f"DO $$ BEGIN {updates}; END $$", "CHECKPOINT")
        cpu, receipt = at.run(*steps)
        expect("new versions", receipt["updated"], UPDATES)
        costs[row].append(cpu)
    versions = str(1 + rounds * (UPDATES + 1))
    expect("versions", at.engine.sql("SELECT count(*), max(v) FROM t WHERE id = 1"), f"{versions}|{versions}")
    source.sql("source", "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    many, one = costs.values()
    header = [f"{UPDATES:,} rows once each", f"one row {UPDATES:,} times"]
    table(
        f"Updates into a dimension in {at.engine.name}, in CPU seconds:",
        header,
        [[spread(many), spread(one)]],
    )
    ratio = median(one) / median(many)
    return [Figure(f"{at.engine.name}: the cost of one busy key", ratio, " times", 1)]


def large_dimension(at: Desk, rounds: int) -> list[Figure]:
    """One changed row and one new row, into a dimension with few versions and into one with many."""
    keys = {"type": "scd", "key": ["id"], "scd": {"surrogate_key": "sk"}}
    rows, medians = [], []
    for size in [10, LARGE_DIMENSION]:
        at.engine.sql("DROP TABLE IF EXISTS t")
        # Half of the versions are closed.
        for value in ["old", "current"]:
            at.load_csv("id,v\n" + "".join(f"{id},{value}\n" for id in range(size // 2)), **keys)
        changed = [at.load_csv(f"id,v\n1,change {number}\n", **keys)[0] for number in range(rounds)]
        added = [at.load_csv(f"id,v\n{size + number},new\n", **keys)[0] for number in range(rounds)]
        expect("the last surrogate key", at.engine.sql("SELECT max(sk) FROM t"), str(size + 2 * rounds))
        rows.append([f"{size:,}", spread(changed), spread(added)])
        medians.append(max(median(changed), median(added)))
    header = ["versions", "a changed row", "a new row"]
    table(f"One row into a dimension with a surrogate key in {at.engine.name}, in CPU seconds:", header, rows)
    ratio = medians[1] / medians[0]
    return [Figure(f"{at.engine.name}: one row into a large dimension", ratio, " times", 1)]


PARTS = {"rejects": rejects, "busy-key": busy_key, "large-dimension": large_dimension}


def main() -> None:
    flags = options.parser(__doc__, PARTS, rounds=1)
    flags.add_argument("--engine", choices=ENGINES, action="append", help="repeatable (default: all)")
    arguments = flags.parse_args()
    isolation.only_loopback()
    figures = []
    # A vacuum in the background would count as the cost of whichever run it met.
    with servers.postgres("wal_level=logical", "autovacuum=off") as database:
        database.sql("postgres", "CREATE DATABASE source")
        for name in arguments.engine or ENGINES:
            with ExitStack() as stack:
                if name == "postgres":
                    engine = engines.postgres(database)
                else:
                    engine = stack.enter_context(engines.mysql() if name == "mysql" else engines.sqlite())
                for part in arguments.only or PARTS:
                    with desk(arguments.rowferry, database, engine) as at:
                        figures += PARTS[part](at, arguments.rounds)
    summary(figures)


if __name__ == "__main__":
    main()
