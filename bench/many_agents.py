"""A coordinator with a growing number of real agents on loopback, and what the coordinator spends on them."""

import itertools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import servers

PATTERN = "site-*"
# Agents join this many at a time, so that none of them gives up waiting for its turn.
WAVE = 100
# An agent's private memory and page tables, and the files and sockets that the coordinator has open for it.
MIB_PER_AGENT = 12
FILES_PER_AGENT = 4


@dataclass
class Usage:
    """What the coordinator has used, and what has happened to it, between two moments."""

    seconds: float = 0
    cpu: float = 0
    # Bytes that went to the disk, in whole pages.
    write_bytes: int = 0
    # Bytes that were passed to `write` and its like, which includes some of those for sockets.
    wchar: int = 0
    resident_before_mib: float = 0
    peak_mib: float = 0
    dropped_sessions: int = 0

    def percent_of_core(self) -> float:
        return 100 * self.cpu / self.seconds


@dataclass
class Fleet:
    """Each site has the SQLite file `shop` and the PostgreSQL database `pos`. The hub has `warehouse`."""

    client: servers.Client
    coordinator: servers.Process
    folder: Path
    source: servers.Postgres
    warehouse: servers.Postgres
    invite: str
    niceness: int
    agents: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    def shop(self, site: str) -> Path:
        return self.folder / site / "shop.db"

    def grow(self, size: int) -> None:
        if size <= len(self.agents):
            return
        started = time.perf_counter()
        while len(self.agents) < size:
            for _ in range(min(WAVE, size - len(self.agents))):
                self.start_agent(f"site-{len(self.agents) + 1:04}")
            servers.wait_until("the agents to join", lambda: self.count_offline() == 0, pause=0.5)
        print(f"\nThe fleet has grown to {size:,} in {time.perf_counter() - started:.1f} s.", flush=True)

    def start_agent(self, site: str) -> None:
        data = self.folder / site
        data.mkdir()
        connections = {
            "shop": {"url": f"sqlite://{self.shop(site)}"},
            "pos": {"url": self.source.url("postgres"), "journal": True},
        }
        (data / "connections.yaml").write_text(json.dumps(connections))
        command: list[str | Path] = ["nice", "-n", str(self.niceness), self.client.binary, "agent"]
        command += ["--data", data, "--join", self.invite, "--name", site]
        # A thread for each core of a large host, times a thousand agents, would use up the process ids.
        environment = {**os.environ, "TOKIO_WORKER_THREADS": "2"}
        with (data / "log").open("w") as log:
            self.agents[site] = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd="/")

    def kill_agents(self) -> None:
        for agent in self.agents.values():
            agent.kill()
        for agent in self.agents.values():
            agent.wait()

    def count_offline(self) -> int:
        for site, agent in self.agents.items():
            if agent.poll() is not None:
                log = (self.folder / site / "log").read_text()
                sys.exit(f"{log[-2000:]}\nagent {site} has ended with status {agent.returncode}")
        online = {each["name"] for each in self.client.call("agents", "list") if each["online"]}
        return len(self.agents.keys() - online)

    def count_sessions(self) -> int:
        """Counts the sessions that sites have ever opened. Only the coordinator's log knows them all."""
        log = (self.folder / "hub/log").read_text()
        sessions = len(re.findall(r"agent `site-\d+` is online", log))
        if sessions < len(self.agents):
            sys.exit("the coordinator's log does not say `is online` for each session; unset ROWFERRY_LOG")
        return sessions

    @contextmanager
    def metered(self) -> Iterator[Usage]:
        """Gives the coordinator's usage during the block, which is filled in when the block ends."""
        servers.wait_until("the agents to be online", lambda: self.count_offline() == 0, pause=0.5)
        sessions = self.count_sessions()
        self.coordinator.forget_peak()
        usage = Usage(resident_before_mib=self.coordinator.peak_mib())
        io_before = self.coordinator.io()
        cpu_before = self.coordinator.cpu_seconds()
        started = time.perf_counter()
        yield usage
        usage.seconds = time.perf_counter() - started
        usage.cpu = self.coordinator.cpu_seconds() - cpu_before
        io_after = self.coordinator.io()
        usage.write_bytes = io_after["write_bytes"] - io_before["write_bytes"]
        usage.wchar = io_after["wchar"] - io_before["wchar"]
        usage.peak_mib = self.coordinator.peak_mib()
        # An agent that has lost its session has either opened another, or is still offline.
        reconnected = self.count_sessions() - sessions
        usage.dropped_sessions = reconnected + self.count_offline()


NUMBERS = itertools.count(1)


def new_name(stem: str) -> str:
    """Gives a name for a job and its tables that no earlier measurement has used."""
    return f"{stem}_{next(NUMBERS)}"


def check_room(agents: int) -> None:
    """Refuses a fleet that this machine cannot hold, before anything is started."""
    available_mib = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) // 1024
    if available_mib < agents * MIB_PER_AGENT:
        sys.exit(f"{agents} agents need {agents * MIB_PER_AGENT} MiB, and {available_mib} MiB are available")
    # The coordinator raises its own soft limit to the hard one.
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < agents * FILES_PER_AGENT:
        sys.exit(f"{agents} agents need {agents * FILES_PER_AGENT} open files, and `ulimit -Hn` is {files}")


@contextmanager
def fleet(
    binary: Path, source: servers.Postgres, warehouse: servers.Postgres, capacity: int, niceness: int
) -> Iterator[Fleet]:
    """Starts a coordinator without agents, whose fleet can grow to `capacity` sites."""
    with tempfile.TemporaryDirectory() as name:
        hub = Path(name, "hub")
        hub.mkdir()
        connections = {"warehouse": {"url": warehouse.url("postgres"), "writable": True}}
        (hub / "connections.yaml").write_text(json.dumps(connections))
        client = servers.Client(binary, hub / "admin.yaml")
        # Linux shares the cores between sessions first. In the agents' session, a thousand of them would
        # outweigh the coordinator whatever their niceness.
        command: list[str | Path] = ["setsid", binary, "coordinator", "--data", hub]
        command += ["--listen", "127.0.0.1:0"]
        with servers.running(command, hub / "log") as coordinator:
            servers.wait_until("the coordinator", client.profile.exists)
            invite = client.call("agents", "invite", PATTERN, "--uses", str(capacity))["token"]
            started = Fleet(client, coordinator, Path(name), source, warehouse, invite, niceness)
            try:
                yield started
            finally:
                started.kill_agents()
