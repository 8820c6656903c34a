"""What `mode: diff` sends, takes and holds in memory when 0.1% of a table's rows have changed."""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import isolation
import options
import proxy
import servers
import sqlite_tables
from report import Figure, spread, summary, table

COLUMNS = "id, store, cents, sold_on, note"
CREATE = "CREATE TABLE sales (id integer PRIMARY KEY, store integer, cents integer, sold_on text, note text)"
# These give all columns but the key, which are about as hard to compress as a shop's sales.
VALUES = """abs(random() % 200), abs(random() % 100000),
    date('2024-01-01', abs(random() % 1000) || ' days'), hex(randomblob(6))"""
# Of this many rows, one is updated, one is deleted, and one gets a new neighbour. Together that is 0.1%.
STRIDE = 3000


@dataclass
class Run:
    # The bytes of TLS in both directions, so with everything that the two sides say about the run.
    carried: int
    transfer_seconds: float
    seconds: float
    agent_cpu: float
    agent_peak_mib: float
    agent_disk_bytes: int


def make_source(path: Path, rows: int) -> None:
    """The ids are even, which leaves room for new rows all over the table."""
    ids = f"WITH RECURSIVE ids (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM ids WHERE n + 1 < {rows})"
    sqlite_tables.execute(path, CREATE, f"{ids} INSERT INTO sales SELECT 2 * n, {VALUES} FROM ids")


def change_source(path: Path, number: int) -> dict[str, int]:
    """Changes other rows in each round, and gives the counts that the load must report."""
    inserted, updated, deleted = (
        f"id % {2 * STRIDE} = {2 * (number + third * STRIDE // 3)}" for third in range(3)
    )
    counts = {
        kind: sqlite_tables.rows(path, f"SELECT count(*) FROM sales WHERE {chosen}")[0][0]
        for kind, chosen in [("inserted", inserted), ("updated", updated), ("deleted", deleted)]
    }
    sqlite_tables.execute(
        path,
        f"INSERT INTO sales SELECT id + 1, {VALUES} FROM sales WHERE {inserted}",
        f"UPDATE sales SET cents = cents + 1 WHERE {updated}",
        f"DELETE FROM sales WHERE {deleted}",
    )
    return counts


def run_job(fleet: servers.Fleet, link: proxy.Proxy, site: Path, expected: dict[str, int]) -> Run:
    fleet.agent.forget_peak()
    carried_before = link.carried()
    cpu_before = fleet.agent.cpu_seconds()
    started = time.perf_counter()
    transfer, load = fleet.client.call("start", "bench", "--wait")["steps"]
    seconds = time.perf_counter() - started
    # What the agent does once the position has advanced is part of the run's cost.
    time.sleep(2)
    reported = {kind: load[kind] for kind in expected}
    if reported != expected:
        sys.exit(f"the load reports {reported}, and the source had {expected}")
    return Run(
        carried=link.carried() - carried_before,
        transfer_seconds=transfer["seconds"],
        seconds=seconds,
        agent_cpu=fleet.agent.cpu_seconds() - cpu_before,
        agent_peak_mib=fleet.agent.peak_mib(),
        agent_disk_bytes=sum(path.stat().st_size for path in site.rglob("*") if path.is_file()),
    )


def measure(binary: Path, rows: int, rounds: int) -> tuple[Run, list[Run]]:
    """Gives the first run, which sends the whole table, and the later ones."""
    port = servers.free_port()
    with tempfile.TemporaryDirectory() as folder, proxy.before(port) as link:
        source, target = Path(folder, "source.db"), Path(folder, "target.db")
        make_source(source, rows)
        of_hub = {"target": sqlite_tables.connection(target, writable=True)}
        hub = servers.Host(Path(folder, "hub"), of_hub, ["--listen", f"127.0.0.1:{port}"])
        route = ["--coordinator", f"https://127.0.0.1:{link.port}"]
        site = servers.Host(Path(folder, "site"), {"source": sqlite_tables.connection(source)}, route)
        with servers.joined(binary, hub, site) as fleet:
            transfer = {"transfer": "read", "agent": "site", "from": "source", "table": "sales"}
            load = {"load": "sales", "to": "target", "type": "apply"}
            fleet.client.apply("bench", transfer | {"mode": "diff"}, load)
            first = run_job(fleet, link, site.data, {"inserted": rows})
            sqlite_tables.verify(source, target, "sales", COLUMNS)
            later = []
            for number in range(rounds):
                later.append(run_job(fleet, link, site.data, change_source(source, number)))
                sqlite_tables.verify(source, target, "sales", COLUMNS)
    return first, later


def print_runs(rows: int, first: Run, later: list[Run]) -> None:
    header = ["run", "kB sent", "% of the first", "the transfer, s", "the whole run, s"]
    header += ["the agent's CPU, s", "its peak, MiB", "its disk afterwards, MB"]
    lines = [
        [
            what,
            spread((run.carried / 1e3 for run in runs), 1),
            spread(100 * run.carried / first.carried for run in runs),
            spread(run.transfer_seconds for run in runs),
            spread(run.seconds for run in runs),
            spread(run.agent_cpu for run in runs),
            spread((run.agent_peak_mib for run in runs), 0),
            spread((run.agent_disk_bytes / 1e6 for run in runs), 1),
        ]
        for what, runs in [("the first", [first]), ("0.1% changed", later)]
    ]
    table(f"`mode: diff` of {rows:,} rows in SQLite, into an `apply` load:", header, lines)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--rowferry", type=options.program, required=True, help="the binary to measure")
    meaning = "the sizes of the table (default: 1000000 10000000)"
    flags.add_argument("--rows", type=options.count, nargs="+", default=[10**6, 10**7], help=meaning)
    flags.add_argument("--rounds", type=options.count, default=3, help="runs with changes (default 3)")
    meaning = "the seconds after which the whole benchmark stops (default 1800)"
    flags.add_argument("--give-up", type=options.count, default=1800, help=meaning)
    arguments = flags.parse_args()
    isolation.only_loopback()
    servers.exit_on_signals(arguments.give_up)
    figures = []
    seconds = {}
    for rows in arguments.rows:
        first, later = measure(arguments.rowferry, rows, arguments.rounds)
        print_runs(rows, first, later)
        seconds[rows] = median(run.transfer_seconds for run in later)
        share = 100 * max(run.carried for run in later) / first.carried
        peak = max(run.agent_peak_mib for run in [first, *later])
        figures.append(Figure(f"{rows:,} rows: bytes against the first run's, at worst", share, "%"))
        figures.append(Figure(f"{rows:,} rows: the transfer of the changes", seconds[rows], " s"))
        figures.append(Figure(f"{rows:,} rows: the agent's peak in any run", peak, " MiB", 0))
    fewest, most = min(seconds), max(seconds)
    if most > fewest:
        what = f"the transfer's time, {most:,} rows to {fewest:,}"
        figures.append(Figure(what, seconds[most] / seconds[fewest], " times", 1))
    summary(figures)


if __name__ == "__main__":
    main()
