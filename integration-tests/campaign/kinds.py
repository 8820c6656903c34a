"""The kinds of fault: where each can strike, how often it does, and how it may end a run."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import copy_faults
import segment_faults
from faults import (
    LONG_SECONDS,
    Inject,
    back_up,
    cut_link,
    damage_spool,
    damage_work,
    fill_disk,
    freeze,
    hub,
    jump_clock,
    kill,
    restore,
    silence_link,
    silence_server,
    site,
    stall_link,
    stay_away,
    upset_server,
    wake_late,
)
from jobs import MODES, Job, Limits
from moments import Moment


class Backup(Enum):
    # It is taken before the run, and restored during it.
    OLDER = auto()
    # It is taken during the run, and restored after it.
    MID_RUN = auto()


@dataclass(frozen=True)
class Kind:
    name: str
    inject: Inject
    fits: Callable[[Job, Moment], bool]
    weight: float
    # The codes with which it may stop a run. Without any, the run must succeed.
    stops: tuple[str, ...] = ()
    # No fault can follow it in the same run.
    is_last: bool = False
    # It waits out a keep-alive or a `timeout`.
    is_slow: bool = False
    limits: Limits | None = None
    backup: Backup | None = None
    # It counts the bytes on the link, so its run has no other fault and no backlog.
    counts_bytes: bool = False
    # It strikes a diff between two runs, once this many runs have each left a kept copy.
    needs_copies: int = 0

    def modes(self) -> list[str]:
        return ["diff"] if self.needs_copies else MODES

    def can_strike(self, job: Job, moment: Moment) -> bool:
        return (moment == Moment.IDLE) == bool(self.needs_copies) and self.fits(job, moment)


def always(_job: Job, _moment: Moment) -> bool:
    return True


def at_a_gate(_job: Job, moment: Moment) -> bool:
    return moment != Moment.ANYWHERE


def on_site(job: Job, moment: Moment) -> bool:
    return moment.step() == "read" or job.loads_on_site


def at(*moments: Moment) -> Callable[[Job, Moment], bool]:
    return lambda _job, moment: moment in moments


def in_target(job: Job, moment: Moment) -> bool:
    is_elsewhere = moment in (Moment.FETCHING, Moment.ANYWHERE)
    return job.has_server_target() and moment.step() == "write" and not is_elsewhere


def in_source(job: Job, moment: Moment) -> bool:
    return job.has_server_source() and moment == Moment.READING


def in_a_server(job: Job, moment: Moment) -> bool:
    """Only jobs that a busy machine runs well within a short `timeout`."""
    return not job.is_large and (in_source(job, moment) or in_target(job, moment))


def can_be_overtaken(job: Job, moment: Moment) -> bool:
    """Nothing frees the lock that a frozen process has on a file."""
    holds_no_lock = (job.target, moment) in [("sqlite", Moment.OPENING), ("avro", Moment.WRITTEN)]
    return job.loads_on_site and (holds_no_lock or in_target(job, moment))


def before_commit(job: Job, moment: Moment) -> bool:
    return moment.step() == "write" and moment not in (Moment.COMMITTING, Moment.COMMITTED, Moment.ANYWHERE)


def amid_a_segment(name: str, moment: Moment, inject: Inject) -> Kind:
    def fits(job: Job, candidate: Moment) -> bool:
        return job.has_long_rows and candidate == moment

    return Kind(name, inject, fits, 15, counts_bytes=True)


DOUBT = "commit_unknown"
LATE = ("timeout", DOUBT)
IMPATIENT, HURRIED = Limits(wait="1s"), Limits(timeout="15s")
RESTORED = ("ledger_mismatch", "refused")
KINDS = [
    Kind("kill-agent", kill(site), on_site, 12),
    Kind("kill-coordinator", kill(hub), always, 10),
    Kind("agent-stays-away", stay_away, on_site, 3, ("agent_offline", DOUBT), is_last=True, limits=IMPATIENT),
    Kind("freeze-agent", freeze(site), on_site, 3),
    Kind("freeze-coordinator", freeze(hub), always, 2),
    Kind("agent-wakes-late", wake_late, can_be_overtaken, 10, is_last=True),
    Kind("cut-link", cut_link, on_site, 7),
    Kind("stall-link", stall_link, on_site, 3),
    Kind("cut-source", upset_server(restarts=False), in_source, 5),
    Kind("cut-target", upset_server(restarts=False), in_target, 7),
    Kind("restart-source", upset_server(restarts=True), in_source, 8),
    Kind("restart-target", upset_server(restarts=True), in_target, 7),
    Kind("full-spool", fill_disk(site), at(Moment.READING), 5, ("storage",), is_last=True),
    Kind("full-work-disk", fill_disk(hub), at_a_gate, 6, ("storage", DOUBT), is_last=True),
    Kind("damaged-spool", damage_spool, at(Moment.SENDING), 8),
    Kind("damaged-work-table", damage_work, before_commit, 6, ("corrupt",), is_last=True),
    Kind("agent-clock", jump_clock(site), on_site, 3, LATE),
    Kind("coordinator-clock", jump_clock(hub), always, 2, LATE),
    Kind("restore-older", restore, at_a_gate, 4, RESTORED, is_last=True, backup=Backup.OLDER),
    Kind("restore-mid-run", back_up, at_a_gate, 4, RESTORED, is_last=True, backup=Backup.MID_RUN),
    Kind("deleted-copy", copy_faults.delete, always, 5, needs_copies=1),
    Kind("damaged-copy", copy_faults.spoil, always, 5, needs_copies=1),
    Kind("older-copy", copy_faults.restore_older, always, 5, needs_copies=2),
    *(
        amid_a_segment(f"{way}-{name}", moment, inject)
        for way, moment in [("upload", Moment.SENDING), ("download", Moment.FETCHING)]
        for name, inject in [
            ("cut-link", segment_faults.interrupt(None)),
            ("kill-agent", segment_faults.interrupt(site)),
            ("kill-coordinator", segment_faults.interrupt(hub)),
            ("damaged", segment_faults.spoil(deletes=False)),
            ("deleted", segment_faults.spoil(deletes=True)),
        ]
    ),
    Kind("silent-link", silence_link, on_site, 1.2, is_slow=True),
    Kind("silent-database", silence_server, in_a_server, 2, LATE, is_last=True, is_slow=True, limits=HURRIED),
    Kind("long-freeze-agent", freeze(site, LONG_SECONDS), on_site, 0.6, is_slow=True),
    Kind("long-freeze-coordinator", freeze(hub, LONG_SECONDS), always, 0.4, is_slow=True),
]
