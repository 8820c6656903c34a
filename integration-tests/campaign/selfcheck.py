"""Proof that the checks can fail: each of these misdeeds must be noticed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

import leftovers
from client import Json
from ends import Table
from flight import Flight
from jobs import Job
from lab import Lab
from leftovers import NOTHING, Allowance
from moments import Moment
from promises import Broken
from segment_faults import LEAST_KEPT, check_carried
from tally import Tally
from trial import Trial, check_receipt

ROW = "id = (SELECT min(id) FROM tampered WHERE cents IS NOT NULL)"
# Each statement, and the one that undoes it.
IN_ROWS = [
    (
        f"UPDATE tampered SET cents = cents + 1 WHERE {ROW}",
        f"UPDATE tampered SET cents = cents - 1 WHERE {ROW}",
    ),
    (
        "INSERT INTO tampered SELECT * FROM tampered WHERE id = 7",
        "DELETE FROM tampered WHERE ctid = (SELECT min(ctid) FROM tampered WHERE id = 7)",
    ),
    (
        "CREATE TABLE aside AS SELECT * FROM tampered WHERE id = 7; DELETE FROM tampered WHERE id = 7",
        "INSERT INTO tampered SELECT * FROM aside; DROP TABLE aside",
    ),
]
BESIDE_ROWS = [
    ("CREATE TABLE stray ()", "DROP TABLE stray"),
    ("BEGIN; PREPARE TRANSACTION 'stray'", "ROLLBACK PREPARED 'stray'"),
]
SLOT = ("SELECT pg_create_physical_replication_slot('stray')", "SELECT pg_drop_replication_slot('stray')")


def must_fail(what: str, check: Callable[[], object]) -> None:
    try:
        check()
    except Broken:
        return
    raise AssertionError(f"the campaign's own check has missed this: {what}")


def must_notice(
    what: str, check: Callable[[], None], do: Callable[[], object], undo: Callable[[], object]
) -> None:
    check()
    do()
    must_fail(what, check)
    undo()


def in_a_run(lab: Lab, job: Job) -> int:
    """It hangs for a while, and then its receipt is forged."""
    with ExitStack() as ending:
        flight = Flight(lab, job, Random(0), ending)
        gate = flight.arm(Moment.READING)
        flight.follow(lab.client.call("start", job.name)["run"])
        must_fail("a run that hangs", partial(flight.receipt, within=0.1))
        gate.release()
        receipt = flight.receipt()
    check_receipt(receipt, set())
    step = receipt["steps"][0]
    forgeries: dict[str, Json] = {
        "a row that the receipt loses": {"steps": [step | {"written": step["written"] - 1}]},
        "a stop without a reason": {"state": "failed"},
        "a stop without a fault": {"steps": [step | {"state": "failed", "error": {"code": "timeout"}}]},
    }
    for what, forgery in forgeries.items():
        must_fail(what, partial(check_receipt, receipt | forgery, {"storage"}))
    return 1 + len(forgeries)


def in_folders(lab: Lab, is_clean: Callable[[Allowance], None]) -> int:
    """Each stray file is one more than is allowed."""
    allowed = Allowance(has_job=True, copies=1, abandoned_runs={"failed"})
    permitted = [lab.site.data / "diff/job/read/1.copy", lab.site.data / "spool/_inbox/failed.0.1-00-9"]
    strays = [
        lab.site.data / "spool/stray",
        lab.site.data / "spool/_inbox/succeeded.0.1-00-9",
        lab.site.data / "diff/job/read/2.copy",
        lab.hub.data / "work/stray",
        lab.hub.data / "work/_stray/0.partial-00/0-9",
    ]
    for file in permitted:
        plant(file)
    for file in strays:
        must_notice(str(file), partial(is_clean, allowed), partial(plant, file), file.unlink)
    for file in permitted:
        file.unlink()
    return len(strays)


def plant(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()


def on_the_link() -> int:
    missing = 500_000
    check_carried(missing, missing, missing)
    must_fail("a segment that starts again", partial(check_carried, missing + LEAST_KEPT, 0, missing))
    must_fail("lost bytes that are not sent", partial(check_carried, missing - 1, missing, missing))
    return 2


def run(lab: Lab) -> int:
    """Gives the number of misdeeds."""
    job = Job("tampered", "extract", "insert", "postgres", "postgres")
    trial = Trial(lab, job, "", Tally([]))
    trial.run([])
    assert isinstance(trial.target, Table)

    def is_clean(allowed: Allowance = NOTHING) -> None:
        leftovers.check(lab, trial.source, trial.target, allowed, patience=0)

    in_sql = [
        *((trial.check_target, trial.target.sql, pair) for pair in IN_ROWS),
        *((is_clean, trial.target.sql, pair) for pair in BESIDE_ROWS),
        (is_clean, lab.sources["postgres"].sql, SLOT),
    ]
    for check, sql, (do, undo) in in_sql:
        must_notice(do, check, partial(sql, do), partial(sql, undo))
    misdeeds = len(in_sql) + in_folders(lab, is_clean) + on_the_link() + in_a_run(lab, job)
    trial.finish()
    return misdeeds
