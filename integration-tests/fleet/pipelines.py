"""The fleet's five jobs, and the warehouse's tables that are there before them."""

from dataclasses import dataclass

from client import Json

# Each job fills these tables. The sites have `prices`, and the warehouse has the rest.
TABLES = {
    "changes": ["orders", "customers"],
    "sales": ["sales"],
    "deliveries": ["deliveries"],
    "stock": ["stock"],
    "prices": ["prices"],
}
FAN_OUT_BACKLOG = 2

# A site may rename `city` to `town`. Without the check, `drift: evolve` would rightly fill that column too.
# The targets of `insert` have no primary key, which would hide a row that is loaded twice.
WAREHOUSE = [
    """CREATE TABLE customers (
        _agent text, id integer, tick integer, city varchar(20) CHECK (city IS NOT NULL), visits integer,
        town text CHECK (town IS NULL), PRIMARY KEY (_agent, id))""",
    "CREATE TABLE sales (_agent text, id bigint, tick bigint, cents bigint)",
    "CREATE TABLE deliveries (_agent text, id integer, tick integer, weight numeric(9, 2), code text)",
]


@dataclass(frozen=True)
class Pace:
    """All of these but `retries` are in seconds."""

    between_writes: float
    between_runs: int
    fresh_within: int
    retries: int


def define_jobs(pace: Pace, overrides: Json) -> dict[str, Json]:
    """`overrides` are those of the journal."""
    retries = {"retries": pace.retries}
    all_sites = {"agent": {"labels": {"kind": "store"}}, "missing": "skip"} | retries
    journal_sites = all_sites | {"agent": ["postgres-*", "mariadb-*"]}
    warehouse = {"load": "gather", "to": "warehouse"} | retries
    read = {"transfer": "read", "from": "pos"}
    journal = read | journal_sites | {"tables": TABLES["changes"], "mode": "journal"}
    if overrides:
        journal["overrides"] = overrides
    steps = {
        "changes": [journal, warehouse | {"type": "apply", "drift": "evolve"}],
        "sales": [
            read | all_sites | {"table": "sales", "cursor": "id"},
            warehouse | {"table": "sales", "type": "insert", "drift": "evolve"},
        ],
        "deliveries": [
            read | all_sites | {"from": "exports", "files": "*.csv", "cursor": "files"},
            warehouse | {"table": "deliveries", "type": "insert"},
        ],
        "stock": [
            read | all_sites | {"table": "stock"},
            warehouse | {"table": "stock", "type": "replace"},
        ],
        "prices": [
            read | {"from": "office", "table": "prices", "mode": "journal", "max_backlog": FAN_OUT_BACKLOG},
            {"load": "send", "to": "pos", "table": "prices", "type": "apply", "route": "store"} | all_sites,
        ],
    }
    jobs: dict[str, Json] = {}
    for name in TABLES:
        schedule = "continuous" if name in ("changes", "prices") else {"every": f"{pace.between_runs}s"}
        fresh_within = f"{pace.fresh_within}s"
        jobs[name] = {"name": name, "schedule": schedule, "fresh_within": fresh_within, "steps": steps[name]}
    return jobs
