"""A retail chain: a coordinator with its warehouse, a head office, and sites with an agent each."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import pipelines
from client import Client, Json
from engines import Database, MariadbDatabase, PostgresDatabase, ServerDatabase, SqliteDatabase
from pipelines import Pace
from processes import Port, Process
from promises import Broken
from relay import Relay
from shop_servers import Servers
from shops import Exports, HeadOffice, Shop
from webhook import Webhook

# Nothing is timed. This only ends the wait for an event that will never come.
PATIENCE_SECONDS = 180
POLL_SECONDS = 0.3
CITY_AS_BEFORE = {"rename": {"town": "city"}}


@dataclass
class SitePlan:
    """What a site needs for the faults that will strike it."""

    name: str
    engine: str
    is_old: bool
    has_own_server: bool = False
    has_relay: bool = False
    has_backup: bool = False
    has_override: bool = False
    jobs: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.jobs = [job for job in pipelines.TABLES if job != "changes" or self.engine != "sqlite"]


class Site:
    def __init__(self, plan: SitePlan, folder: Path, database: Database, style: int, seed: int) -> None:
        self.plan = plan
        self.name = plan.name
        self.folder = folder
        self.database = database
        self.shop = Shop(database, Random(f"{seed} shop {plan.name}"))
        self.exports = Exports(folder / "exports", style, Random(f"{seed} exports {plan.name}"))
        self.relay: Relay
        self.agent: Process

    @property
    def server_database(self) -> ServerDatabase:
        assert isinstance(self.database, ServerDatabase)
        return self.database

    def declare_connections(self) -> None:
        pos = {"url": self.database.url(), "writable": True}
        if "changes" in self.plan.jobs:
            pos["journal"] = True
        connections = {"pos": pos, "exports": {"url": str(self.exports.folder)}}
        (self.folder / "connections.yaml").write_text(json.dumps(connections))

    def reload_connections(self) -> None:
        self.declare_connections()
        self.agent.signal(signal.SIGHUP)


class Chain:
    """Everything keeps its log in `folder`, in a file whose name ends in `.log`."""

    def __init__(self, plans: list[SitePlan], pace: Pace, seed: int, folder: Path, ending: ExitStack) -> None:
        self.pace = pace
        self.tick = 0
        self._folder = folder
        self._ending = ending
        self._next_write = 0.0
        self._story = ending.enter_context((folder / "story.log").open("w", buffering=1))
        self._servers = Servers(folder, ending)
        self.warehouse = PostgresDatabase(self._servers.get("postgres", "warehouse"), "warehouse")
        self.warehouse.run(*pipelines.WAREHOUSE)
        office = PostgresDatabase(self._servers.get("postgres", "all"), "office")
        self.office = HeadOffice(office, [plan.name for plan in plans], Random(f"{seed} office"))
        self.sites = {plan.name: self._make_site(plan, index, seed) for index, plan in enumerate(plans)}
        self.overrides: Json = {plan.name: CITY_AS_BEFORE for plan in plans if plan.has_override}
        self.webhook = Webhook(folder / "webhook.log")
        ending.callback(self.webhook.close)
        self.coordinator: Process
        self.client: Client

    def _make_site(self, plan: SitePlan, index: int, seed: int) -> Site:
        folder = self._folder / plan.name
        folder.mkdir()
        database: Database
        if plan.engine == "sqlite":
            database = SqliteDatabase(folder / "pos.db")
        else:
            server = self._servers.get(plan.engine, plan.name if plan.has_own_server else "all")
            kind = PostgresDatabase if plan.engine == "postgres" else MariadbDatabase
            database = kind(server, plan.name.replace("-", "_"))
        self._ending.callback(database.disconnect)
        site = Site(plan, folder, database, index, seed)
        if plan.has_relay:
            site.relay = Relay(site.server_database.port)
            self._ending.callback(site.relay.close)
            site.server_database.port = site.relay.port
        site.declare_connections()
        return site

    def start(self, rowferry: Path, old_agent: Path | None) -> None:
        """Starts the coordinator and the agents, and applies the jobs."""
        self.write()
        for site in self.sites.values():
            if site.plan.has_backup:
                site.database.back_up()
        self._start_coordinator(rowferry)
        invites: dict[str, str] = {}
        for site in self.sites.values():
            joining: list[str | Path]
            if site.plan.is_old and old_agent is not None:
                joining = [old_agent, "agent", "--join", self._invite(site.name)]
            else:
                pattern = f"{site.plan.engine}-*"
                if pattern not in invites:
                    invites[pattern] = self._invite(pattern, "--uses", str(len(self.sites)))
                joining = [rowferry, "agent", "--join", invites[pattern], "--name", site.name]
            site.agent = self._start_process(site.name, joining, site.folder)

        def not_joined() -> list[str]:
            agents = [site.agent for site in self.sites.values()]
            return [agent.name for agent in agents if not agent.has_logged("connected to the coordinator")]

        self.wait_for("the agents to join", not_joined)
        for job in pipelines.TABLES:
            self.apply(job)

    def _start_coordinator(self, rowferry: Path) -> None:
        folder = self._folder / "coordinator"
        folder.mkdir()
        connections = {
            "warehouse": {"url": self.warehouse.url(), "writable": True},
            "office": {"url": self.office.database.url(), "journal": True},
        }
        (folder / "connections.yaml").write_text(json.dumps(connections))
        port = Port()
        self._ending.callback(port.close)
        flags = ["--listen", f"127.0.0.1:{port.number}", "--webhook", self.webhook.url, "--silence", "3s"]
        self.coordinator = self._start_process("coordinator", [rowferry, "coordinator", *flags], folder)
        self.client = Client(rowferry, folder / "data/admin.yaml", self.note)
        self.await_coordinator(since=0)

    def await_coordinator(self, since: float) -> None:
        self.wait_until(
            "the coordinator to listen", lambda: self.coordinator.has_logged("listening on", since)
        )

    def _invite(self, *arguments: str) -> str:
        return str(self.client.call("agents", "invite", *arguments, "--label", "kind=store")["token"])

    def _start_process(self, name: str, command: list[str | Path], folder: Path) -> Process:
        places: list[str | Path] = ["--data", folder / "data", "--connections", folder / "connections.yaml"]
        process = Process(["env", "-i", *command, *places], self._folder / f"{name}.log")
        self._ending.callback(process.kill)
        process.start()
        return process

    def apply(self, job: str) -> None:
        file = self._folder / f"{job}.yaml"
        file.write_text(json.dumps(pipelines.define_jobs(self.pace, self.overrides)[job]))
        self.client.call("apply", file)

    def note(self, text: str) -> None:
        print(f"{datetime.now(UTC):%FT%T.%fZ}", text, file=self._story)

    def write(self) -> None:
        self.tick += 1
        self.office.write(self.tick)
        for site in self.sites.values():
            site.shop.write(self.tick)
            site.exports.write(self.tick)
        self._next_write = time.monotonic() + self.pace.between_writes

    def wait_for(self, what: str, lacking: Callable[[], list[str]], keeps_writing: bool = True) -> None:
        """Waits until `lacking` has nothing more to say."""
        self.note(f"at tick {self.tick}, waiting for {what}")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while complaints := lacking():
            self.check_processes()
            if time.monotonic() > deadline:
                raise Broken("\n  ".join([f"waited {PATIENCE_SECONDS} s for {what}:", *complaints[:20]]))
            if keeps_writing and time.monotonic() >= self._next_write:
                self.write()
            time.sleep(POLL_SECONDS)

    def wait_until(self, what: str, has_happened: Callable[[], bool]) -> None:
        self.wait_for(what, lambda: [] if has_happened() else ["it has not happened"])

    def _processes(self) -> list[Process]:
        return [self.coordinator, *(site.agent for site in self.sites.values() if hasattr(site, "agent"))]

    def check_processes(self) -> None:
        for process in self._processes():
            if process.has_ended_by_itself():
                last_lines = "".join(line for _, line in process.lines[-3:])
                raise Broken(f"{process.name} has exited: {last_lines}")

    def check_no_panic(self) -> None:
        for process in self._processes():
            if process.has_logged("panicked"):
                raise Broken(f"{process.name} has panicked")
