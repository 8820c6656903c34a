"""Many sites with real agents: what a cursor and idle jobs cost the coordinator, and a journal's latency."""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import isolation
import many_agents
import options
import servers
from many_agents import Fleet, Usage
from report import Figure, summary, table
from site_tables import CursorTable, JournalTable, SiteTable

PARTS = ["cursor", "idle-cursors", "idle-journals", "latency"]
# The rows that each site gets between two runs.
NEW_ROWS = 5
# The coordinator removes work tables after a run or a job has ended, and this is the time that it gets.
CLEANUP_SECONDS = 2
# The history keeps this many runs of a continuous job.
RUNS_KEPT = 1000


@dataclass
class Answers:
    """How long each `rowferry runs list` took, from the start of its process, and how many failed."""

    seconds: list[float] = field(default_factory=list)
    failures: int = 0


@dataclass
class CursorRun:
    sites: int
    missing: str
    which: str
    seconds: float
    usage: Usage
    answers: Answers


@contextmanager
def listing_runs(client: servers.Client) -> Iterator[Answers]:
    """Calls `rowferry runs list` about once a second during the block, and at least once."""
    answers = Answers()
    ended = threading.Event()

    def ask() -> None:
        while True:
            started = time.perf_counter()
            try:
                command = client.command("runs", "list")
                subprocess.run(command, capture_output=True, check=True, timeout=60, start_new_session=True)
            except subprocess.SubprocessError:
                answers.failures += 1
            seconds = time.perf_counter() - started
            answers.seconds.append(seconds)
            if ended.wait(max(0, 1 - seconds)):
                return

    asker = threading.Thread(target=ask)
    asker.start()
    try:
        yield answers
    finally:
        ended.set()
        asker.join()


