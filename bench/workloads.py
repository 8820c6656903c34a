"""What is measured: each workload's target, its right result, and its SQL as one would write it by hand."""

from dataclasses import dataclass
from typing import Literal

from tables import COLUMNS

KEY = ["l_orderkey", "l_linenumber"]
KEYS = ", ".join(KEY)
VALUES = [name for name in COLUMNS["lineitem"] if name not in KEY]


def values(table: str) -> str:
    return ", ".join(f"{table}.{name}" for name in VALUES)


SAME_KEY = " AND ".join(f"t.{name} = s.{name}" for name in KEY)
CHANGED = f"EXISTS (SELECT FROM changes s WHERE {SAME_KEY})"


@dataclass
class Workload:
    kind: Literal["insert", "parquet", "csv", "upsert", "scd"]
    tools: list[str]
    table: str = "lineitem"
    # Turns a full copy of the table into the target as each run finds it. Without it the target is empty.
    shape: str | None = None
    # Takes the changes from the table `s` into the target.
    merge: tuple[str, ...] = ()
    compared: str = "*"
    # What `compared` must be, as a query of the source. By default it is the table itself.
    expected: str | None = None

    @property
    def source_table(self) -> str:
        return "changes" if self.merge else self.table


TOOLS = ["psql", "pgcopydb", "duckdb", "dlt", "rowferry"]
WORKLOADS = {
    "insert": Workload("insert", TOOLS),
    "parquet": Workload("parquet", ["psql", "duckdb", "dlt", "rowferry"]),
    "csv": Workload("csv", ["psql", "duckdb", "rowferry"]),
    "upsert": Workload(
        "upsert",
        ["psql", "duckdb", "dlt", "rowferry"],
        shape=f"ALTER TABLE lineitem ADD PRIMARY KEY ({KEYS})",
        merge=(
            f"""INSERT INTO lineitem AS t SELECT * FROM s ON CONFLICT ({KEYS})
            DO UPDATE SET ({", ".join(VALUES)}) = ({values("excluded")})
            WHERE ({values("t")}) IS DISTINCT FROM ({values("excluded")})""",
        ),
        expected=f"SELECT * FROM lineitem t WHERE NOT {CHANGED} UNION ALL TABLE changes",
    ),
    "scd": Workload(
        "scd",
        ["psql", "dlt", "rowferry"],
        shape=f"""ALTER TABLE lineitem ADD valid_from timestamptz DEFAULT '2000-01-01Z',
            ADD valid_to timestamptz, ADD is_current boolean DEFAULT true;
            CREATE UNIQUE INDEX ON lineitem ({KEYS}) WHERE is_current""",
        merge=(
            f"ANALYZE s ({KEYS})",
            f"""UPDATE lineitem t SET valid_to = now(), is_current = false FROM s
            WHERE {SAME_KEY} AND t.is_current AND ({values("t")}) IS DISTINCT FROM ({values("s")})""",
            f"""INSERT INTO lineitem SELECT s.*, now(), NULL, true FROM s
            WHERE NOT EXISTS (SELECT FROM lineitem t WHERE {SAME_KEY} AND t.is_current)""",
        ),
        compared=f"""{", ".join(COLUMNS["lineitem"])},
            valid_from > '2001-01-01Z', valid_to IS NULL, is_current""",
        expected=f"""SELECT *, false, true, true FROM lineitem t WHERE NOT {CHANGED}
            UNION ALL SELECT *, false, false, false FROM lineitem t WHERE {CHANGED}
            UNION ALL SELECT *, true, true, true FROM changes""",
    ),
    "noise-insert": Workload("insert", TOOLS, table="noise"),
    "noise-parquet": Workload("parquet", ["psql", "duckdb", "dlt", "rowferry"], table="noise"),
}
