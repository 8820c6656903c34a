"""Thin lines: transfers, breaks, cancels, black holes and idle traffic over real TCP, beside a plain socket.

The cases mostly wait for their links, so they all run at the same time, each in a process of its own.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import isolation
import options
import servers
import sqlite_tables
import thin_link
from report import table
from thin_cases import BlackHole, Breaks, Cancel, Case, Idle, Noise, Setting, Source, Steady, noise_steps
from thin_link import Shape

KINDS: list[type[Case]] = [Steady, Breaks, Cancel, BlackHole, Idle]
# Each table takes 80 to 100 seconds at its rate in kbit/s.
TABLES = {2000: Noise(20_000), 256: Noise(3000), 64: Noise(700)}
LARGE_CELL = Noise(1, 30_000_000)
# Starting a case takes CPU, which would delay the others if all started at once.
STAGGER_SECONDS = 1.5


def all_cases(scale: float, idle_seconds: int) -> list[Case]:
    """The longest cases come first, since they start in this order."""
    cases: list[Case] = []
    ways = [("up", True), ("down", False)]
    for kind in ["journal", "cursor"]:
        for name, flags in [("default", ()), ("5m", ("--keep-alive", "5m"))]:
            is_journal = kind == "journal"
            cases.append(Idle(f"idle-{kind}-{name}", Shape(256), Noise(2), is_journal, flags, idle_seconds))
    for way, is_up in ways:
        cases.append(Breaks(f"breaks-cell-{way}", Shape(2000), LARGE_CELL.scaled(scale), is_up, 10))
        cases.append(Breaks(f"breaks-table-{way}", Shape(256), TABLES[256].scaled(scale), is_up, 20))
    for kbit, noise in TABLES.items():
        for queue in [2, 10]:
            for way, is_up in ways:
                shape = Shape(kbit, queue_seconds=queue)
                cases.append(Steady(f"steady-{kbit}k-q{queue}-{way}", shape, noise.scaled(scale), is_up))
    cases.append(BlackHole("hole-idle", Shape(256), Noise(2), is_up=True, is_busy=False))
    for way, is_up in ways:
        cases.append(BlackHole(f"hole-busy-{way}", Shape(256), Noise(1500), is_up, is_busy=True))
    for queue in [2, 10]:
        for way, is_up in ways:
            cases.append(Cancel(f"cancel-q{queue}-{way}", Shape(64, queue_seconds=queue), TABLES[64], is_up))
    return cases


def make_sources(binary: Path, folder: Path, sizes: set[Noise]) -> dict[Noise, Source]:
    """Sends each table once over loopback, to learn how many bytes the plain socket has to carry."""
    paths = {noise: folder / f"noise_{noise.rows}_{noise.cell_bytes}.db" for noise in sizes}
    for noise, path in paths.items():
        sqlite_tables.make_noise(path, noise.rows, noise.cell_bytes)
    target = {"target": sqlite_tables.connection(folder / "target.db", writable=True)}
    hub = servers.Host(folder / "hub", target, ["--listen", "127.0.0.1:0"])
    connections = {path.stem: sqlite_tables.connection(path) for path in paths.values()}
    sources = {}
    with servers.joined(binary, hub, servers.Host(folder / "site", connections, [])) as fleet:
        for noise, path in paths.items():
            transfer, load = noise_steps(is_up=True, source=path.stem)
            fleet.client.apply(path.stem, transfer, load | {"table": path.stem})
            sent = fleet.client.call("start", path.stem, "--wait")["steps"][0]
            sources[noise] = Source(path, sent["wire_bytes"] - sent["resent_bytes"])
    return sources


def run_case(case: Case, setting: Setting, give_up: int) -> None:
    """Runs in the case's own process, and leaves its figures in its folder."""
    servers.exit_on_signals(give_up)
    try:
        case.measure(setting)
        result = "ok"
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        result = f"FAILED: {' '.join(str(error).split()) or repr(error)}"
    (setting.folder / "found.json").write_text(json.dumps(case.found | {"result": result}))
    figures = "".join(f"; {column}: {figure}" for column, figure in case.found.items())
    print(f"{case.name}: {result}{figures}", file=sys.stderr, flush=True)


