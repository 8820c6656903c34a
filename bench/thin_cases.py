"""The cases of the benchmark `thin`. Each has a link, a coordinator and an agent of its own."""

import json
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import servers
import sqlite_tables
import thin_link
import thin_socket
from thin_link import Link, Shape
from thin_socket import Passage

# After this time without a large packet, and the time of a full queue, a transfer counts as stopped.
QUIET_SECONDS = 10
# An idle link is measured only once the last run's reports and clean-up have passed.
SETTLE_SECONDS = 15
HOURS_PER_MONTH = 30 * 24


@dataclass(frozen=True)
class Noise:
    """The size of a table that cannot be compressed."""

    rows: int
    cell_bytes: int = 1000

    def scaled(self, scale: float) -> "Noise":
        if self.rows == 1:
            return replace(self, cell_bytes=round(self.cell_bytes * scale))
        return replace(self, rows=max(2, round(self.rows * scale)))


@dataclass(frozen=True)
class Source:
    """An SQLite file with the table `noise`, and the size of the work table that a transfer makes of it."""

    path: Path
    stored_bytes: int


def noise_steps(is_up: bool, source: str = "source") -> list[dict[str, Any]]:
    reader, writer = ("site", "local") if is_up else ("local", "site")
    return [
        {"transfer": "read", "agent": reader, "from": source, "table": "noise"},
        {"load": "noise", "agent": writer, "to": "target", "type": "insert"},
    ]


@dataclass
class Pair:
    """A coordinator and an agent at the two ends of a link. Either can read `source` and write `target`."""

    link: Link
    fleet: servers.Fleet
    source: Path
    target: Path

    def start(self, is_up: bool) -> str:
        self.fleet.client.apply("bench", *noise_steps(is_up))
        return str(self.fleet.client.call("start", "bench")["run"])

    def follow(self, *arguments: str, state: str = "succeeded") -> Any:
        """Runs a command that prints a run's receipt at its end, and fails unless the run has this state."""
        ended = subprocess.run(self.fleet.client.command(*arguments), stdout=subprocess.PIPE, text=True)
        receipt = json.loads(ended.stdout or "{}")
        if receipt.get("state") != state:
            errors = [each["error"] for each in [receipt, *receipt.get("steps", [])] if each.get("error")]
            sys.exit(f"the run's state is {receipt.get('state')}: {errors}")
        return receipt

    def verify(self) -> None:
        sqlite_tables.verify(self.source, self.target, "noise", "id, cell")

    def wait_until_busy(self, is_up: bool) -> None:
        """Waits until the link has carried 20 seconds' worth of rows, so that its queue may be full."""
        direction = self.link.up if is_up else self.link.down
        enough = direction.carried + 20 * direction.shape.bytes_per_second()
        servers.wait_until("the transfer to fill the link", lambda: direction.carried > enough, seconds=120)


@dataclass
class Setting:
    binary: Path
    # The case's own folder.
    folder: Path
    source: Source

    @contextmanager
    def pair(
        self, link: Link, agent_flags: tuple[str, ...] = (), more_at_site: dict[str, Any] | None = None
    ) -> Iterator[Pair]:
        """The block runs at the hub's end, so what a client says does not cross the link."""
        target = self.folder / "target.db"
        connections = {
            "source": sqlite_tables.connection(self.source.path),
            "target": sqlite_tables.connection(target, writable=True),
        }
        hub = servers.Host(self.folder / "hub", connections, ["--listen", f"{thin_link.HUB_ADDRESS}:7420"])
        at_site = connections | (more_at_site or {})
        site = servers.Host(self.folder / "site", at_site, agent_flags, link.site.entered)
        with link.hub.entered(), servers.joined(self.binary, hub, site) as fleet:
            yield Pair(link, fleet, self.source.path, target)


@dataclass
class Case(ABC):
    TITLE: ClassVar[str]
    COLUMNS: ClassVar[list[str]]

    name: str
    shape: Shape
    noise: Noise
    # The figures by column. A case that fails keeps those that it has reached.
    found: dict[str, str] = field(default_factory=dict, init=False)

    @abstractmethod
    def measure(self, setting: Setting) -> None:
        """Fills `found`, and fails if a run fails or the wrong rows arrive."""


