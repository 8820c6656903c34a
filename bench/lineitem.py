"""Moves TPC-H lineitem from a remote agent into PostgreSQL, beside a psql binary COPY pipe."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import servers

TABLE = """CREATE TABLE lineitem (
    l_orderkey bigint, l_partkey bigint, l_suppkey bigint, l_linenumber integer,
    l_quantity numeric(15,2), l_extendedprice numeric(15,2), l_discount numeric(15,2), l_tax numeric(15,2),
    l_returnflag char(1), l_linestatus char(1), l_shipdate date, l_commitdate date, l_receiptdate date,
    l_shipinstruct text, l_shipmode text, l_comment text)"""
CHECKSUM = "SELECT count(*), sum(hashtextextended(l::text, 0)::numeric) FROM lineitem l"
JOB = """name: lineitem
steps:
  - { transfer: read, agent: site, from: source, table: lineitem }
  - { load: write, to: target, table: lineitem, type: insert }
"""


def prepare(database: servers.Postgres, folder: Path, scale: float) -> None:
    generator = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.check_call(
        [generator, "csv", "-q", "-s", str(scale), "--tables=lineitem", f"--output-dir={folder}"]
    )
    for name in ["source", "target"]:
        database.sql("postgres", f"CREATE DATABASE {name}")
        database.sql(name, TABLE)
    with (folder / "lineitem.csv").open() as rows:
        subprocess.check_call(database.command("source", "COPY lineitem FROM STDIN CSV HEADER"), stdin=rows)
    database.sql("source", "VACUUM FREEZE ANALYZE lineitem")
    # Otherwise it would analyse one tool's rows in the other's time.
    database.sql("target", "ALTER TABLE lineitem SET (autovacuum_enabled = off)")


def pipe(database: servers.Postgres) -> None:
    read = database.command("source", "COPY lineitem TO STDOUT (FORMAT binary)")
    with subprocess.Popen(read, stdout=subprocess.PIPE) as reader:
        subprocess.check_call(
            database.command("target", "COPY lineitem FROM STDIN (FORMAT binary)"), stdin=reader.stdout
        )


def timed(database: servers.Postgres, expected: str, move: Callable[[], object]) -> float:
    """The seconds that `move` takes to fill the emptied target, which must then equal the source."""
    database.sql("target", "TRUNCATE lineitem")
    database.sql("target", "CHECKPOINT")
    started = time.perf_counter()
    move()
    seconds = time.perf_counter() - started
    if database.sql("target", CHECKSUM) != expected:
        sys.exit("the target differs from the source")
    return seconds


def report(pipes: list[float], runs: list[float], fleet: servers.Fleet) -> None:
    for tool, seconds in [("psql pipe", pipes), ("rowferry", runs)]:
        print(f"{tool:12} median {median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")
    print(f"{'ratio':12} {median(runs) / median(pipes):.2f}")
    receipts = [fleet.client.call("runs", "show", run["run"]) for run in fleet.client.call("runs", "list")]
    for index, step in enumerate(["transfer", "load"]):
        print(f"{step:12} median {median(each['steps'][index]['seconds'] for each in receipts):.2f} s")
    print(f"{'wire':12} {receipts[0]['steps'][0]['wire_bytes'] / 1e6:.1f} MB")
    for role, process in [("agent", fleet.agent), ("coordinator", fleet.coordinator)]:
        print(
            f"{role:12} peak {process.peak_mib():.0f} MiB, {process.cpu_seconds() / len(runs):.2f} CPU s a run"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rowferry", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--scale", type=float, default=0.2, help="the TPC-H scale factor (default 0.2)")
    parser.add_argument("--rounds", type=int, default=5, help="how often each tool runs, in turn (default 5)")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, servers.postgres() as database:
        folder = Path(name)
        prepare(database, folder, arguments.scale)
        expected = database.sql("source", CHECKSUM)
        with servers.fleet(
            arguments.rowferry, folder, database.url("source"), database.url("target")
        ) as fleet:
            (folder / "job.yaml").write_text(JOB)
            fleet.client.call("apply", folder / "job.yaml")
            pipes, runs = [], []
            for _ in range(arguments.rounds):
                pipes.append(timed(database, expected, lambda: pipe(database)))
                runs.append(
                    timed(database, expected, lambda: fleet.client.call("start", "lineitem", "--wait"))
                )
            rows, version = int(expected.split("|")[0]), database.sql("target", "SHOW server_version")
            print(f"{rows:,} rows; PostgreSQL {version}")
            report(pipes, runs, fleet)


if __name__ == "__main__":
    main()
