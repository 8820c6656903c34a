"""How each tool does a workload."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tables
from meter import Command
from servers import POSTGRES, Postgres
from workloads import KEY, KEYS, Workload

PEERS = Path(__file__).with_name("peers")
PEERS_PYTHON = os.environ.get("ROWFERRY_PEERS_PYTHON") or Path(sys.prefix).with_name("peers") / "bin/python"
DUCKDB: Command = [PEERS_PYTHON, PEERS / "with_duckdb.py"]


@dataclass
class Places:
    source: Postgres
    target: Postgres
    csv: Path
    # Both are empty at the start of each run.
    lake: Path
    scratch: Path

    def folders(self) -> tuple[Path, Path]:
        return self.csv.parent, self.lake


def psql(workload: Workload, at: Places) -> Command:
    table = workload.table
    if workload.kind == "csv":
        return at.target.command("target", f"\\copy {table} FROM '{at.csv}' CSV HEADER")
    if workload.kind == "parquet":
        return at.source.command("source", f"\\copy {table} TO '/dev/null' (FORMAT binary)")
    read = at.source.command("source", f"COPY {workload.source_table} TO STDOUT (FORMAT binary)")
    statements = [f"COPY {table} FROM STDIN (FORMAT binary)"]
    if workload.merge:
        stage = f"CREATE TEMPORARY TABLE s {tables.definition(table)}"
        statements = [stage, "COPY s FROM STDIN (FORMAT binary)", *workload.merge]
    write = at.target.command("target", "BEGIN", *statements, "COMMIT")
    return ["sh", "-c", " | ".join(shlex.join(map(str, command)) for command in [read, write])]


def pgcopydb(workload: Workload, at: Places) -> Command:
    filters = at.scratch / "filters.ini"
    filters.write_text(f"[include-only-table]\npublic.{workload.table}\n")
    ends = ["--source", at.source.url("source"), "--target", at.target.url("target")]
    return ["pgcopydb", "copy", "table-data", *ends, "--filters", filters, "--dir", at.scratch / "work"]


def duckdb(workload: Workload, at: Places) -> Command:
    source = f"ATTACH '{at.source.url('source')}' AS source (TYPE postgres, READ_ONLY)"
    target = f"ATTACH '{at.target.url('target')}' AS target (TYPE postgres)"
    table = workload.table
    statements = {
        "insert": [source, target, f"INSERT INTO target.{table} FROM source.{table}"],
        "parquet": [source, f"COPY source.{table} TO '{at.lake}/{table}.parquet'"],
        "csv": [target, f"COPY target.{table} FROM '{at.csv}' (HEADER)"],
        # Faster than its own MERGE INTO.
        "upsert": [
            source,
            target,
            "BEGIN",
            f"CALL postgres_execute('target', 'CREATE UNLOGGED TABLE s {tables.definition(table)}')",
            "CALL pg_clear_cache()",
            "INSERT INTO target.s FROM source.changes",
            *(f"CALL postgres_execute('target', '{sql}')" for sql in [*workload.merge, "DROP TABLE s"]),
            "COMMIT",
        ],
    }
    # The order of a table's rows means nothing, and DuckDB's guide to large imports advises this.
    unordered = "SET preserve_insertion_order = false"
    return [*DUCKDB, unordered, *statements[workload.kind]]


def fit_dimension_to_dlt(at: Places) -> None:
    """dlt finds changes by a hash that is stored with each version, and keeps no `is_current`."""
    row_hash = f"hashtextextended(({', '.join(tables.COLUMNS['lineitem'])})::text, 0)"
    at.source.sql("source", f"CREATE OR REPLACE VIEW hashed AS SELECT *, {row_hash} AS row_hash FROM changes")
    at.target.sql(
        "target",
        "ALTER TABLE lineitem DROP is_current, ADD row_hash bigint",
        f"""ALTER TABLE lineitem ALTER row_hash TYPE bigint USING {row_hash},
            ADD is_current boolean GENERATED ALWAYS AS (valid_to IS NULL) STORED""",
        f"CREATE UNIQUE INDEX ON lineitem ({KEYS}) WHERE is_current",
        "VACUUM ANALYZE lineitem",
        # Its NOT IN takes quadratic time unless all current hashes fit in memory.
        "ALTER DATABASE target SET work_mem = '1GB'",
        "CHECKPOINT",
    )


def dlt(workload: Workload, at: Places) -> Command:
    load, read, target = workload.kind, workload.source_table, at.target.url("target")
    if workload.kind == "parquet":
        load, target = "insert", at.lake.as_uri()
    if workload.kind == "scd":
        fit_dimension_to_dlt(at)
        read = "hashed"
    ends = [at.source.url("source"), read, target, workload.table]
    return [PEERS_PYTHON, PEERS / "with_dlt.py", load, *ends, at.scratch]


PEER_COMMANDS: dict[str, Callable[[Workload, Places], Command]] = {
    "psql": psql,
    "pgcopydb": pgcopydb,
    "duckdb": duckdb,
    "dlt": dlt,
}


# This is not the default. The figures in docs/performance.md were taken with it.
COPY_PAGES = {"repack": False}


def rowferry_steps(workload: Workload) -> list[dict[str, Any]]:
    table = workload.table
    read = {"from": "source", "table": workload.source_table}
    if workload.kind == "csv":
        read = {"from": "exports", "files": f"{table}.csv"}
    loads: dict[str, dict[str, Any]] = {
        "parquet": {"to": "lake", "file": f"{table}.parquet", "type": "replace", "options": COPY_PAGES},
        "upsert": {"to": "target", "type": "upsert"},
        "scd": {"to": "target", "type": "scd", "key": KEY},
    }
    load = loads.get(workload.kind, {"to": "target", "type": "insert"})
    return [{"transfer": "read", "agent": "site", **read}, {"load": table, **load}]


def version(tool: str, rowferry: Path) -> str:
    packages = "import sys, importlib.metadata as m\n"
    packages += "print(', '.join(f'{name} {m.version(name)}' for name in sys.argv[1:]))"
    commands: dict[str, Command] = {
        "psql": [POSTGRES / "psql", "--version"],
        "pgcopydb": ["pgcopydb", "--version"],
        "duckdb": [PEERS_PYTHON, "-c", packages, "duckdb"],
        "dlt": [PEERS_PYTHON, "-c", packages, "dlt", "connectorx"],
        "rowferry": [rowferry, "--version"],
    }
    return subprocess.check_output(commands[tool], stderr=subprocess.DEVNULL, text=True).splitlines()[0]
