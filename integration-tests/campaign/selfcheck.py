"""Proof that the checks can fail: each of these misdeeds must be noticed."""

from collections.abc import Callable
from functools import partial

import leftovers
from ends import Table
from jobs import Job
from lab import Lab
from promises import Broken
from tally import Tally
from trial import Trial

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


def must_notice(
    what: str, check: Callable[[], None], do: Callable[[], object], undo: Callable[[], object]
) -> None:
    check()
    do()
    try:
        check()
    except Broken:
        undo()
    else:
        raise AssertionError(f"the campaign's own check has missed this: {what}")


def run(lab: Lab) -> int:
    """Gives the number of misdeeds."""
    trial = Trial(lab, Job("tampered", "extract", "insert", "postgres", "postgres"), "", Tally([]))
    trial.run([])
    assert isinstance(trial.target, Table)
    is_clean = partial(leftovers.check, lab, trial.source, trial.target, is_deleted=True, patience=0)
    in_sql = [
        *((trial.check_target, trial.target.sql, pair) for pair in IN_ROWS),
        *((is_clean, trial.target.sql, pair) for pair in BESIDE_ROWS),
        (is_clean, trial.source.server.sql, SLOT),
    ]
    for check, sql, (do, undo) in in_sql:
        must_notice(do, check, partial(sql, do), partial(sql, undo))
    files = [lab.site.data / "spool/stray", lab.hub.data / "work/stray"]
    for file in files:
        must_notice(str(file), is_clean, file.touch, file.unlink)
    trial.finish()
    return len(in_sql) + len(files)
