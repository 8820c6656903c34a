"""What must be gone when a run has succeeded, and when its job is deleted."""

import os
import time
from dataclasses import dataclass, field

import segments
from ends import Source, Target
from lab import Lab
from promises import Broken, happens

MORE_THAN_A_DAY = 25 * 3600


@dataclass(frozen=True)
class Allowance:
    """What may still be there. By default that is nothing, as when a job is deleted."""

    has_job: bool = False
    # The number of a diff's kept copies.
    copies: int = 0
    # The agent has not finished its load in these runs, so it keeps their downloads for a day.
    abandoned_runs: set[str] = field(default_factory=set)


NOTHING = Allowance()


def find(lab: Lab, source: Source, target: Target, allowed: Allowance) -> list[str]:
    excused = [file for file in segments.downloads(lab) if segments.run_of(file) in allowed.abandoned_runs]
    files = [file for file in lab.site.files("spool") if file not in excused]
    files += [*lab.site.files("spill"), *lab.hub.files("spill")]
    work, marks = lab.hub.files("work"), lab.hub.data / "work/_marks"
    # A cursor keeps what it knows of the rows at its position, under the one run that read them.
    keepers = {file.relative_to(marks).parts[0] for file in work if file.is_relative_to(marks)}
    may_have_marks = allowed.has_job and len(keepers) == 1
    files += [file for file in work if not (may_have_marks and file.is_relative_to(marks))]
    copies = lab.site.files("diff")
    if len(copies) > allowed.copies:
        files += copies
    return [
        *(str(file.relative_to(lab.folder)) for file in files),
        *(f"{thing} on the source" for thing in source.leftovers(is_deleted=not allowed.has_job)),
        *(f"{thing} in the target" for thing in target.leftovers()),
    ]


def check(lab: Lab, source: Source, target: Target, allowed: Allowance, patience: float = 40) -> None:
    """The patience is for an agent that has to dial again before it learns that its lease is over."""
    if not happens(lambda: not find(lab, source, target, allowed), patience):
        raise Broken(f"left behind: {', '.join(find(lab, source, target, allowed)[:6])}")


def check_downloads_expire(lab: Lab) -> None:
    """Makes the downloads of abandoned runs a day old. A running agent looks at them only once an hour."""
    if not segments.downloads(lab):
        return
    lab.note("a day passes for the agent's downloads")
    lab.site.kill()
    yesterday = time.time() - MORE_THAN_A_DAY
    for file in segments.downloads(lab):
        os.utime(file, (yesterday, yesterday))
    lab.start_site()
    if kept := segments.downloads(lab):
        raise Broken(f"left behind for more than a day: {kept[0].relative_to(lab.folder)}")
