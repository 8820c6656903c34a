"""Plays a seeded life of a database beside rowferry's jobs, and checks the targets after each run."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import common_events
import mysql_events
import postgres_events
import yaml
from catalog import FEED, SHOP
from engine import FOLLOWER, LOADER, READER, TARGET_SCHEMAS, Engine
from era import UPKEEP, Era
from findings import Finding
from flows import make_flows, make_jobs
from mysql import Mariadb, Mysql
from postgres import Postgres
from report import Report
from servers import Pgbouncer, Server
from world import Event, Kind, World

# Each era starts from new tables and has a seed of its own, so it can be repeated by itself.
ERA_EVENTS = 500

ENGINES: dict[str, Engine] = {
    "postgres": Postgres(),
    "postgres-15": Postgres(),
    "postgres-18": Postgres(),
    "mariadb": Mariadb(),
    "mysql-8.4": Mysql(),
}


def kinds_for(engine: Engine, version: str) -> list[Kind]:
    if isinstance(engine, Postgres):
        newer = postgres_events.SINCE_18 if int(version.split(".")[0]) >= 18 else []
        return common_events.KINDS + postgres_events.KINDS + newer
    own = mysql_events.MYSQL if isinstance(engine, Mysql) else mysql_events.MARIADB
    return common_events.KINDS + mysql_events.KINDS + own


def show_events(events: list[Event]) -> None:
    for event in events:
        if event.kind is not UPKEEP:
            print(f"  -- {event.kind.name}")
        for line in event.lines:
            text = line.replace("\n", "\\n")
            print(f"  {text if len(text) <= 700 else text[:600] + ' ... ' + text[-80:]}")


class Campaign:
    def __init__(self, arguments: argparse.Namespace, folder: Path, ending: ExitStack) -> None:
        self._arguments = arguments
        self._folder = folder
        self._engine = ENGINES[arguments.server]
        self._engine.SERVER.make_template(folder / "template")
        self._source = ending.enter_context(
            closing(self._engine.SERVER(folder / "template", folder / "source"))
        )
        self._target = ending.enter_context(
            closing(self._engine.SERVER(folder / "template", folder / "target"))
        )
        self._poolers: dict[Server, Pgbouncer] = {}
        if arguments.pgbouncer:
            for server in (self._source, self._target):
                self._poolers[server] = ending.enter_context(closing(Pgbouncer(server, [READER, LOADER])))
        [self.version] = self._engine.admin(self._source).column(self._engine.VERSION)
        self._kinds = kinds_for(self._engine, self.version)
        self.report = Report(self._kinds)

    def _url(self, server: Server, user: str, schema: str) -> str:
        # PgBouncer passes replication connections on only from its version 1.23, and never pools them.
        is_pooled = server in self._poolers and user != FOLLOWER
        return self._engine.url(user, self._poolers[server].port if is_pooled else server.port, schema)

    def _make_job_folder(self) -> Path:
        folder = self._folder / "jobs"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        connections = {
            SHOP: {"url": self._url(self._source, FOLLOWER, SHOP), "journal": True},
            FEED: {"url": self._url(self._source, READER, FEED)},
        }
        for schema in TARGET_SCHEMAS:
            connections[f"to-{schema}"] = {"url": self._url(self._target, LOADER, schema), "writable": True}
        (folder / "connections.yaml").write_text(yaml.safe_dump(connections))
        return folder

    def play_era(self, number: int, events: int) -> bool:
        """Gives whether rowferry has got through it."""
        arguments = self._arguments
        world = World(self._engine, self._source, self._target, Random(f"{arguments.seed} {number}"))
        variant = self._engine.set_up(self._source, self._target, world.random)
        for pooler in self._poolers.values():
            pooler.restart()
        jobs = make_jobs(arguments.rowferry, self._make_job_folder(), arguments.without)
        era = Era(world, self._kinds, jobs, self.report)
        try:
            era.play(events)
        except Finding as finding:
            self.report.findings.append(finding)
            print(f"\nIn era {number}, in which {variant}, these events led from equal tables to a finding:")
            show_events(world.events[0 if arguments.verbose else era.round_start :])
            print(f"FAILED after {era.played} events of era {number}: {finding}")
            print(f"  to repeat it: {self._command(number)}")
            return False
        except Exception:
            print(f"\nThe campaign itself failed in era {number}, after these events:")
            show_events(world.events[era.round_start :])
            raise
        else:
            if arguments.verbose:
                show_events(world.events)
            return True
        finally:
            # A prepared transaction would outlive its session, and hold its locks into the next era.
            world.events.append(Event(UPKEEP, world.events[-1].table))
            common_events.commit_all(world)

    def _command(self, era: int) -> str:
        arguments = self._arguments
        words = [
            "scripts/life",
            "--server",
            arguments.server,
            "--seed",
            str(arguments.seed),
            "--era",
            str(era),
        ]
        words += [f"--without={name}" for name in arguments.without]
        if arguments.pgbouncer:
            words.append("--pgbouncer")
        return " ".join(words)

    def play(self) -> None:
        arguments = self._arguments
        if arguments.era is not None:
            self.play_era(arguments.era, ERA_EVENTS)
            return
        number = 1
        while (played := self.report.played.total()) < arguments.events:
            is_passed = self.play_era(number, min(ERA_EVENTS, arguments.events - played))
            # An era that fails before its first event would fail again for ever.
            if not is_passed and (not arguments.keep_going or self.report.played.total() == played):
                return
            print(f"{arguments.server}: {self.report.played.total()} events", file=sys.stderr)
            number += 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/life", description=__doc__)
    parser.add_argument("--rowferry", type=Path, required=True, metavar="BIN", help="the binary to try")
    parser.add_argument("--server", choices=ENGINES, required=True, help="`postgres` is the system's version")
    parser.add_argument("--seed", type=int, default=1, help="decides the events (default 1)")
    parser.add_argument("--events", type=int, default=5000, metavar="N", help="at least (default 5000)")
    parser.add_argument("--era", type=int, metavar="N", help=f"only this stretch of {ERA_EVENTS} events")
    parser.add_argument("--keep-going", action="store_true", help="after a finding, go on with the next era")
    parser.add_argument(
        "--pgbouncer", action="store_true", help="pool all connections but the journals' source"
    )
    transfers = [flow.name for flow in make_flows()]
    parser.add_argument(
        "--without", action="append", default=[], choices=transfers, help="leave out a transfer"
    )
    parser.add_argument("--brief", action="store_true", help="count the events by group, and not by kind")
    parser.add_argument("--verbose", action="store_true", help="show every statement and every run")
    arguments = parser.parse_args()
    if arguments.pgbouncer and not isinstance(ENGINES[arguments.server], Postgres):
        parser.error("--pgbouncer needs PostgreSQL")
    arguments.rowferry = arguments.rowferry.resolve(strict=True)
    return arguments


def scratch_folder() -> str | None:
    """A folder in memory, if one has room. MySQL syncs files for each DDL statement, whatever it is told."""
    memory = "/dev/shm"
    if os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > 4 << 30:
        return memory
    return None


def main() -> int:
    arguments = parse()
    started = time.monotonic()
    # Leaving by an exception stops the servers and removes the folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with (
        tempfile.TemporaryDirectory(prefix="rowferry-life-", dir=scratch_folder()) as name,
        ExitStack() as ending,
    ):
        Path(name).chmod(0o755)
        campaign = Campaign(arguments, Path(name).resolve(), ending)
        campaign.play()
    report = campaign.report
    report.show(with_kinds=not arguments.brief)
    verdict = f"{len(report.findings)} findings: FAILED" if report.findings else "no findings"
    print(
        f"\n{arguments.server} ({campaign.version}), seed {arguments.seed}: "
        f"{report.played.total()} events in {time.monotonic() - started:.0f} s; {verdict}"
    )
    return 1 if report.findings else 0


if __name__ == "__main__":
    sys.exit(main())
