"""Loads TPC-H lineitem from a remote agent into PostgreSQL, beside psql doing the same."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import servers
from workloads import CHANGES, TABLE, WORKLOADS, Workload


def prepare(database: servers.Postgres, folder: Path, scale: float) -> None:
    generator = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.check_call(
        [generator, "csv", "-q", f"-s{scale}", "--tables=lineitem", f"--output-dir={folder}"]
    )
    database.sql("postgres", "CREATE DATABASE source")
    # Autovacuum would work on one tool's rows in the other's time.
    database.sql("source", f"{TABLE} WITH (autovacuum_enabled = off)")
    with (folder / "lineitem.csv").open() as rows:
        subprocess.check_call(database.command("source", "COPY lineitem FROM STDIN CSV HEADER"), stdin=rows)
    database.sql("source", CHANGES, "VACUUM FULL changes", "VACUUM FREEZE ANALYZE")


def clone(database: servers.Postgres, template: str, name: str) -> None:
    create = f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY file_copy"
    database.sql("postgres", f"DROP DATABASE IF EXISTS {name} (FORCE)", create, "CHECKPOINT")


def by_hand(database: servers.Postgres, workload: Workload) -> None:
    read = database.command("source", f"COPY {workload.source_table} TO STDOUT (FORMAT binary)")
    with subprocess.Popen(read, stdout=subprocess.PIPE) as reader:
        write = database.command("target", "BEGIN", *workload.by_hand, "COMMIT")
        subprocess.check_call(write, stdin=reader.stdout)


def measure(database: servers.Postgres, fleet: servers.Fleet, workload: Workload, rounds: int) -> None:
    clone(database, "source", "before")
    database.sql("before", workload.target, "VACUUM ANALYZE lineitem")
    rows = f"(SELECT {workload.compared} FROM lineitem) l"
    checksum = f"SELECT count(*), sum(hashtextextended(l::text, 0)::numeric) FROM {rows}"
    tools: dict[str, Callable[[], object]] = {
        "psql": lambda: by_hand(database, workload),
        "rowferry": lambda: fleet.client.call("start", "bench", "--wait"),
    }
    seconds: dict[str, list[float]] = {tool: [] for tool in tools}
    results = set()
    for _ in range(rounds):
        for tool, move in tools.items():
            clone(database, "before", "target")
            started = time.perf_counter()
            move()
            seconds[tool].append(time.perf_counter() - started)
            results.add(database.sql("target", checksum))
    if len(results) != 1:
        sys.exit(f"the tools' results differ: {results}")
    for tool, times in seconds.items():
        print(f"  {tool:12} median {median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
    print(f"  {'ratio':12} {median(seconds['rowferry']) / median(seconds['psql']):.2f}")


def report_costs(fleet: servers.Fleet) -> None:
    receipts = [fleet.client.call("runs", "show", run["run"]) for run in fleet.client.call("runs", "list")]
    for index, step in enumerate(["transfer", "load"]):
        print(f"  {step:12} median {median(each['steps'][index]['seconds'] for each in receipts):.2f} s")
    transfer = receipts[0]["steps"][0]
    print(f"  {'wire':12} {transfer['wire_bytes'] / 1e6:.1f} MB for {transfer['written']:,} rows")
    for role, process in [("agent", fleet.agent), ("coordinator", fleet.coordinator)]:
        cpu = process.cpu_seconds() / len(receipts)
        print(f"  {role:12} peak {process.peak_mib():.0f} MiB, {cpu:.2f} CPU s a run", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rowferry", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--scale", type=float, default=0.2, help="the TPC-H scale factor (default 0.2)")
    parser.add_argument("--rounds", type=int, default=5, help="how often each tool runs (default 5)")
    parser.add_argument("--only", choices=WORKLOADS, action="append", help="a workload (default: all)")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary, servers.postgres() as database:
        prepare(database, Path(temporary), arguments.scale)
        print(f"PostgreSQL {database.sql('source', 'SHOW server_version')}")
        for name in arguments.only or WORKLOADS:
            folder, workload = Path(temporary) / name, WORKLOADS[name]
            folder.mkdir()
            (folder / "job.yaml").write_text(
                "name: bench\nsteps:\n"
                f"- {{ transfer: read, agent: site, from: source, table: {workload.source_table} }}\n"
                f"- {{ load: lineitem, to: target, {workload.load} }}\n"
            )
            source, target = database.url("source"), database.url("target")
            with servers.fleet(arguments.rowferry, folder, source, target) as fleet:
                fleet.client.call("apply", folder / "job.yaml")
                print(name)
                measure(database, fleet, workload, arguments.rounds)
                report_costs(fleet)


if __name__ == "__main__":
    main()