@dataclass
class Steady(Case):
    TITLE = "A table over a link without faults. The share is the socket's time over the whole run's:"
    COLUMNS = ["stored MB", "socket, s", "its % of the link", "rowferry, s", "% of the socket's rate"]
    COLUMNS += ["socket, IP MB", "rowferry, IP MB", "times the socket's bytes", "new connections"]

    is_up: bool
    reset_every: float | None = None
    plain: Passage | None = field(default=None, init=False)

    def measure(self, setting: Setting) -> None:
        size = setting.source.stored_bytes
        self.found["stored MB"] = f"{size / 1e6:.2f}"
        with thin_link.link(self.shape) as link, setting.pair(link) as pair:
            pair.fleet.client.apply("bench", *noise_steps(self.is_up))
            # The socket has a twin of the link, so that both can run at the same time.
            beside = threading.Thread(target=self.run_socket, args=[size], daemon=True)
            beside.start()
            ours = self.run(pair)
            beside.join()
            pair.verify()
        if self.plain is None:
            sys.exit("the plain socket failed")
        if ours.carried < size:
            sys.exit("the rows went around the link")
        if self.reset_every and not link.resets:
            sys.exit("the run ended before the first break")
        self.found["rowferry, s"] = f"{ours.seconds:.1f}"
        self.found["% of the socket's rate"] = f"{100 * self.plain.seconds / ours.seconds:.1f}"
        self.found["times the socket's bytes"] = f"{ours.carried / self.plain.carried:.2f}"

    def run_socket(self, size: int) -> None:
        plain = thin_socket.carry(self.shape, self.is_up, size, self.reset_every)
        self.plain = plain
        self.found["socket, s"] = f"{plain.seconds:.1f}"
        share = size / plain.seconds / self.shape.bytes_per_second()
        self.found["its % of the link"] = f"{100 * share:.1f}"
        self.found["socket, IP MB"] = f"{plain.carried / 1e6:.2f}"

    def run(self, pair: Pair) -> Passage:
        link = pair.link
        before = link.carried()
        dials_before = len(link.up.dials)
        started = time.monotonic()
        try:
            with link.resetting(self.reset_every):
                pair.follow("start", "bench", "--wait")
                return Passage(time.monotonic() - started, link.carried() - before)
        finally:
            self.found["rowferry, IP MB"] = f"{(link.carried() - before) / 1e6:.2f}"
            self.found["new connections"] = str(len(link.up.dials) - dials_before)


class Breaks(Steady):
    TITLE = "A table over a link that resets all connections again and again, beside a socket that resumes:"


@dataclass
class Cancel(Case):
    TITLE = "The seconds from `rowferry cancel` of a transfer that fills the link, until:"
    COLUMNS = ["the run has ended", "the last rows have left the link", "new connections"]

    is_up: bool

    def measure(self, setting: Setting) -> None:
        with thin_link.link(self.shape) as link, setting.pair(link) as pair:
            direction = link.up if self.is_up else link.down
            run = pair.start(self.is_up)
            pair.wait_until_busy(self.is_up)
            dials_before = len(link.up.dials)
            started = time.monotonic()
            pair.fleet.client.call("cancel", run)
            pair.follow("runs", "watch", run, state="cancelled")
            self.found["the run has ended"] = f"{time.monotonic() - started:.1f}"

            def is_quiet() -> bool:
                since = max(started, direction.last_large_packet_at)
                return time.monotonic() > since + QUIET_SECONDS + self.shape.queue_seconds

            servers.wait_until("the link to go quiet", is_quiet, seconds=300)
            drained = max(0, direction.last_large_packet_at - started)
            self.found["the last rows have left the link"] = f"{drained:.1f}"
            self.found["new connections"] = str(len(link.up.dials) - dials_before)
            if sqlite_tables.count(pair.target, "noise"):
                sys.exit("the cancelled run has loaded rows")


@dataclass
class BlackHole(Case):
    TITLE = "A black hole lasts until both sides have noticed it. The seconds from the last packet until:"
    COLUMNS = ["the agent dials again", "it is shown as offline", "from its end: online again"]

    is_up: bool
    is_busy: bool

    def measure(self, setting: Setting) -> None:
        with thin_link.link(self.shape) as link, setting.pair(link) as pair:
            if self.is_busy:
                run = pair.start(self.is_up)
                pair.wait_until_busy(self.is_up)
                self.interrupt(pair)
            else:
                wait_for_keep_alive(link)
                self.interrupt(pair)
                run = pair.start(self.is_up)
            pair.follow("runs", "watch", run)
            pair.verify()

    def interrupt(self, pair: Pair) -> None:
        link = pair.link
        if not pair.fleet.is_online():
            sys.exit("the agent was offline before the black hole")
        dials_before = len(link.up.dials)
        link.silence()
        began = link.last_packet_at()
        servers.wait_until("`offline`", lambda: not pair.fleet.is_online(), seconds=120, pause=0.5)
        self.found["it is shown as offline"] = f"{time.monotonic() - began:.1f}"
        servers.wait_until("the agent to dial", lambda: len(link.up.dials) > dials_before, seconds=120)
        self.found["the agent dials again"] = f"{link.up.dials[dials_before] - began:.1f}"
        link.restore()
        ended = time.monotonic()
        servers.wait_until("`online`", pair.fleet.is_online, seconds=120, pause=0.5)
        self.found["from its end: online again"] = f"{time.monotonic() - ended:.1f}"


