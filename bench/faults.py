"""What a cut link and a silent one cost, and how many bytes `rowferry verify` needs to find one cent."""

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import drivers
import parts
import servers
import tables
from links import BYTES_PER_SECOND, ROUND_TRIP
from report import Figure, spread, table
from workloads import KEYS, WORKLOADS

CUT_AT = 0.9
# How long a silent link stays so if nobody notices.
PATIENCE = 90
# So the default scale gives a million.
VERIFIED_ROWS = 5_000_000


def whole_transfer(database: servers.Postgres, fleet: servers.LinkedFleet, name: str, expected: str) -> int:
    """Runs the job, and gives the bytes that reached the coordinator."""
    tables.empty_target(database, tables.create(name))
    before = fleet.link.to_server.carried
    fleet.client.call("start", "bench", "--wait")
    sent = fleet.link.to_server.carried - before
    tables.verify("rowferry", database, f"TABLE {name}", expected)
    return sent


def cut_transfer(
    database: servers.Postgres, fleet: servers.LinkedFleet, name: str, expected: str, at: float
) -> int:
    """Gives the bytes that reached the coordinator after the cut."""
    line, marks = fleet.link.to_server, []

    def cut() -> None:
        fleet.link.cut()
        marks.append(line.carried)

    before = line.carried
    line.after(at, cut)
    sent = whole_transfer(database, fleet, name, expected)
    if not marks:
        sys.exit("the transfer ended before the cut")
    return before + sent - marks[0]


