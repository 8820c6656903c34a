"""The places at which a run is held until a fault has hit it."""

import fcntl
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from enum import StrEnum, auto
from pathlib import Path
from random import Random
from typing import Protocol

import segments
from hosts import Host
from jobs import Job
from lab import Lab
from model import FEWEST_CHANGES, LARGE_ROWS, MARK
from relay import Trigger, Wire


class Moment(StrEnum):
    IDLE = auto()  # before the run starts
    READING = auto()  # amid the source's rows, or before those of an SQLite file
    SENDING = auto()  # amid a segment on its way to the coordinator
    FETCHING = auto()  # amid a segment on its way to a load on the remote agent
    OPENING = auto()  # before the load has its lock
    LOADING = auto()  # amid the rows that go to the target
    WRITTEN = auto()  # the rows are written, and leave to commit is still to be asked for
    COMMITTING = auto()  # leave is given, and the commit has not arrived
    COMMITTED = auto()  # the commit has arrived, and its answer has not
    ANYWHERE = auto()  # at a random time, before the load can end

    def step(self) -> str:
        return "read" if self in (Moment.READING, Moment.SENDING) else "write"


def stages(job: Job) -> list[list[Moment]]:
    """A run passes the stages in order, and can be held at one moment of each."""
    fetching = [Moment.FETCHING] if job.loads_on_site else []
    loading = [Moment.LOADING] if job.load != "delete" else []
    on_server = [
        [Moment.OPENING, *fetching],
        [*loading, Moment.WRITTEN],
        [Moment.COMMITTING, Moment.COMMITTED, Moment.ANYWHERE],
    ]
    of_load = {
        "sqlite": [[Moment.OPENING, *fetching, Moment.COMMITTING, Moment.ANYWHERE]],
        "avro": [[*fetching, Moment.WRITTEN, Moment.ANYWHERE]],
    }
    idle = [[Moment.IDLE]] if job.mode == "diff" else []
    return [*idle, [Moment.READING], [Moment.SENDING], *of_load.get(job.target, on_server)]


class Gate(Protocol):
    def is_reached(self) -> bool: ...

    def release(self) -> None: ...


class NoGate:
    """Nothing needs to be held before a run starts."""

    def is_reached(self) -> bool:
        return True

    def release(self) -> None:
        pass


# A segment crosses the link in pieces of up to this size.
LARGEST_PIECE = 256 << 10
# A segment of long rows is held after this many bytes, so that whole pieces have arrived and others have not.
LONG_ROWS_HOLD = range(400_000, 520_000)


def amid_segment(lab: Lab, count: int, direction_is_up: bool) -> Trigger:
    """The session shares its connection with the segments, so bytes count only once a new segment is due."""
    list_files = segments.spooled if direction_is_up else segments.downloads
    earlier = set(list_files(lab))
    passed: Counter[Wire] = Counter()

    def trigger(wire: Wire, upward: bool, chunk: bytes) -> int | None:
        if upward != direction_is_up:
            return None
        if wire not in passed and earlier.issuperset(list_files(lab)):
            return None
        room = count - passed[wire]
        passed[wire] += len(chunk)
        return room if len(chunk) > room else None

    return trigger


def at_text(pattern: str, direction_is_up: bool, passing: int = 0) -> Trigger:
    passed: Counter[Wire] = Counter()

    def trigger(wire: Wire, upward: bool, chunk: bytes) -> int | None:
        for found in re.finditer(pattern.encode(), chunk if upward == direction_is_up else b""):
            passed[wire] += 1
            if passed[wire] > passing:
                return found.start()
        return None

    return trigger


LEDGER_LOCK, LEDGER_MOVE = r"INSERT INTO \S*_rowferry_loads", "SET batch = "


def at_commit(holds_answer: bool) -> Trigger:
    """Only the commit that moves the ledger, and not the one that creates it."""
    moved: set[Wire] = set()
    committed: set[Wire] = set()

    def trigger(wire: Wire, upward: bool, chunk: bytes) -> int | None:
        if upward and LEDGER_MOVE.encode() in chunk:
            moved.add(wire)
        elif upward and wire in moved and b"COMMIT" in chunk:
            committed.add(wire)
        return 0 if wire in committed and upward != holds_answer else None

    return trigger


