"""How much of a slow, distant link a transfer uses, and how long the smallest jobs take."""

import argparse
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import drivers
import isolation
import options
import proxy
import servers
import tables
from report import Figure, spread, summary, table
from workloads import WORKLOADS

PARTS = ["link", "small"]
BYTES_PER_SECOND = 100e6 / 8
ROUND_TRIP = 0.1
SMALL_SCALE = 1000 / tables.NOISE_ROWS


def try_proxy() -> None:
    """A bare stream must get the rate and the delay, or a share of the link would mean nothing."""
    block, blocks = bytes(125_000), 300
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer() -> None:
            connection, _ = listener.accept()
            with connection:
                connection.sendall(connection.recv(1))
                while connection.recv(1 << 20):
                    pass

        threading.Thread(target=answer, daemon=True).start()
        with (
            proxy.before(listener.getsockname()[1], BYTES_PER_SECOND, ROUND_TRIP) as link,
            socket.create_connection(("127.0.0.1", link.port)) as client,
        ):
            started = time.perf_counter()
            client.sendall(b"?")
            client.recv(1)
            round_trip = time.perf_counter() - started
            started, cpu = time.perf_counter(), time.process_time()
            for _ in range(blocks):
                client.sendall(block)
            client.shutdown(socket.SHUT_WR)
            client.recv(1)
            # The proxy passes on a hang-up without delay.
            seconds = time.perf_counter() - started - ROUND_TRIP / 2
            core = (time.process_time() - cpu) / seconds
    share = blocks * len(block) / seconds / BYTES_PER_SECOND
    print(
        f"\nA bare stream through the proxy gets {share:.1%} of 100 Mbit/s, with a round trip of"
        f" {round_trip * 1000:.0f} ms. The proxy and both ends use {core:.1%} of a core."
    )
    if share > 1.01 or round_trip < ROUND_TRIP:
        sys.exit("the proxy is faster than the link that it stands for")
    if share < 0.97 or round_trip > 1.2 * ROUND_TRIP:
        print("The proxy falls short of the link, so the shares below are too low. Is the machine busy?")


def slow_link(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    try_proxy()
    expected = tables.fresh_source(database, "noise", scale)
    wholes, transfers, sizes = [], [], []
    with servers.linked_fleet(binary, database, BYTES_PER_SECOND, ROUND_TRIP) as fleet:
        fleet.client.apply("bench", *drivers.rowferry_steps(WORKLOADS["noise-insert"]))
        for _ in range(rounds):
            tables.empty_target(database, tables.create("noise"))
            carried, started = fleet.link.to_server.carried, time.perf_counter()
            transfer = fleet.client.call("start", "bench", "--wait")["steps"][0]
            wholes.append(time.perf_counter() - started)
            transfers.append(transfer["seconds"])
            sizes.append(transfer["wire_bytes"] - transfer["resent_bytes"])
            if fleet.link.to_server.carried - carried < sizes[-1]:
                sys.exit("the rows went around the proxy")
            tables.verify("rowferry", database, "TABLE noise", expected)

    def shares(times: list[float]) -> list[float]:
        return [100 * size / seconds / BYTES_PER_SECOND for size, seconds in zip(sizes, times, strict=True)]

    parts = [("the transfer", transfers), ("the whole job, with its load", wholes)]
    rows = [[what, spread(times), spread(shares(times), 1)] for what, times in parts]
    title = f"{median(sizes) / 1e6:.1f} MB of segments over 100 Mbit/s with a round trip of 100 ms:"
    table(title, ["part", "seconds", "% of the link"], rows)
    return [Figure("a transfer's share of the slow link", median(shares(transfers)), "%", 1)]


def small_jobs(binary: Path, database: servers.Postgres, times: int) -> tuple[list[float], list[float]]:
    """Gives the milliseconds of scheduled runs, and of those that a command started and waited for."""
    tables.empty_target(database, tables.create("noise"))
    steps = drivers.rowferry_steps(WORKLOADS["noise-insert"])
    with servers.fleet(binary, database) as fleet:
        client, by_hand = fleet.client, []
        client.apply("started", *steps)
        for _ in range(times):
            started = time.perf_counter()
            client.call("start", "started", "--wait")
            by_hand.append(1000 * (time.perf_counter() - started))

        client.apply("scheduled", *steps, schedule={"every": "1s"})
        # Asking meanwhile would take a core from the runs.
        time.sleep(times + 0.5)
        client.call("jobs", "pause", "scheduled")
        runs = client.call("runs", "list", "--job", "scheduled", "--limit", str(2 * times + 10))
        receipts = [client.call("runs", "watch", run["run"]) for run in runs]
    if not receipts:
        sys.exit("the schedule started no run")
    loads = f"SELECT noise.* FROM noise, generate_series(1, {times + len(receipts)})"
    tables.verify("the small jobs", database, "TABLE noise", tables.checksum(database, "source", loads))
    return [1000 * receipt["seconds"] for receipt in receipts], by_hand


def small_copies(binary: Path, database: servers.Postgres, times: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        source, lake, walls = Path(name, "small.csv"), Path(name, "lake"), []
        lake.mkdir()
        database.sql("source", f"\\copy noise TO '{source}' CSV HEADER")
        for number in range(times):
            started = time.perf_counter()
            copy: list[str | Path] = [binary, "--json", "copy", source, lake / f"{number}.parquet"]
            subprocess.check_output([*copy, "--to-option", "repack=false"], cwd=name)
            walls.append(1000 * (time.perf_counter() - started))
        tables.empty_target(database, tables.create("noise"))
        tables.read_back(database, lake, "noise")
    copies = f"SELECT noise.* FROM noise, generate_series(1, {times})"
    tables.verify("rowferry copy", database, "TABLE noise", tables.checksum(database, "source", copies))
    return walls


def small_work(binary: Path, database: servers.Postgres, times: int) -> list[Figure]:
    tables.fresh_source(database, "noise", SMALL_SCALE)
    scheduled, by_hand = small_jobs(binary, database, times)
    copies = small_copies(binary, database, times)
    works = {
        "a scheduled job through the agent, by its receipt": scheduled,
        "the same job as `rowferry start --wait`": by_hand,
        "`rowferry copy` of a CSV file to Parquet, with `repack=false`": copies,
    }
    rows = [[what, str(len(each)), spread(each, 0)] for what, each in works.items()]
    table("1,000 rows:", ["work", "runs", "milliseconds"], rows)
    return [
        Figure("a small scheduled job", median(scheduled), " ms", 0),
        Figure("`rowferry copy` of a small file", median(copies), " ms", 0),
    ]


def add_options(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--times", type=options.count, default=30, help="runs of each small job (default 30)")


def main() -> None:
    flags = options.parser(__doc__, PARTS, rounds=3)
    options.add_scale(flags)
    add_options(flags)
    arguments = flags.parse_args()
    isolation.only_loopback()
    parts, figures = arguments.only or PARTS, []
    with servers.postgres() as database:
        if "link" in parts:
            figures += slow_link(arguments.rowferry, database, arguments.scale, arguments.rounds)
        if "small" in parts:
            figures += small_work(arguments.rowferry, database, arguments.times)
    summary(figures)


if __name__ == "__main__":
    main()
