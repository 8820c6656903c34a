"""Time and peak memory as work grows: a large file, many tables, many rows, and a join that must spill."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import drivers
import isolation
import meter
import options
import servers
import tables
from report import Figure, spread, summary, table
from workloads import WORKLOADS

BLOCK = 100_000
PARTS = ["file", "tables", "rows", "join"]
# Each line with the next of its order. Both sides are wide, so that neither fits in memory.
JOINED = ", ".join(f"{side}.{name} AS {side}_{name}" for side in "ab" for name in tables.COLUMNS["lineitem"])
JOIN = f"""SELECT {JOINED} FROM lineitem a JOIN lineitem b
    ON a.l_orderkey = b.l_orderkey AND a.l_linenumber + 1 = b.l_linenumber"""


def measure(what: str, command: list[str | Path]) -> None:
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{what} failed")
    print(
        f"{what:24} {time.perf_counter() - started:6.1f} s, peak {usage.ru_maxrss / 1024:.0f} MiB", flush=True
    )


def large_file(binary: Path, folder: Path, gigabytes: float) -> None:
    source, target = folder / "large.csv", folder / f"{gigabytes}.parquet"
    line = (
        '{0},{1}.{2:02},2024-{3:02}-{4:02},"Order {0}, placed by customer {5:x} at the branch in town {1}"\n'
    )
    rows = (line.format(n, n % 9973, n % 100, n % 12 + 1, n % 28 + 1, n * 2654435761) for n in range(BLOCK))
    block = "".join(rows).encode()
    blocks = max(1, round(gigabytes * 1e9 / len(block)))
    with source.open("wb") as file:
        file.write(b"id,amount,day,note\n")
        file.writelines([block] * blocks)
    measure(
        f"{source.stat().st_size / 1e9:.1f} GB of CSV",
        [binary, "copy", source, target, "--to-option", "repack=false"],
    )
    source.unlink()
    # In a process of its own: a child's peak starts at the size of its parent.
    total = "import sys, pyarrow.parquet as p, pyarrow.compute as c\n"
    total += "print(c.sum(p.read_table(sys.argv[1], columns=['id'])[0]))"
    if int(subprocess.check_output([sys.executable, "-c", total, target])) != blocks * sum(range(BLOCK)):
        sys.exit("the Parquet file has other rows")


def many_tables(binary: Path, database: servers.Postgres, count: int) -> None:
    source, target = f"source_{count}", f"target_{count}"
    database.sql("postgres", f"CREATE DATABASE {source}", f"CREATE DATABASE {target}")
    for number in range(count):
        rows = f"SELECT n AS id, md5((n + {number})::text) AS note FROM generate_series(1, 10000) n"
        database.sql(
            source, f"CREATE TABLE t{number} AS {rows}", f"ALTER TABLE t{number} ADD PRIMARY KEY (id)"
        )
    measure(f"{count} tables", [binary, "copy", database.url(source), database.url(target), "--tables", "*"])
    sums = [f"SELECT count(*), sum(hashtext(t::text)) FROM t{number} t" for number in range(count)]
    if database.sql(source, *sums) != database.sql(target, *sums):
        sys.exit("the tables differ")


def peaks(costs: list[meter.Cost]) -> list[float]:
    return [max(cost.service_peak_mib[name] for cost in costs) for name in ["agent", "coordinator"]]


def many_rows(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    rows, medians = [], []
    for size in [scale, 10 * scale]:
        expected, costs = tables.fresh_source(database, "lineitem", size), []
        with servers.fleet(binary, database) as fleet:
            fleet.client.apply("bench", *drivers.rowferry_steps(WORKLOADS["insert"]))
            for _ in range(rounds):
                tables.empty_target(database, tables.create("lineitem"))
                start = fleet.client.command("start", "bench", "--wait")
                costs.append(meter.measure(start, database, fleet.services()))
                tables.verify("rowferry", database, "TABLE lineitem", expected)
        seconds = [cost.seconds for cost in costs]
        medians.append(median(seconds))
        count, ratio = int(expected.split("|")[0]), medians[-1] / medians[0]
        agent, coordinator = peaks(costs)
        rows.append(
            [f"{size:g}", f"{count:,}", spread(seconds), f"{ratio:.1f}", f"{agent:.0f}", f"{coordinator:.0f}"]
        )
    header = ["scale", "rows", "seconds", "ratio", "agent's peak, MiB", "coordinator's peak, MiB"]
    table("lineitem through the agent into PostgreSQL:", header, rows)
    return [
        Figure("ten times the rows: time", ratio, " times"),
        Figure("ten times the rows: the agent's peak", agent, " MiB", 0),
        Figure("ten times the rows: the coordinator's peak", coordinator, " MiB", 0),
    ]


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


def large_join(binary: Path, database: servers.Postgres, scale: float, memory: str) -> list[Figure]:
    tables.fresh_source(database, "lineitem", scale)
    tables.empty_target(database)
    spilled, ended = [0], threading.Event()

    def watch(folder: Path) -> None:
        while not ended.wait(meter.SAMPLE_SECONDS):
            spilled.append(folder_bytes(folder))

    with servers.fleet(binary, database, coordinator_flags=["--map-memory", memory]) as fleet:
        fleet.client.apply(
            "bench",
            {"transfer": "lineitem", "agent": "site", "from": "source", "table": "lineitem"},
            {"map": "joined", "sql": JOIN},
            {"load": "pairs", "to": "target", "type": "insert"},
        )
        threading.Thread(target=watch, args=(fleet.hub / "spill",), daemon=True).start()
        try:
            cost = meter.measure(fleet.client.command("start", "bench", "--wait"), database, fleet.services())
        finally:
            ended.set()
    tables.verify("the join", database, "TABLE pairs", tables.checksum(database, "source", JOIN))
    most = f"{max(spilled) / 2**20:.0f}"
    header = ["--map-memory", "seconds", "most on disk, MiB", "agent's peak, MiB", "coordinator's peak, MiB"]
    row = [memory, f"{cost.seconds:.1f}", most, *(f"{peak:.0f}" for peak in peaks([cost]))]
    table(f"A job that joins lineitem at scale {scale:g} with itself:", header, [row])
    if not any(spilled):
        print("\nThe join did not spill. Raise --scale.")
    return [Figure(f"a join in {memory}: most on disk", max(spilled) / 2**20, " MiB", 0)]


def add_options(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--map-memory", default="64MiB", help="the join's memory (default 64MiB)")


def main() -> None:
    flags = options.parser(__doc__, PARTS, rounds=3)
    options.add_scale(flags)
    add_options(flags)
    flags.add_argument("--gigabytes", type=options.size, default=10, help="the larger file (default 10)")
    flags.add_argument("--tables", type=options.count, default=500, help="the larger schema (default 500)")
    arguments = flags.parse_args()
    isolation.only_loopback()
    binary, parts, figures = arguments.rowferry, arguments.only or PARTS, []
    with tempfile.TemporaryDirectory() as folder, servers.postgres() as database:
        if "file" in parts:
            for gigabytes in [arguments.gigabytes / 10, arguments.gigabytes]:
                large_file(binary, Path(folder), gigabytes)
        if "tables" in parts:
            for count in filter(None, [arguments.tables // 10, arguments.tables]):
                many_tables(binary, database, count)
        if "rows" in parts:
            figures += many_rows(binary, database, arguments.scale, arguments.rounds)
        if "join" in parts:
            figures += large_join(binary, database, arguments.scale, arguments.map_memory)
    summary(figures)


if __name__ == "__main__":
    main()
