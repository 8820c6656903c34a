"""Faults in the middle of a segment. The relay's count of bytes shows what had to cross the link again."""

from dataclasses import dataclass
from pathlib import Path

import segments
from faults import Evidence, Inject, Side, damage, hub, site
from flight import Flight
from lab import Lab
from moments import LARGEST_PIECE, LONG_ROWS_HOLD, Gate, Moment
from promises import Broken, happens

# This covers what crosses beside a segment until the run ends: a handshake, reports, orders and framing.
OVERHEAD = 40_000
# The receiver must keep all that has passed the gate, except for the piece that the gate has cut in two.
LEAST_KEPT = LONG_ROWS_HOLD.start - LARGEST_PIECE - OVERHEAD
assert LEAST_KEPT > 2 * OVERHEAD, "a segment that starts again must not pass for overhead"


@dataclass(frozen=True)
class Partial:
    """The segments of a step, of which only the start has arrived."""

    is_upload: bool
    files: list[Path]
    kept: int
    full_size: int

    @property
    def missing(self) -> int:
        return self.full_size - self.kept


def look_at(lab: Lab, moment: Moment) -> Partial:
    is_upload = moment == Moment.SENDING
    if is_upload:
        files = segments.uploaded_parts(lab)
        full_size = segments.size(segments.spooled(lab))
    else:
        files = segments.downloads(lab)
        full_size = sum(map(segments.full_size, files))
    return Partial(is_upload, files, segments.size(files), full_size)


def await_partial(lab: Lab, moment: Moment) -> Partial | None:
    """Waits until the receiver has the segment's start on its disk. Without that, the fault has missed."""

    def is_ready() -> bool:
        partial = look_at(lab, moment)
        if partial.is_upload and not segments.is_spool_whole(lab):
            return False
        return partial.kept >= LEAST_KEPT and partial.missing > 0

    is_found = happens(is_ready, 15)
    partial = look_at(lab, moment)
    lab.note(f"{partial.kept} of {partial.full_size} bytes are kept")
    return partial if is_found else None


def check_carried(carried: int, least: int, most: int) -> None:
    if carried > most + OVERHEAD:
        raise Broken(f"bytes that had arrived were carried again: {carried} crossed, and {most} were needed")
    if carried < least:
        raise Broken(
            f"bytes that were lost were not carried again: {carried} crossed, and {least} were needed"
        )


def count_from_now(lab: Lab, partial: Partial, least: int, most: int) -> Evidence:
    before = lab.link.carried[partial.is_upload]

    def evidence() -> bool:
        carried = lab.link.carried[partial.is_upload] - before
        lab.note(f"{carried} bytes have crossed since the fault")
        check_carried(carried, least, most)
        return True

    return evidence


def missed() -> bool:
    return False


def break_link(flight: Flight, victim: Side | None) -> None:
    """The link is cut in any case, or the relay would go on to deliver what it holds."""
    if victim:
        victim(flight).kill()
    flight.lab.link.cut()


def interrupt(victim: Side | None) -> Inject:
    """The link breaks, perhaps because one end is killed. Only the missing bytes may cross afterwards."""

    def inject(flight: Flight, moment: Moment, _gate: Gate) -> Evidence:
        partial = await_partial(flight.lab, moment)
        if partial is None:
            return missed
        evidence = count_from_now(flight.lab, partial, 0, partial.missing)
        break_link(flight, victim)
        if victim:
            victim(flight).start()
        return evidence

    return inject


def spoil(deletes: bool) -> Inject:
    """The start of the segment is damaged or deleted. The segment may then cross once more, but not twice."""

    def inject(flight: Flight, moment: Moment, _gate: Gate) -> Evidence:
        lab = flight.lab
        if await_partial(lab, moment) is None:
            return missed
        # A running agent has its download in memory, while a running coordinator reads its pieces back.
        victim = site if moment == Moment.FETCHING else flight.chance.choice([hub, None])
        if victim:
            break_link(flight, victim)
        partial = look_at(lab, moment)
        file = max(partial.files, key=lambda file: file.stat().st_size)
        lost = file.stat().st_size
        if deletes:
            lab.note(f"{file} is deleted")
            file.unlink()
        else:
            lost -= damage(flight, file)
        # A coordinator that runs on has also got a part of the next piece.
        least = lost + max(0, partial.missing - (0 if victim else LARGEST_PIECE))
        evidence = count_from_now(lab, partial, least, partial.missing + partial.full_size)
        if victim:
            victim(flight).start()
        return evidence

    return inject
