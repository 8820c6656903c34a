"""Throwaway servers on loopback: PostgreSQL, and a rowferry coordinator with one remote agent."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

POSTGRES = Path(os.environ["ROWFERRY_PG_BIN"])
# PostgreSQL refuses to run as root.
SERVER_USER = 65534 if os.geteuid() == 0 else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(what: str, done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not start")
        time.sleep(0.05)


@dataclass
class Process:
    pid: int

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def running(command: list[str | Path], log: Path, user: int | None = None) -> Iterator[Process]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, user=user, cwd="/")
    try:
        yield Process(process.pid)
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


@dataclass
class Postgres:
    port: int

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
        with running([POSTGRES / "postgres", "-D", folder / "data", *options], folder / "log", SERVER_USER):
            ready: list[str | Path] = [POSTGRES / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_until("PostgreSQL", lambda: subprocess.call(ready) == 0)
            yield Postgres(port)


@dataclass
class Client:
    binary: Path
    profile: Path

    def call(self, *arguments: str | Path) -> Any:
        return json.loads(
            subprocess.check_output([self.binary, "--json", "--profile", self.profile, *arguments])
        )


@dataclass
class Fleet:
    client: Client
    coordinator: Process
    agent: Process


@contextmanager
def fleet(binary: Path, folder: Path, source: str, target: str) -> Iterator[Fleet]:
    """The agent `site` has the connection `source`, and the coordinator has `target`."""
    hub, site = folder / "hub", folder / "site"
    for data, connections in [
        (hub, {"target": {"url": target, "writable": True}}),
        (site, {"source": {"url": source, "journal": True}}),
    ]:
        data.mkdir()
        (data / "connections.yaml").write_text(json.dumps(connections))
    client = Client(binary, hub / "admin.yaml")
    with running(
        [binary, "coordinator", "--data", hub, "--listen", "127.0.0.1:0"], hub / "log"
    ) as coordinator:
        wait_until("the coordinator", client.profile.exists)
        token = client.call("agents", "invite", "site")["token"]
        with running([binary, "agent", "--data", site, "--join", token], site / "log") as agent:
            wait_until(
                "the agent",
                lambda: [each["online"] for each in client.call("agents", "list")] == [True, True],
            )
            yield Fleet(client, coordinator, agent)
