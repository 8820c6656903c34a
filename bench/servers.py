"""Throwaway servers on loopback: PostgreSQL, and a rowferry coordinator with one remote agent."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import proxy

POSTGRES = Path(os.environ["ROWFERRY_PG_BIN"])
# PostgreSQL refuses to run as root.
SERVER_USER = 65534 if os.geteuid() == 0 else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(what: str, done: Callable[[], bool], seconds: float = 60, pause: float = 0.05) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)


def exit_on_signals(seconds: int) -> None:
    """Turns a signal or the time limit into an exception, on whose way out every process is ended."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    signal.signal(signal.SIGHUP, lambda *_: sys.exit("the terminal has gone"))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"gave up after {seconds} s; see --give-up"))
    signal.alarm(seconds)


@dataclass
class Process:
    pid: int

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def io(self) -> dict[str, int]:
        """Gives the kernel's counters of what all its threads have read and written."""
        lines = Path(f"/proc/{self.pid}/io").read_text().splitlines()
        return {name: int(count) for name, count in (line.split(": ") for line in lines)}

    def forget_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")


@contextmanager
def running(command: list[str | Path], log: Path, user: int | None = None) -> Iterator[Process]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, user=user, cwd="/")
    try:
        yield Process(process.pid)
    except (Exception, SystemExit):
        # The log goes with its temporary folder.
        print(f"{log} ends with:", *log.read_text().splitlines()[-6:], sep="\n  ", file=sys.stderr)
        raise
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(timeout=60)
        except subprocess.TimeoutExpired:
            print(f"{command[0]} did not stop within a minute, and is killed", file=sys.stderr)
            process.kill()
            process.wait()


@dataclass
class Postgres:
    port: int
    pid: int

    def url(self, database: str) -> str:
        return f"postgres://bench@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def command(self, database: str, *statements: str) -> list[str | Path]:
        settings = ["-XqAt", "-v", "ON_ERROR_STOP=1", "-c", "SET client_min_messages = warning"]
        commands = [f"--command={statement}" for statement in statements]
        return [POSTGRES / "psql", *settings, "-d", self.url(database), *commands]

    def sql(self, database: str, *statements: str) -> str:
        return subprocess.check_output(self.command(database, *statements), text=True).strip()


@contextmanager
def postgres(*settings: str) -> Iterator[Postgres]:
    """A server with default settings, so with fsync on, but for these."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        if SERVER_USER is not None:
            os.chown(folder, SERVER_USER, -1)
        initdb: list[str | Path] = [POSTGRES / "initdb", "-D", folder / "data", "-U", "bench", "-A", "trust"]
        subprocess.check_output([*initdb, "-E", "UTF8", "--no-locale"], user=SERVER_USER, cwd="/")
        options = ["-p", str(port), "-h", "127.0.0.1", "-k", "", *(f"--{setting}" for setting in settings)]
        command: list[str | Path] = [POSTGRES / "postgres", "-D", folder / "data", *options]
        with running(command, folder / "log", SERVER_USER) as server:
            ready: list[str | Path] = [POSTGRES / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_until("PostgreSQL", lambda: subprocess.call(ready) == 0)
            yield Postgres(port, server.pid)


@dataclass
class Client:
    binary: Path
    profile: Path

    def command(self, *arguments: str | Path) -> list[str | Path]:
        return [self.binary, "--json", "--profile", self.profile, *arguments]

    def call(self, *arguments: str | Path) -> Any:
        ended = subprocess.run(self.command(*arguments), stdout=subprocess.PIPE, text=True)
        if ended.returncode:
            sys.exit(f"{ended.stdout}\nthis failed: rowferry {' '.join(map(str, arguments))}")
        return json.loads(ended.stdout)

    def apply(self, name: str, *steps: dict[str, Any], **settings: Any) -> None:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as job:
            print(json.dumps({"name": name, "steps": steps, **settings}), file=job, flush=True)
            self.call("apply", job.name)


@dataclass
class Fleet:
    client: Client
    coordinator: Process
    agent: Process
    # The coordinator's data folder.
    hub: Path

    def services(self) -> dict[str, Process]:
        return {"agent": self.agent, "coordinator": self.coordinator}

    def is_online(self) -> bool:
        return [each["online"] for each in self.client.call("agents", "list")] == [True, True]


@dataclass
class Host:
    """What a coordinator or an agent is started with."""

    data: Path
    connections: dict[str, Any]
    flags: Sequence[str]
    # The process starts inside this context, which may enter a network namespace.
    network: Callable[[], AbstractContextManager[None]] = nullcontext

    @contextmanager
    def serving(self, binary: Path, service: str, *flags: str) -> Iterator[Process]:
        self.data.mkdir(exist_ok=True)
        (self.data / "connections.yaml").write_text(json.dumps(self.connections))
        command: list[str | Path] = [binary, service, "--data", self.data, *flags, *self.flags]
        with ExitStack() as stack:
            with self.network():
                process = stack.enter_context(running(command, self.data / "log"))
            yield process


@contextmanager
def joined(binary: Path, hub: Host, site: Host) -> Iterator[Fleet]:
    """Starts a coordinator and the agent `site`, and waits until that is online."""
    client = Client(binary, hub.data / "admin.yaml")
    with hub.serving(binary, "coordinator") as coordinator:
        wait_until("the coordinator", client.profile.exists)
        invite = client.call("agents", "invite", "site")["token"]
        with site.serving(binary, "agent", "--join", invite) as agent:
            started = Fleet(client, coordinator, agent, hub.data)
            wait_until("the agent", started.is_online, pause=0.5)
            yield started


@contextmanager
def fleet(
    binary: Path,
    database: Postgres,
    *,
    port: int = 0,
    coordinator_flags: Sequence[str] = (),
    agent_flags: Sequence[str] = (),
    files: tuple[Path, Path] | None = None,
) -> Iterator[Fleet]:
    """The agent `site` has the connection `source`, and the coordinator has `target`: the databases so named.

    `files` are the folders of the agent's connection `exports` and of the coordinator's `lake`.
    """
    of_hub = {"target": {"url": database.url("target"), "writable": True}}
    of_site = {"source": {"url": database.url("source"), "journal": True}}
    if files:
        of_site["exports"] = {"url": str(files[0])}
        of_hub["lake"] = {"url": str(files[1]), "writable": True}
    with tempfile.TemporaryDirectory() as folder:
        hub = Host(Path(folder, "hub"), of_hub, ["--listen", f"127.0.0.1:{port}", *coordinator_flags])
        site = Host(Path(folder, "site"), of_site, agent_flags)
        with joined(binary, hub, site) as started:
            yield started


@dataclass
class LinkedFleet(Fleet):
    link: proxy.Proxy


@contextmanager
def linked_fleet(
    binary: Path,
    database: Postgres,
    bytes_per_second: float = math.inf,
    round_trip: float = 0,
    files: tuple[Path, Path] | None = None,
) -> Iterator[LinkedFleet]:
    """A fleet whose agent reaches the coordinator through a proxy. The client does not."""
    port = free_port()
    with proxy.before(port, bytes_per_second, round_trip) as link:
        route = ["--coordinator", f"https://127.0.0.1:{link.port}"]
        with fleet(binary, database, port=port, agent_flags=route, files=files) as plain:
            yield LinkedFleet(**vars(plain), link=link)