def cuts(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    rows, figures = [], []
    for workload in [WORKLOADS["insert"], WORKLOADS["noise-insert"]]:
        name = workload.table
        expected = tables.fresh_source(database, name, scale)
        with servers.linked_fleet(binary, database, BYTES_PER_SECOND, ROUND_TRIP) as fleet:
            fleet.client.apply("bench", *drivers.rowferry_steps(workload))
            whole = whole_transfer(database, fleet, name, expected)
            after = [cut_transfer(database, fleet, name, expected, CUT_AT * whole) for _ in range(rounds)]
        shares = [100 * size / whole for size in after]
        rows.append(
            [name, f"{whole / 1e6:.1f}", spread((size / 1e6 for size in after), 1), spread(shares, 1)]
        )
        what = f"bytes after a cut at {CUT_AT:.0%} of {name}, at worst"
        figures.append(Figure(what, max(shares), "%", 1))
    title = f"A transfer over the slow link, cut at {CUT_AT:.0%} of its bytes:"
    table(title, ["table", "MB without a cut", "MB after the cut", "% of the transfer"], rows)
    return figures


def silent_transfer(database: servers.Postgres, fleet: servers.LinkedFleet, at: float) -> tuple[float, float]:
    """Gives the seconds until the agent dials again, and until the coordinator shows it as offline."""
    link, began = fleet.link, []

    def silence() -> None:
        link.silence()
        began.append(time.monotonic())

    tables.empty_target(database, tables.create("lineitem"))
    link.to_server.after(at, silence)
    run = fleet.client.call("start", "bench")["run"]
    servers.wait_until("the silence", lambda: bool(began))
    agent = coordinator = math.inf
    while max(agent, coordinator) == math.inf and time.monotonic() < began[0] + PATIENCE:
        time.sleep(0.2)
        agent = min((dial - began[0] for dial in link.dials if dial > began[0]), default=math.inf)
        if coordinator == math.inf and not fleet.is_online():
            coordinator = time.monotonic() - began[0]
    link.cut()
    fleet.client.call("runs", "watch", run)
    return agent, coordinator


def silences(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    expected, seconds = tables.fresh_source(database, "lineitem", scale), []
    with servers.linked_fleet(binary, database, BYTES_PER_SECOND, ROUND_TRIP) as fleet:
        fleet.client.apply("bench", *drivers.rowferry_steps(WORKLOADS["insert"]))
        whole = whole_transfer(database, fleet, "lineitem", expected)
        for _ in range(rounds):
            seconds.append(silent_transfer(database, fleet, whole / 2))
            tables.verify("rowferry", database, "TABLE lineitem", expected)
    agent, coordinator = zip(*seconds, strict=True)
    rows = [["the agent dials again", spread(agent, 1)], ["it is shown as offline", spread(coordinator, 1)]]
    table("The slow link goes silent halfway through a transfer:", ["until", "seconds"], rows)
    return [Figure("both ends notice a silent link, at worst", max(*agent, *coordinator), " s", 1)]


def verified(fleet: servers.LinkedFleet, status: int) -> tuple[str, int, float]:
    """Gives the findings, the bytes in both directions, and the seconds."""
    before, started = fleet.link.carried(), time.perf_counter()
    ended = subprocess.run(fleet.client.command("verify", "bench"), stdout=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - started
    # A failure has the same status as a difference.
    if ended.returncode != status or json.loads(ended.stdout).get("error"):
        sys.exit(
            f"{ended.stdout}\nrowferry verify ended with {ended.returncode}, and should find {status} rows"
        )
    return ended.stdout, fleet.link.carried() - before, seconds


def one_cent(binary: Path, database: servers.Postgres, scale: float, rounds: int) -> list[Figure]:
    tables.fresh_source(database, "lineitem", scale)
    keyed = f"ALTER TABLE lineitem ADD PRIMARY KEY ({KEYS})"
    surplus = f"SELECT {KEYS} FROM lineitem ORDER BY {KEYS} OFFSET {round(VERIFIED_ROWS * scale)}"
    database.sql("source", keyed, f"DELETE FROM lineitem WHERE ({KEYS}) IN ({surplus})", "VACUUM ANALYZE")
    count = int(database.sql("source", "SELECT count(*) FROM lineitem"))
    tables.empty_target(database, tables.create("lineitem"), keyed)
    with servers.linked_fleet(binary, database) as fleet:
        fleet.client.apply("bench", *drivers.rowferry_steps(WORKLOADS["insert"]))
        before = fleet.link.carried()
        fleet.client.call("start", "bench", "--wait")
        whole = fleet.link.carried() - before
        tables.verify(
            "rowferry", database, "TABLE lineitem", tables.checksum(database, "source", "TABLE lineitem")
        )
        equal, changed = [verified(fleet, 0)], []
        for number in range(1, rounds + 1):
            place = count * number // (rounds + 1)
            key = database.sql(
                "target", f"SELECT {KEYS} FROM lineitem ORDER BY {KEYS} OFFSET {place} LIMIT 1"
            )
            order, line = key.split("|")
            change = f"""UPDATE lineitem SET l_extendedprice = l_extendedprice + {{}}
                WHERE ({KEYS}) = ({order}, {line})"""
            database.sql("target", change.format("0.01"))
            changed.append(verified(fleet, 1))
            if not all(word in changed[-1][0] for word in [order, "l_extendedprice"]):
                sys.exit(f"{changed[-1][0]}\nrowferry verify does not name the price of order {order}")
            database.sql("target", change.format("-0.01"))
    rows = []
    for what, runs in [("equal", equal), ("one cent apart", changed)]:
        _, sizes, seconds = zip(*runs, strict=True)
        share = f"{100 * median(sizes) / whole:.3f}"
        rows.append([what, spread(seconds), spread((size / 1e3 for size in sizes), 1), share])
    title = f"`rowferry verify` of {count:,} rows, whose transfer took {whole / 1e6:.1f} MB:"
    table(title, ["tables", "seconds", "kB", "% of the transfer"], rows)
    most = 100 * max(size for _, size, _ in changed) / whole
    return [Figure(f"bytes to find a cent in {count:,} rows, at worst", most, "%", 3)]


PARTS: dict[str, parts.Part] = {"cut": cuts, "silence": silences, "verify": one_cent}

if __name__ == "__main__":
    parts.run(__doc__, PARTS)