class Lock:
    """Another program's lock on a file or a folder."""

    def __init__(self, path: Path, take: Callable[[int], None], is_awaited: Callable[[], bool]) -> None:
        self._file: int | None = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        self.is_reached = is_awaited
        take(self._file)

    def release(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


# The bytes by which SQLite's processes lock a database: https://www.sqlite.org/lockingv3.html
PENDING_BYTE, SHARED_FIRST, SHARED_SIZE = 0x40000000, 0x40000002, 510


def sqlite_lock(path: Path, loader: Host, lets_it_write: bool) -> Lock:
    def take(file: int) -> None:
        fcntl.lockf(file, fcntl.LOCK_SH if lets_it_write else fcntl.LOCK_EX, SHARED_SIZE, SHARED_FIRST)

    def is_awaited() -> bool:
        if not lets_it_write:
            return str(path) in loader.open_files()
        pending = rf"WRITE {loader.pid} \S+:{path.stat().st_ino} {PENDING_BYTE} {PENDING_BYTE + 1}"
        return re.search(pending, Path("/proc/locks").read_text()) is not None

    return Lock(path, take, is_awaited)


def folder_lock(folder: Path, loader: Host) -> Lock:
    def is_awaited() -> bool:
        # Its nameless draft has been written to.
        return any(file.startswith(f"{folder}/#") for file in loader.open_files())

    return Lock(folder, lambda file: fcntl.flock(file, fcntl.LOCK_EX), is_awaited)


class Timer:
    """Is reached at a time, or else where `backstop` keeps the run from ending."""

    def __init__(self, seconds: float, backstop: Gate) -> None:
        self._seconds, self._backstop, self._since = seconds, backstop, 0.0

    def is_reached(self) -> bool:
        self._since = self._since or time.monotonic()
        return time.monotonic() > self._since + self._seconds or self._backstop.is_reached()

    def release(self) -> None:
        self._backstop.release()


def arm(lab: Lab, job: Job, moment: Moment, chance: Random) -> Gate:
    loader = lab.site if job.loads_on_site else lab.hub
    rows = chance.randrange(LARGE_ROWS - 1000 if job.is_large else FEWEST_CHANGES // 2)
    # This is more than a handshake and a few reports, and less than a run's segments.
    sizes = LONG_ROWS_HOLD if job.has_long_rows else range(6000, 3_000_000 if job.is_large else 15_000)
    size = chance.choice(sizes)
    match moment, job.target:
        case Moment.IDLE, _:
            return NoGate()
        case Moment.READING, _ if not job.has_server_source():
            return sqlite_lock(lab.sqlite_source, lab.site, lets_it_write=False)
        case Moment.READING, _:
            return lab.sources[job.source].relay.trap(at_text(MARK, False, rows))
        case Moment.SENDING | Moment.FETCHING, _:
            return lab.link.trap(amid_segment(lab, size, moment == Moment.SENDING))
        case Moment.ANYWHERE, target:
            last = {"sqlite": Moment.COMMITTING, "avro": Moment.WRITTEN}.get(target, Moment.COMMITTED)
            return Timer(chance.uniform(0, 0.5) ** 2, arm(lab, job, last, chance))
        case _, "sqlite":
            return sqlite_lock(lab.files / "target.db", loader, moment == Moment.COMMITTING)
        case _, "avro":
            return folder_lock(lab.files, loader)
    triggers = {
        Moment.OPENING: at_text(LEDGER_LOCK, True),
        Moment.LOADING: at_text(MARK, True, rows),
        Moment.WRITTEN: at_text(LEDGER_MOVE, True),
        Moment.COMMITTING: at_commit(holds_answer=False),
        Moment.COMMITTED: at_commit(holds_answer=True),
    }
    return lab.targets[job.target].relay.trap(triggers[moment])
