"""The jobs that the campaign runs, and how it runs them."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from catalog import FEED, LINKED, SHOP, Table
from findings import Fault, Finding

# A run of these small tables takes about a second, so one that takes this long will never end.
RUN_SECONDS = 150

Settings = dict[str, object]


@dataclass
class Flow:
    """A transfer with its load. Advice may change the keys of either."""

    name: str
    source_schema: str
    target_schema: str
    transfer: Settings
    load: Settings
    # The source's tables that it copies, or None for all of its schema.
    only: tuple[str, ...] | None
    # Tables that have gone, and that a run has advised to leave out.
    left_out: set[str] = field(default_factory=set)
    # Tables that cannot be loaded, and that stay left out for the rest of the era.
    given_up: set[str] = field(default_factory=set)

    @property
    def load_name(self) -> str:
        return f"{self.name}-load"

    @property
    def is_cursor(self) -> bool:
        return "cursor" in self.transfer

    def copies(self, table: Table) -> bool:
        is_named = self.only is None or table.name in self.only
        return table.schema == self.source_schema and is_named and table.name not in self.given_up

    def steps(self) -> list[Settings]:
        transfer = {"transfer": self.name, "from": self.source_schema, **self.transfer}
        if not self.is_cursor:
            patterns = [f"{SHOP}.{name}" for name in self.only or ["*"]]
            transfer["tables"] = patterns + [
                f"!{SHOP}.{name}" for name in sorted(self.left_out | self.given_up)
            ]
        load = {"load": self.load_name, "to": f"to-{self.target_schema}", "drift": "add", **self.load}
        return [transfer, load]


def journal(name: str, only: tuple[str, ...] | None) -> Flow:
    transfer: Settings = {"mode": "journal"}
    return Flow(name, SHOP, name, transfer, {"table": f"{name}.{{table}}", "type": "apply"}, only)


def cursor(table: str, column: str, load_type: str) -> Flow:
    transfer: Settings = {"table": f"{FEED}.{table}", "cursor": column}
    return Flow(table, FEED, FEED, transfer, {"table": f"{FEED}.{table}", "type": load_type}, (table,))


@dataclass(frozen=True)
class Stop:
    """The error of a step, or of a run that did not begin."""

    flow: Flow
    is_load: bool
    code: str
    message: str
    # The reset that the message advises, ready to be pasted. The first release gives none.
    command: str | None


def read_stop(flow: Flow, is_load: bool, error: dict[str, str]) -> Stop:
    return Stop(flow, is_load, error["code"], error["message"], error.get("command"))


@dataclass
class Outcome:
    succeeded: list[Flow] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Job:
    def __init__(self, rowferry: Path, folder: Path, schema: str, flows: list[Flow]) -> None:
        self._rowferry = rowferry
        self._folder = folder
        self.schema = schema
        self.flows = flows
        self.file = f"{schema}.yaml"

    def run(self, meanwhile: Callable[[float], None]) -> Outcome:
        """Calls `meanwhile` again and again with the seconds that the run has taken."""
        steps = [step for flow in self.flows for step in flow.steps()]
        (self._folder / self.file).write_text(yaml.safe_dump({"name": self.schema, "steps": steps}))
        status, output, errors = self.command(["run", self.file, "--json"], meanwhile)
        if status not in (0, 1, 2, 3) or not output:
            raise Finding(Fault.CRASH, f"`rowferry run` ended with status {status}: {errors[-500:]}")
        receipt = json.loads(output)
        if "steps" not in receipt:
            return Outcome(stops=[read_stop(self.flows[0], False, receipt["error"])])

        outcome = Outcome()
        for flow in self.flows:
            entries = [entry for entry in receipt["steps"] if entry["name"] in (flow.name, flow.load_name)]
            if status == 0 or all(entry["state"] == "succeeded" for entry in entries):
                outcome.succeeded.append(flow)
            for entry in entries:
                outcome.notes += entry["notes"]
                if error := entry["error"]:
                    is_load = entry["name"] == flow.load_name
                    outcome.stops.append(read_stop(flow, is_load, error))
        if status != 0 and not outcome.stops:
            raise Finding(Fault.NO_ADVICE, f"the run ended as {receipt['state']}, and no step has an error")
        return outcome

    def command(self, arguments: list[str], meanwhile: Callable[[float], None]) -> tuple[int, str, str]:
        """Gives the exit status, the output and the errors."""
        started = time.monotonic()
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            command: list[str | Path] = [self._rowferry, *arguments]
            child = subprocess.Popen(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
            )
            try:
                while child.poll() is None:
                    seconds = time.monotonic() - started
                    if seconds > RUN_SECONDS:
                        raise Finding(Fault.CRASH, f"`rowferry {' '.join(arguments)}` did not end")
                    meanwhile(seconds)
                    time.sleep(0.01)
            finally:
                child.kill()
                child.wait()
            output.seek(0)
            errors.seek(0)
            return child.returncode, output.read(), errors.read()


def make_flows() -> list[Flow]:
    return [
        journal("plain", None),
        journal("linked", LINKED),
        cursor("visit", "id", "insert"),
        cursor("account", "changed_at", "upsert"),
        cursor("reading", "changed_at", "insert"),
    ]


def make_jobs(rowferry: Path, folder: Path, without: list[str]) -> list[Job]:
    """One job has the journals and another the cursors, since starting a process is much of a run's cost."""
    jobs = []
    for schema in (SHOP, FEED):
        flows = [flow for flow in make_flows() if flow.source_schema == schema and flow.name not in without]
        if flows:
            jobs.append(Job(rowferry, folder, schema, flows))
    return jobs