def run_to_end(client: servers.Client, job: str) -> None:
    """Fails unless the run succeeds. It shows only the first errors, since a receipt lists every site."""
    ended = subprocess.run(client.command("start", job, "--wait"), stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        receipt = json.loads(ended.stdout or "{}")
        errors = [each["error"] for each in [receipt, *receipt.get("steps", [])] if each.get("error")]
        sys.exit(f"the run of {job} ended with status {ended.returncode}: {errors[:5]}")


def cursor_runs(fleet: Fleet, missing: str, rows: int) -> list[CursorRun]:
    sales = CursorTable(fleet, "sales")
    sales.apply_job(missing)
    runs = []
    for which, new_rows in [("first", rows), ("second", NEW_ROWS)]:
        sales.add_rows(new_rows)
        with fleet.metered() as usage:
            with listing_runs(fleet.client) as answers:
                started = time.perf_counter()
                run_to_end(fleet.client, sales.name)
                seconds = time.perf_counter() - started
            time.sleep(CLEANUP_SECONDS)
        sales.check_target()
        runs.append(CursorRun(len(fleet.agents), missing, which, seconds, usage, answers))
    sales.delete_job()
    time.sleep(CLEANUP_SECONDS)
    return runs


def print_cursor_runs(runs: list[CursorRun], rows: int) -> None:
    header = ["missing", "run", "seconds", "CPU seconds", "write_bytes, MB", "wchar, MB"]
    header += [
        "MiB: before, peak",
        "`runs list`, s: median, slowest",
        "its calls, failed",
        "sessions dropped",
    ]
    lines = [
        [
            run.missing,
            run.which,
            f"{run.seconds:.1f}",
            f"{run.usage.cpu:.2f}",
            f"{run.usage.write_bytes / 1e6:.1f}",
            f"{run.usage.wchar / 1e6:.1f}",
            f"{run.usage.resident_before_mib:.0f}, {run.usage.peak_mib:.0f}",
            f"{median(run.answers.seconds):.2f}, {max(run.answers.seconds):.2f}",
            f"{len(run.answers.seconds)}, {run.answers.failures}",
            str(run.usage.dropped_sessions),
        ]
        for run in runs
    ]
    work = (
        f"a cursor over {runs[0].sites:,} SQLite sites, with {rows:,} rows at each and then {NEW_ROWS} more"
    )
    table(f"The coordinator's costs for {work}, until {CLEANUP_SECONDS} s after the run:", header, lines)


def ratio(larger: list[float], smaller: list[float]) -> float:
    """Divides the medians. A counter can be 0, as `write_bytes` is where the data folder is in memory."""
    return median(larger) / median(smaller) if median(smaller) else float("nan")


def compare_sizes(runs: list[CursorRun]) -> list[Figure]:
    """Prints the ratios of the largest fleet's costs to the smallest's."""
    fewest = min(run.sites for run in runs)
    most = max(run.sites for run in runs)
    figures = []
    lines = []
    for missing, which in dict.fromkeys((run.missing, run.which) for run in runs):
        alike = [run for run in runs if (run.missing, run.which) == (missing, which)]
        small = [run.usage for run in alike if run.sites == fewest]
        large = [run.usage for run in alike if run.sites == most]
        cpu = ratio([each.cpu for each in large], [each.cpu for each in small])
        disk = ratio([each.write_bytes for each in large], [each.write_bytes for each in small])
        wchar = ratio([each.wchar for each in large], [each.wchar for each in small])
        lines.append([missing, which, f"{cpu:.1f}", f"{disk:.1f}", f"{wchar:.1f}"])
        what = f"{most:,} sites to {fewest:,}, missing: {missing}, {which} run"
        figures.append(Figure(f"{what}: CPU", cpu, " times", 1))
        figures.append(Figure(f"{what}: bytes written (write_bytes)", disk, " times", 1))
    if most == fewest:
        return []
    header = ["missing", "run", "CPU", "write_bytes", "wchar"]
    table(f"The ratios of {most:,} sites to {fewest:,}:", header, lines)
    return figures


def worst_of_largest(runs: list[CursorRun]) -> list[Figure]:
    most = max(run.sites for run in runs)
    largest = [run for run in runs if run.sites == most]
    peak = max(run.usage.peak_mib for run in largest)
    slowest = max(max(run.answers.seconds) for run in largest)
    failures = sum(run.answers.failures for run in largest)
    dropped = sum(run.usage.dropped_sessions for run in largest)
    return [
        Figure(f"{most:,} sites: the coordinator's peak", peak, " MiB", 0),
        Figure(f"{most:,} sites: the slowest `runs list`", slowest, " s"),
        Figure(f"{most:,} sites: failed calls of `runs list`", failures, "", 0),
        Figure(f"{most:,} sites: sessions dropped", dropped, "", 0),
    ]


def run_ids(client: servers.Client, job: str) -> set[str]:
    return {run["run"] for run in client.call("runs", "list", "--job", job, "--limit", str(RUNS_KEPT))}


def idle(sales: SiteTable, kind: str, seconds: int) -> Figure:
    """Measures a continuous job that has nothing to do. New rows then show that it was still watching."""
    fleet = sales.fleet
    sales.add_rows(NEW_ROWS)
    sales.apply_job("skip", schedule="continuous")
    sales.wait_until_loaded()
    time.sleep(CLEANUP_SECONDS)
    earlier_runs = run_ids(fleet.client, sales.name)
    with fleet.metered() as usage:
        time.sleep(seconds)
    new_runs = len(run_ids(fleet.client, sales.name) - earlier_runs)

    started = time.perf_counter()
    sales.add_rows(1)
    sales.wait_until_loaded()
    woken = time.perf_counter() - started
    header = ["% of a core", "write_bytes, kB", "wchar, kB", "new runs", "sessions dropped"]
    header += ["then a new row from every site, s"]
    line = [
        f"{usage.percent_of_core():.2f}",
        f"{usage.write_bytes / 1e3:.0f}",
        f"{usage.wchar / 1e3:.0f}",
        f"{new_runs} or more" if new_runs == RUNS_KEPT else str(new_runs),
        str(usage.dropped_sessions),
        f"{woken:.1f}",
    ]
    what = f"{len(fleet.agents):,} idle continuous {kind}"
    table(f"The coordinator's costs for {what}, over {seconds} s:", header, [line])
    sales.delete_job()
    time.sleep(CLEANUP_SECONDS)
    return Figure(f"{what}: the coordinator's CPU", usage.percent_of_core(), "% of a core")


def commit_times(database: servers.Postgres, name: str, after: int) -> dict[str, float]:
    """Gives the time at which each row with a greater id was committed. Both servers have the same clock."""
    committed = "extract(epoch FROM pg_xact_commit_timestamp(xmin))"
    found = database.sql("postgres", f"SELECT id, {committed} FROM {name} WHERE id > {after}")
    return {row: float(at) for row, at in (line.split("|") for line in found.splitlines())}


def latencies(busy: JournalTable, rate: int, seconds: int) -> list[float]:
    """Commits single rows at random moments, and gives the milliseconds that each took to the target."""
    fleet = busy.fleet
    last_id = busy.rows_per_site
    commits = max(2, rate * seconds)
    with tempfile.NamedTemporaryFile("w") as script:
        insert = f"INSERT INTO {busy.name} SELECT max(id) + 1, 100, 'new' FROM {busy.name}"
        print(insert, file=script, flush=True)
        writer: list[str | Path] = [servers.POSTGRES / "pgbench", "-n", f"-R{rate}", f"-t{commits}"]
        subprocess.check_output([*writer, "-f", script.name, fleet.source.url("postgres")])
    busy.rows_per_site += commits
    busy.wait_until_loaded()
    sent = commit_times(fleet.source, busy.name, last_id)
    arrived = commit_times(fleet.warehouse, busy.name, last_id)
    return [1000 * (arrived[row] - sent[row]) for row in sent]


def start_journals(fleet: Fleet, stem: str, count: int) -> list[JournalTable]:
    """Starts continuous jobs with a table each, and waits until they have loaded their snapshots."""
    journals = [JournalTable(fleet, stem) for _ in range(count)]
    for journal in journals:
        journal.add_rows(NEW_ROWS)
    for journal in journals:
        journal.apply_job("fail", schedule="continuous")
    for journal in journals:
        journal.wait_until_loaded()
    time.sleep(CLEANUP_SECONDS)
    return journals


def check_following(journals: list[JournalTable]) -> None:
    for journal in journals:
        journal.add_rows(1)
    for journal in journals:
        journal.wait_until_loaded()


def percentile_95(values: list[float]) -> float:
    return quantiles(values, n=20, method="inclusive")[-1]


def latency(fleet: Fleet, idle_count: int, rate: int, seconds: int) -> list[Figure]:
    [busy] = start_journals(fleet, "busy", 1)
    # The first change opens the stream, which later changes do not have to wait for.
    check_following([busy])
    alone = latencies(busy, rate, seconds)
    others = start_journals(fleet, "quiet", idle_count)
    beside = latencies(busy, rate, seconds)
    check_following(others)

    lines = []
    figures = []
    for name, before, after in [
        ("median", median(alone), median(beside)),
        ("95th percentile", percentile_95(alone), percentile_95(beside)),
    ]:
        lines.append([name, f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}"])
        what = f"a journal's latency beside {idle_count} idle ones: {name}"
        figures.append(Figure(what, after / before, " times"))
    title = (
        f"From a commit at the source to its commit in the target, for {len(alone):,} commits at {rate} a"
        " second. The idle journals have the same agent, server and database as the busy one:"
    )
    table(title, ["latency", "alone, ms", f"beside {idle_count} idle journals, ms", "ratio"], lines)
    for journal in [busy, *others]:
        journal.delete_job()
    return figures


def growing_fleet(fleet: Fleet, sizes: list[int], arguments: argparse.Namespace) -> list[Figure]:
    """Measures each part when the fleet has just its size, so that no other agent adds to the costs."""
    runs: list[CursorRun] = []
    figures = []
    for size in sizes:
        fleet.grow(size)
        for _ in range(arguments.rounds):
            if "cursor" in arguments.only and size in arguments.sites:
                new_runs = []
                for missing in arguments.missing:
                    new_runs += cursor_runs(fleet, missing, arguments.rows)
                print_cursor_runs(new_runs, arguments.rows)
                runs += new_runs
            if "idle-cursors" in arguments.only and size == arguments.idle_sites:
                figures.append(idle(CursorTable(fleet, "idle"), "SQLite cursors", arguments.idle_seconds))
            if "idle-journals" in arguments.only and size == arguments.idle_sites:
                figures.append(
                    idle(JournalTable(fleet, "idle"), "PostgreSQL journals", arguments.idle_seconds)
                )
    if runs:
        figures += compare_sizes(runs) + worst_of_largest(runs)
    return figures


def parse_arguments() -> argparse.Namespace:
    flags = options.parser(__doc__, PARTS, rounds=1)
    meaning = "the fleets for the part cursor (default: 100 1000)"
    flags.add_argument("--sites", type=options.count, nargs="+", default=[100, 1000], help=meaning)
    meaning = "what the part cursor does about missing sites (default: both)"
    flags.add_argument(
        "--missing", choices=["skip", "fail"], nargs="+", default=["skip", "fail"], help=meaning
    )
    for flag, default, meaning in [
        ("--rows", 100, "each site's rows in the first run of the part cursor"),
        ("--idle-sites", 200, "the fleet for the idle parts"),
        ("--idle-seconds", 60, "how long each idle part measures"),
        ("--beside", 50, "the idle journals beside the busy one in the part latency"),
        ("--busy-rate", 50, "the busy journal's commits a second"),
        ("--busy-seconds", 15, "how long it is busy, alone and again beside the others"),
        ("--give-up", 900, "the seconds after which the whole benchmark stops"),
    ]:
        flags.add_argument(flag, type=options.count, default=default, help=f"{meaning} (default {default})")
    meaning = "the agents' niceness, except in the part latency (default 19)"
    flags.add_argument("--nice", type=int, default=19, help=meaning)
    arguments = flags.parse_args()
    arguments.only = arguments.only or PARTS
    return arguments


def source_settings(journals: int) -> list[str]:
    """A journal has a slot, a stream and a session, and as many again while it takes its snapshot."""
    limits = ["max_replication_slots", "max_wal_senders", "max_connections"]
    settings = [f"{limit}={2 * journals + 50}" for limit in limits]
    return [*settings, "wal_level=logical", "track_commit_timestamp=on"]


def main() -> None:
    arguments = parse_arguments()
    isolation.only_loopback()
    sizes = set(arguments.sites if "cursor" in arguments.only else [])
    if "idle-cursors" in arguments.only or "idle-journals" in arguments.only:
        sizes.add(arguments.idle_sites)
    many_agents.check_room(max(sizes, default=1))
    servers.exit_on_signals(arguments.give_up)
    started = time.perf_counter()
    figures = []
    # The warehouse has a server of its own, as in a real fleet, so its log does not wake the journals.
    with (
        servers.postgres(*source_settings(max(arguments.idle_sites, arguments.beside + 1))) as source,
        servers.postgres("track_commit_timestamp=on") as warehouse,
    ):
        if "latency" in arguments.only:
            with many_agents.fleet(arguments.rowferry, source, warehouse, 1, niceness=0) as fleet:
                fleet.grow(1)
                for _ in range(arguments.rounds):
                    figures += latency(fleet, arguments.beside, arguments.busy_rate, arguments.busy_seconds)
        if sizes:
            # Real sites have their own CPUs. At equal priority, their agents would starve the client here.
            print(f"\nThe agents share the coordinator's cores, with a niceness of {arguments.nice}.")
            with many_agents.fleet(
                arguments.rowferry, source, warehouse, max(sizes), arguments.nice
            ) as fleet:
                figures += growing_fleet(fleet, sorted(sizes), arguments)
    summary(figures)
    print(f"\nEvery target had exactly its sites' rows. All this took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
