"""A journal beside PostgreSQL's own subscription, its delay in continuous mode, and the cost of a script."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import isolation
import options
import servers
import tables
from report import spread

PARTS = ["catch-up", "delay", "script"]
TABLE = """CREATE TABLE t (id bigserial PRIMARY KEY, n integer, amount numeric(12,2), note text,
    sent timestamptz DEFAULT clock_timestamp())"""
FILL = "INSERT INTO t (n, amount, note) SELECT n, n / 100.0, md5(n::text) FROM generate_series(1, {}) n"
FOLLOW = """- { transfer: read, agent: site, from: source, table: t, mode: journal }
- { load: t, to: target, type: apply }"""
CHECKSUM = "SELECT count(*), sum(hashtextextended((id, n, amount, note, sent)::text, 0)::numeric) FROM t"
# Each transaction is half inserts, two fifths updates and a tenth deletes. It has ten times `tenth` changes.
CHANGES = f"""DO $$ DECLARE first bigint := (SELECT min(id) FROM t); BEGIN FOR k IN 0..{{count}} - 1 LOOP
    {FILL.format("5 * {tenth}")};
    UPDATE t SET n = n + 1 WHERE id >= first + {{tenth}} * ({{count}} + 4 * k)
        AND id < first + {{tenth}} * ({{count}} + 4 * k + 4);
    DELETE FROM t WHERE id >= first + {{tenth}} * k AND id < first + {{tenth}} * (k + 1);
    COMMIT; END LOOP; END $$"""
# The same script for each table.
SCRIPTS = {
    "t": "O.n = I.n + 1; O.note = I.note .. I.n",
    "lineitem": "O.l_linenumber = I.l_linenumber + 1; O.l_comment = I.l_comment .. I.l_linenumber",
}


@contextmanager
def job(binary: Path, database: servers.Postgres, steps: str) -> Iterator[servers.Fleet]:
    with tempfile.TemporaryDirectory() as name, servers.fleet(binary, database) as fleet:
        (Path(name) / "job.yaml").write_text(f"name: bench\nsteps:\n{steps}\n")
        fleet.client.call("apply", Path(name) / "job.yaml")
        yield fleet
        fleet.client.call("jobs", "delete", "bench", "--force")


def start_anew(database: servers.Postgres, rows: int, *names: str) -> None:
    for name in ["source", *names]:
        database.sql("postgres", f"DROP DATABASE IF EXISTS {name} (FORCE)", f"CREATE DATABASE {name}")
        database.sql(name, TABLE)
    database.sql("source", FILL.format(rows), "VACUUM ANALYZE")


def check(database: servers.Postgres, *names: str) -> None:
    if len({database.sql(name, CHECKSUM) for name in ["source", *names]}) != 1:
        sys.exit("the tables differ")


def report(seconds: dict[str, list[float]]) -> None:
    for tool, times in seconds.items():
        print(f"  {tool:12} {spread(times)} s")
    other, ours = map(median, seconds.values())
    print(f"  {'ratio':12} {ours / other:.2f}", flush=True)


def subscribed(database: servers.Postgres) -> float:
    """From the start of the subscription's worker, which PostgreSQL may put off, to the last row."""
    last = database.sql("source", "SELECT max(id) FROM t")
    database.sql("subscriber", "ALTER SUBSCRIPTION s ENABLE")
    wait = f"WHILE NOT EXISTS (SELECT FROM t WHERE id = {last}) LOOP PERFORM pg_sleep(0.02); COMMIT; END LOOP"
    since = """SELECT extract(epoch FROM clock_timestamp() - backend_start) FROM pg_stat_activity
        WHERE backend_type LIKE 'logical replication%worker'"""
    patience = "SET statement_timeout = '10min'"
    seconds = float(database.sql("subscriber", patience, f"DO $$ BEGIN {wait}; END $$", since))
    database.sql("subscriber", "ALTER SUBSCRIPTION s DISABLE")
    return seconds