def wait_for_keep_alive(link: Link) -> None:
    """Returns in the pause after a keep-alive, since a link that dies then takes longest to notice."""
    time.sleep(SETTLE_SECONDS)
    before = link.carried()

    def has_passed() -> bool:
        return link.carried() > before and time.monotonic() > link.last_packet_at() + 2

    servers.wait_until("a keep-alive", has_passed)


@dataclass
class Idle(Case):
    TITLE = "The IP bytes of an agent with an idle continuous job, in both directions. A month has 30 days:"
    COLUMNS = ["window, s", "packets", "bytes up", "bytes down", "MB an hour", "MB a month"]
    COLUMNS += ["new connections", "then a new row, s"]

    is_journal: bool
    agent_flags: tuple[str, ...]
    seconds: int

    def measure(self, setting: Setting) -> None:
        with ExitStack() as stack:
            link = stack.enter_context(thin_link.link(self.shape))
            if self.is_journal:
                with link.site.entered():
                    database = stack.enter_context(servers.postgres("wal_level=logical"))
                shop = {"url": database.url("postgres"), "journal": True}
                read, load_type = {"mode": "journal"}, "apply"

                def execute(statement: str) -> None:
                    with link.site.entered():
                        database.sql("postgres", statement)
            else:
                shop = sqlite_tables.connection(setting.folder / "shop.db")
                read, load_type = {"cursor": "id"}, "insert"

                def execute(statement: str) -> None:
                    sqlite_tables.execute(setting.folder / "shop.db", statement)

            execute("CREATE TABLE sales (id integer PRIMARY KEY, cents integer)")
            execute("INSERT INTO sales VALUES (1, 100)")
            pair = stack.enter_context(setting.pair(link, self.agent_flags, {"shop": shop}))
            transfer = {"transfer": "read", "agent": "site", "from": "shop", "table": "sales"} | read
            load = {"load": "sales", "to": "target", "type": load_type}
            pair.fleet.client.apply("bench", transfer, load, schedule="continuous")
            wait_for_sales(pair, [(1, 100)])
            time.sleep(SETTLE_SECONDS)
            self.count_bytes(link)

            # A new row shows that the job was still watching.
            started = time.monotonic()
            execute("INSERT INTO sales VALUES (2, 250)")
            wait_for_sales(pair, [(1, 100), (2, 250)])
            self.found["then a new row, s"] = f"{time.monotonic() - started:.1f}"

    def count_bytes(self, link: Link) -> None:
        def counters() -> list[int]:
            packets = link.up.packets + link.down.packets
            return [packets, link.up.carried, link.down.carried, len(link.up.dials)]

        before = counters()
        time.sleep(self.seconds)
        packets, up, down, dials = (now - then for now, then in zip(counters(), before, strict=True))
        if not packets:
            sys.exit("the window held no keep-alive, so it is too short; see --idle-seconds")
        hourly = (up + down) / 1e6 * 3600 / self.seconds
        self.found |= {
            "window, s": str(self.seconds),
            "packets": str(packets),
            "bytes up": f"{up:,}",
            "bytes down": f"{down:,}",
            "MB an hour": f"{hourly:.3f}",
            "MB a month": f"{hourly * HOURS_PER_MONTH:.1f}",
            "new connections": str(dials),
        }


def wait_for_sales(pair: Pair, expected: list[tuple[int, int]]) -> None:
    def has_all() -> bool:
        return sqlite_tables.count(pair.target, "sales") >= len(expected)

    servers.wait_until("the rows of `sales`", has_all, pause=0.2)
    if sqlite_tables.rows(pair.target, "SELECT id, cents FROM sales ORDER BY id") != expected:
        sys.exit("the target sales has other rows than the source")
