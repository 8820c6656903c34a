"""A coordinator, the agent `site` behind a relay, and their databases. Labs share nothing but templates."""

import json
import shutil
import threading
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from client import Client, Json
from databases import Mariadb, Postgres, Server
from hosts import Host, Tools
from processes import Port
from promises import Broken, expect
from relay import Relay

ENGINES: dict[str, type[Server]] = {"postgres": Postgres, "mariadb": Mariadb}


class Templates:
    def __init__(self, folder: Path, engines: list[str]) -> None:
        self.engines, self._folder, self._lock = engines, folder, threading.Lock()

    def of(self, engine: str) -> Path:
        with self._lock:
            if not (self._folder / engine).exists():
                ENGINES[engine].make_template(self._folder / engine)
        return self._folder / engine


class Lab:
    def __init__(self, tools: Tools, templates: Templates, folder: Path, ending: ExitStack) -> None:
        self._tools, self._ending, self.folder = tools, ending, folder
        self.logs, self.files = folder / "logs", folder / "files"
        self.logs.mkdir()
        self.files.mkdir()
        self.sqlite_source = folder / "source.db"
        self.sqlite_source.touch()
        self._story = ending.enter_context((self.logs / "story.log").open("w", buffering=1))
        self.sources = {engine: self._serve(templates, engine, "source") for engine in templates.engines}
        self.targets = {engine: self._serve(templates, engine, "target") for engine in templates.engines}
        self._declare_connections()

        port = Port()
        ending.callback(port.close)
        self.link = Relay(port.number)
        ending.callback(self.link.close)
        address = ["--listen", f"127.0.0.1:{port.number}", "--advertise", f"127.0.0.1:{self.link.port}"]
        self.hub = self._host("hub", "coordinator", *address)
        self.site = self._host("site", "agent")
        # Takes the place of `site` under the same name, as a standby host would.
        self.standby = self._host("standby", "agent")
        self.client = Client(tools.rowferry, self.hub.data / "admin.yaml", self.note)

        self.hub.start()
        expect("the coordinator to start", lambda: self.hub.has_logged("listening on"))
        self.site.start("--join", self.client.call("agents", "invite", "site")["token"])
        expect("the agent to join", lambda: self.site.has_logged("connected to the coordinator"))
        for server in [*self.sources.values(), *self.targets.values()]:
            server.await_ready()

    def _serve(self, templates: Templates, engine: str, role: str) -> Server:
        name = f"{role}-{engine}"
        server = ENGINES[engine](templates.of(engine), self.folder / name, self.logs / f"{name}.log")
        self._ending.callback(server.close)
        return server

    def _declare_connections(self) -> None:
        connections: dict[str, Json] = {
            "source-sqlite": {"url": f"sqlite://{self.sqlite_source}"},
            "target-sqlite": {"url": f"sqlite://{self.files}/target.db", "writable": True},
            "target-avro": {"url": str(self.files), "writable": True},
        }
        for engine, server in self.sources.items():
            connections[f"source-{engine}"] = {"url": server.url(server.relay.port), "journal": True}
        for engine, server in self.targets.items():
            connections[f"target-{engine}"] = {"url": server.url(server.relay.port), "writable": True}
        (self.folder / "connections.yaml").write_text(json.dumps(connections))

    def _host(self, name: str, *arguments: str) -> Host:
        flags: list[str | Path] = [*arguments, "--connections", self.folder / "connections.yaml"]
        host = Host(self._tools, self.folder / name, self.logs / f"{name}.log", *flags)
        self._ending.callback(host.close)
        return host

    def note(self, text: str) -> None:
        print(f"{datetime.now(UTC):%FT%T.%fZ}", text, file=self._story)

    def check_alive(self) -> None:
        for host in (self.hub, self.site):
            if host.has_ended_by_itself():
                raise Broken(f"{host.name} has exited: {host.lines[-1][1].strip()}")

    def check_no_panic(self) -> None:
        for host in (self.hub, self.site, self.standby):
            if host.has_logged("panicked"):
                raise Broken(f"{host.name} has panicked")

    def await_online(self) -> None:
        def is_online() -> bool:
            self.check_alive()
            return self.client.is_online("site")

        expect("the agent to be online", is_online)

    def start_site(self) -> None:
        since = time.time()
        self.site.start()
        expect("the agent to connect", lambda: self.site.has_logged("connected to the coordinator", since))

    def back_up(self) -> None:
        shutil.rmtree(self.folder / "backup", ignore_errors=True)
        self.client.call("backup", "--data", self.hub.data, self.folder / "backup")

    def restore(self) -> None:
        self.note("the coordinator is restored from its backup")
        self.hub.kill()
        shutil.rmtree(self.hub.data)
        shutil.copytree(self.folder / "backup", self.hub.data)
        self.hub.start()