def run_cases(cases: list[Case], folder: Path, arguments: argparse.Namespace) -> bool:
    """Prints a table for each kind of case, and tells whether all cases succeeded."""
    sources = make_sources(arguments.rowferry, folder, {case.noise for case in cases})
    processes = []
    try:
        for case in cases:
            setting = Setting(arguments.rowferry, folder / case.name, sources[case.noise])
            setting.folder.mkdir()
            work = (case, setting, arguments.give_up)
            process = multiprocessing.get_context("fork").Process(target=run_case, args=work)
            process.start()
            processes.append(process)
            time.sleep(STAGGER_SECONDS)
        for process in processes:
            process.join()
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()

    found = {}
    for case in cases:
        path = folder / case.name / "found.json"
        found[case.name] = json.loads(path.read_text()) if path.exists() else {"result": "FAILED: it died"}
    for kind in KINDS:
        columns = [*kind.COLUMNS, "result"]
        names = [case.name for case in cases if type(case) is kind]
        rows = [[name, *(found[name].get(column, "") for column in columns)] for name in names]
        if rows:
            table(kind.TITLE, ["case", *columns], rows)
    return all(each["result"] == "ok" for each in found.values())


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    names = [case.name for case in all_cases(scale=1, idle_seconds=1)]
    flags = argparse.ArgumentParser(description=__doc__, epilog=f"The cases are {', '.join(names)}.")
    flags.add_argument("--rowferry", type=options.program, required=True, help="the binary to measure")
    meaning = "the start of a case's name, in which * stands for any text; repeatable (default: all)"
    flags.add_argument("--only", action="append", metavar="CASES", help=meaning)
    meaning = "multiplies the tables of the cases steady and breaks (default 1)"
    flags.add_argument("--scale", type=options.size, default=1, help=meaning)
    meaning = "the window of the idle cases, a multiple of their keep-alive periods (default 300)"
    flags.add_argument("--idle-seconds", type=options.count, default=300, help=meaning)
    meaning = "the seconds after which a case fails (default: 120 more than --idle-seconds, at least 420)"
    flags.add_argument("--give-up", type=options.count, help=meaning)
    flags.add_argument("--keep", type=Path, help="a new folder in which to keep each case's logs and data")
    thin_link.add_tcp_option(flags)
    arguments = flags.parse_args()
    arguments.give_up = arguments.give_up or max(420, arguments.idle_seconds + 120)
    if arguments.keep and arguments.keep.exists():
        flags.error(f"{arguments.keep} exists already")
    chosen = set()
    for pattern in arguments.only or ["*"]:
        matches = [name for name in names if fnmatch(name, f"{pattern}*")]
        if not matches:
            flags.error(f"no case matches {pattern}; --help lists them")
        chosen.update(matches)
    cases = [case for case in all_cases(arguments.scale, arguments.idle_seconds) if case.name in chosen]
    for case in cases:
        case.shape = replace(case.shape, congestion_control=arguments.tcp)
    return arguments, cases


def main() -> None:
    arguments, cases = parse_arguments()
    isolation.only_loopback()
    # Each case has its own deadline, so this one only ends a hang outside them.
    servers.exit_on_signals(arguments.give_up + 300)
    started = time.perf_counter()
    print(f"Every link has a round trip of 600 ms, and TCP uses {arguments.tcp}.", flush=True)
    with ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        has_succeeded = run_cases(cases, folder.resolve(), arguments)
    print(f"\nAll this took {time.perf_counter() - started:.0f} s.")
    if not has_succeeded:
        sys.exit("some cases failed")


if __name__ == "__main__":
    main()