def catch_up(binary: Path, database: servers.Postgres, transactions: int, size: int, rounds: int) -> None:
    print(f"catching up {size * transactions:,} changes, in transactions of {size}")
    changes = ["SET synchronous_commit = off", CHANGES.format(count=transactions, tenth=size // 10)]
    seconds: dict[str, list[float]] = {"subscription": [], "rowferry": []}
    for _ in range(rounds):
        start_anew(database, size * transactions, "target")
        database.sql("postgres", "CREATE DATABASE subscriber TEMPLATE source")
        slot = "SELECT pg_create_logical_replication_slot('s', 'pgoutput')"
        with job(binary, database, FOLLOW) as fleet:
            fleet.client.call("start", "bench", "--wait")
            database.sql("target", "VACUUM ANALYZE")
            database.sql("source", "CREATE PUBLICATION p FOR TABLE t", slot, *changes, "VACUUM", "CHECKPOINT")
            unstarted = "create_slot = false, copy_data = false, enabled = false"
            subscribe = f"CREATE SUBSCRIPTION s CONNECTION '{database.url('source')}' PUBLICATION p"
            database.sql("subscriber", "SET client_min_messages = error", f"{subscribe} WITH ({unstarted})")
            started = time.perf_counter()
            fleet.client.call("start", "bench", "--wait")
            seconds["rowferry"].append(time.perf_counter() - started)
            database.sql("target", "VACUUM", "CHECKPOINT")
            seconds["subscription"].append(subscribed(database))
            check(database, "target", "subscriber")
        database.sql("subscriber", "DROP SUBSCRIPTION s")
        database.sql("postgres", "DROP DATABASE subscriber (FORCE)")
    report(seconds)


def delay(binary: Path, database: servers.Postgres, duration: int) -> None:
    print(f"continuous, for {duration} s")
    start_anew(database, 1, "target")
    with job(binary, database, f"{FOLLOW}\nschedule: continuous"), tempfile.NamedTemporaryFile("w") as script:
        servers.wait_until("the snapshot", lambda: database.sql("target", "SELECT count(*) FROM t") == "1")
        print(FILL.format(1), file=script, flush=True)
        writers: list[str | Path] = [servers.POSTGRES / "pgbench", "-n", "-c8", "-R2000", f"-T{duration}"]
        subprocess.check_output([*writers, "-Mprepared", "-f", script.name, database.url("source")])
        expected = database.sql("source", CHECKSUM)
        servers.wait_until("the last batch", lambda: database.sql("target", CHECKSUM) == expected)
    waited = "extract(epoch FROM pg_xact_commit_timestamp(xmin) - sent)"
    shares = f"percentile_cont(ARRAY[0.5, 0.99, 1]) WITHIN GROUP (ORDER BY {waited})"
    count, figures = database.sql("target", f"SELECT count(*), {shares} FROM t WHERE id > 1").split("|")
    half, most, longest = map(float, figures.strip("{}").split(","))
    print(f"  {int(count) / duration:.0f} transactions a second")
    print(f"  half within {half:.2f} s, 99% within {most:.2f} s, all within {longest:.2f} s", flush=True)


def scripted(binary: Path, database: servers.Postgres, table: str, rounds: int) -> None:
    rows = int(database.sql("source", f"SELECT count(*) FROM {table}"))
    print(f"a transfer of {rows:,} rows of `{table}`")
    steps = "- {{ transfer: read, agent: site, from: source, table: {}, {} }}"
    seconds: dict[str, list[float]] = {"plain": [], "scripted": []}
    for _ in range(rounds):
        for times, keys in zip(seconds.values(), ["", f'script: "{SCRIPTS[table]}"'], strict=True):
            with job(binary, database, steps.format(table, keys)) as fleet:
                step = fleet.client.call("start", "bench", "--wait")["steps"][0]
                if step["written"] != rows:
                    sys.exit("rows are missing")
                times.append(step["seconds"])
    report(seconds)


def main() -> None:
    flags = options.parser(__doc__, PARTS, rounds=9)
    flags.add_argument(
        "--scale", type=options.size, default=1, help="a factor on rows and duration (default 1)"
    )
    arguments = flags.parse_args()
    isolation.only_loopback()
    parts = arguments.only or PARTS
    transactions, seconds, rows = (max(1, round(size * arguments.scale)) for size in [1000, 30, 1_000_000])
    with servers.postgres("wal_level=logical", "track_commit_timestamp=on") as database:
        if "catch-up" in parts:
            for size in [500, 10]:
                catch_up(arguments.rowferry, database, transactions * 500 // size, size, arguments.rounds)
        if "delay" in parts:
            delay(arguments.rowferry, database, seconds)
        if "script" in parts:
            start_anew(database, rows, "target")
            scripted(arguments.rowferry, database, "t", arguments.rounds)
            tables.fresh_source(database, "lineitem", 0.2 * arguments.scale)
            scripted(arguments.rowferry, database, "lineitem", arguments.rounds)


if __name__ == "__main__":
    main()
