"""Runs rowferry, through a remote agent, in turn with its peers, and checks every result by checksum."""

import argparse
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import compare_report
import drivers
import isolation
import meter
import options
import proxy
import servers
import tables
from report import Figure, spread, summary
from workloads import TOOLS, WORKLOADS, Workload


def clone(database: servers.Postgres, template: str, name: str) -> None:
    create = f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY file_copy"
    database.sql("postgres", f"DROP DATABASE IF EXISTS {name} (FORCE)", create, "CHECKPOINT")


@dataclass
class Contest:
    workload: Workload
    binary: Path
    database: servers.Postgres
    places: drivers.Places
    expected: str

    def writes_parquet(self, tool: str) -> bool:
        return self.workload.kind == "parquet" and tool != "psql"

    def run(self, tool: str, way: drivers.Places | servers.Fleet) -> meter.Cost:
        workload, database = self.workload, self.database
        for folder in [self.places.lake, self.places.scratch]:
            for entry in folder.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if workload.shape:
            clone(database, "before", "target")
        else:
            tables.empty_target(database, tables.create(workload.table))

        if isinstance(way, servers.Fleet):
            cost = meter.measure(way.client.command("start", "bench", "--wait"), database, way.services())
        else:
            cost = meter.measure(drivers.PEER_COMMANDS[tool](workload, way), database, {})

        if self.writes_parquet(tool):
            tables.read_back(database, self.places.lake, workload.table)
        if workload.kind != "parquet" or self.writes_parquet(tool):
            tables.verify(tool, database, f"SELECT {workload.compared} FROM {workload.table}", self.expected)
        return cost

    def wire_bytes(self, tool: str) -> int:
        """What would cross a link from the source's host. The run is not timed, and warms the caches."""
        if tool == "rowferry":
            with servers.linked_fleet(self.binary, self.database, files=self.places.folders()) as fleet:
                fleet.client.apply("bench", *drivers.rowferry_steps(self.workload))
                before = fleet.link.carried()
                self.run(tool, fleet)
                return fleet.link.carried() - before
        with proxy.before(self.database.port) as link:
            far = replace(self.database, port=link.port)
            if self.workload.kind == "csv":
                self.run(tool, replace(self.places, target=far))
            else:
                self.run(tool, replace(self.places, source=far))
            return link.carried()

    def hold(self, tools: list[str], rounds: int) -> compare_report.Result:
        copy_bytes = tables.binary_copy_bytes(self.database, self.workload.source_table)
        result = compare_report.Result({tool: [] for tool in tools}, {}, {}, copy_bytes)
        for tool in tools:
            result.wire_bytes[tool] = self.wire_bytes(tool)
            if self.writes_parquet(tool):
                files = self.places.lake.rglob("*.parquet")
                result.file_bytes[tool] = sum(file.stat().st_size for file in files)
        with ExitStack() as services:
            ways: dict[str, drivers.Places | servers.Fleet] = dict.fromkeys(tools, self.places)
            if "rowferry" in tools:
                fleet = services.enter_context(
                    servers.fleet(self.binary, self.database, files=self.places.folders())
                )
                fleet.client.apply("bench", *drivers.rowferry_steps(self.workload))
                ways["rowferry"] = fleet
            for _ in range(rounds):
                for tool, way in ways.items():
                    cost = self.run(tool, way)
                    result.costs[tool].append(cost)
                    print(f"  {tool} {cost.seconds:.2f} s", end="", file=sys.stderr, flush=True)
                print(file=sys.stderr)
        return result


def contests(
    binary: Path, database: servers.Postgres, scale: float, rounds: int, names: list[str], tools: list[str]
) -> list[Figure]:
    chosen = {name: WORKLOADS[name] for name in names if set(WORKLOADS[name].tools) & set(tools)}
    if not chosen:
        sys.exit("none of these tools does these workloads")
    print("; ".join(drivers.version(tool, binary) for tool in tools))
    server = database.sql("postgres", "SHOW server_version")
    print(
        f"PostgreSQL {server}; {len(os.sched_getaffinity(0))} cores; scale {scale}; rounds: {rounds}",
        flush=True,
    )

    with tempfile.TemporaryDirectory() as temporary:
        exports, lake, scratch = (Path(temporary, name) for name in ["exports", "lake", "scratch"])
        for each in [exports, lake, scratch]:
            each.mkdir()
        places = drivers.Places(database, database, exports / "lineitem.csv", lake, scratch)
        database.sql("postgres", "CREATE DATABASE source")
        read = {workload.source_table for workload in chosen.values()}
        if read - {"noise"}:
            tables.fill_lineitem(database, exports, scale)
        if "changes" in read:
            tables.fill_changes(database)
        if "noise" in read:
            tables.fill_noise(database, scale)

        results = {}
        for name, workload in chosen.items():
            print(name, file=sys.stderr)
            if workload.shape:
                clone(database, "source", "before")
                others = "DROP TABLE IF EXISTS changes, noise CASCADE"
                database.sql("before", others, workload.shape, f"VACUUM ANALYZE {workload.table}")
            expected = tables.checksum(database, "source", workload.expected or f"TABLE {workload.table}")
            contest = Contest(workload, binary, database, places, expected)
            results[name] = contest.hold([tool for tool in tools if tool in workload.tools], rounds)
    compare_report.show(results, tools)
    if "duckdb" in tools:
        idle = (meter.measure(drivers.DUCKDB, database, {}).seconds for _ in range(rounds))
        print(f"\nOf each of DuckDB's times, {spread(idle)} s go to starting Python and loading DuckDB.")
    return compare_report.main_figures(results)


def tool_list(text: str) -> list[str]:
    tools = list(dict.fromkeys(text.split(",")))
    if unknown := set(tools) - set(TOOLS):
        raise argparse.ArgumentTypeError(f"takes {', '.join(TOOLS)}, not {', '.join(unknown)}")
    return tools


def add_options(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--tools", type=tool_list, default=",".join(TOOLS), help="some of %(default)s")


def main() -> None:
    flags = options.parser(__doc__, WORKLOADS, rounds=5)
    options.add_scale(flags)
    add_options(flags)
    arguments = flags.parse_args()
    isolation.only_loopback()
    names = arguments.only or list(WORKLOADS)
    with servers.postgres() as database:
        summary(
            contests(arguments.rowferry, database, arguments.scale, arguments.rounds, names, arguments.tools)
        )


if __name__ == "__main__":
    main()
