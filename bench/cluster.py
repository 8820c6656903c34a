"""What a coordinator spends on a byte and on a run with each store, and what losing the leader costs."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import drivers
import parts
import servers
import tables
from report import Figure, spread, table
from workloads import WORKLOADS

KEY = "benchmark"
SMALL_RUNS = 100


@contextmanager
def bucket() -> Iterator[str]:
    """Gives the URL of an empty work store in a throwaway MinIO."""
    with tempfile.TemporaryDirectory() as name:
        address = f"127.0.0.1:{servers.free_port()}"
        Path(name, "data/work").mkdir(parents=True)
        settings = [
            f"MINIO_ROOT_USER={KEY}",
            f"MINIO_ROOT_PASSWORD={KEY}",
            "MINIO_UPDATE=off",
            "MINIO_BROWSER=off",
        ]
        serve = [os.environ["ROWFERRY_MINIO"], "server", f"{name}/data", "--address", address]
        with servers.running(["env", *settings, *serve], Path(name, "log")):
            ready = ["curl", "-sf", "--noproxy", "*", f"http://{address}/minio/health/cluster"]
            servers.wait_until("MinIO", lambda: subprocess.call(ready) == 0)
            yield f"s3://work?endpoint=http://{address}&access_key_id={KEY}&secret_access_key={KEY}"


def new_state(database: servers.Postgres) -> list[str]:
    database.sql("postgres", "DROP DATABASE IF EXISTS state (FORCE)", "CREATE DATABASE state")
    return ["--state", database.url("state")]


def per_byte(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    tables.fresh_source(database, "noise", scale)
    count, rows = int(database.sql("source", "SELECT count(*) FROM noise")), []
    for way, shared, direct in [("its folder", 0, 0), ("S3, through it", 1, 0), ("S3, directly", 1, 1)]:
        with bucket() as url:
            work = ["--work", url]
            with servers.fleet(
                binary, database, coordinator_flags=work * shared, agent_flags=work * direct
            ) as fleet:
                fleet.client.apply("bench", drivers.rowferry_steps(WORKLOADS["noise-insert"])[0])
                costs = []
                for _ in range(rounds):
                    before = fleet.coordinator.cpu_seconds()
                    step = fleet.client.call("start", "bench", "--wait")["steps"][0]
                    if step["written"] != count:
                        raise SystemExit("the work table has other rows than the source")
                    costs.append((fleet.coordinator.cpu_seconds() - before) * 1e9 / step["wire_bytes"])
                rows.append([way, f"{step['wire_bytes'] / 1e6:.0f}", spread(costs)])
    table("A coordinator takes in a transfer:", ["work tables in", "MB", "its CPU seconds a GB"], rows)
    return []


def per_run(binary: Path, database: servers.Postgres, _scale: float, rounds: int) -> list[Figure]:
    tables.fresh_source(database, "noise", 0.0001)
    rows = []
    for name, flags in [("SQLite", []), ("PostgreSQL", new_state(database))]:
        with servers.fleet(binary, database, coordinator_flags=flags) as fleet:
            fleet.client.apply("bench", drivers.rowferry_steps(WORKLOADS["noise-insert"])[0])
            before = fleet.coordinator.cpu_seconds()
            receipts = [fleet.client.call("start", "bench", "--wait") for _ in range(SMALL_RUNS * rounds)]
            cpu = (fleet.coordinator.cpu_seconds() - before) / len(receipts)
            rows.append([name, spread((1000 * run["seconds"] for run in receipts), 0), f"{1000 * cpu:.1f}"])
    table("A run of one small transfer:", ["state in", "ms", "the coordinator's CPU ms"], rows)
    return []


def timed_run(binary: Path, database: servers.Postgres, expected: str, kill_after: float | None) -> float:
    """Gives the seconds from the start to the receipt, on a new pair of coordinators."""
    ports = [servers.free_port(), servers.free_port()]
    with bucket() as url, tempfile.TemporaryDirectory() as spare, ExitStack() as services:
        flags = [
            *new_state(database),
            "--work",
            url,
            "--advertise",
            ",".join(f"127.0.0.1:{port}" for port in ports),
        ]
        fleet = services.enter_context(
            servers.fleet(binary, database, port=ports[0], coordinator_flags=flags)
        )
        for name in ["authority.pem", "connections.yaml"]:
            Path(spare, name).write_bytes((fleet.hub / name).read_bytes())
        log, own = Path(spare, "log"), ["--data", spare, "--listen", f"127.0.0.1:{ports[1]}"]
        services.enter_context(servers.running([binary, "coordinator", *own, *flags], log))
        servers.wait_until("the standby", lambda: "standing by" in log.read_text())
        fleet.client.apply("bench", *drivers.rowferry_steps(WORKLOADS["insert"]))
        tables.empty_target(database, tables.create("lineitem"))

        started, command = time.perf_counter(), fleet.client.command("start", "bench", "--wait")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
            if kill_after is not None:
                time.sleep(kill_after)
                if client.poll() is not None:
                    raise SystemExit("the run ended before the leader did")
                os.kill(fleet.coordinator.pid, signal.SIGKILL)
            receipt = json.loads(client.communicate()[0])
        seconds = time.perf_counter() - started
        if receipt.get("state") != "succeeded":
            raise SystemExit(f"{receipt}\nthe run did not succeed")
    tables.verify("rowferry", database, "TABLE lineitem", expected)
    return seconds


def failover(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    expected = tables.fresh_source(database, "lineitem", scale)
    clean = [timed_run(binary, database, expected, None) for _ in range(rounds)]
    moments = [min(clean) * (number + 1) / (rounds + 2) for number in range(rounds)]
    killed = [timed_run(binary, database, expected, moment) for moment in moments]
    rows = [["no fault", spread(clean)], ["`kill -9` of the leader", spread(killed)]]
    table("lineitem through a pair of coordinators, with PostgreSQL and S3:", ["run", "seconds"], rows)
    return [Figure("extra time after `kill -9`, at worst", max(killed) - min(clean), " s", 1)]


PARTS: dict[str, parts.Part] = {"bytes": per_byte, "runs": per_run, "failover": failover}

if __name__ == "__main__":
    parts.run(__doc__, PARTS)
