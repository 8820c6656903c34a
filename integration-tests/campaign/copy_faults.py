"""Faults that strike a diff's kept copy between two runs. The next run must send its table whole."""

import shutil

from faults import Evidence, damage, held
from flight import Flight
from moments import Gate, Moment


def delete(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    if flight.chance.random() < 0.5:
        flight.copies[-1].path.unlink()
    else:
        shutil.rmtree(flight.lab.site.data / "diff")
    return held


def spoil(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    damage(flight, flight.copies[-1].path)
    return held


def restore_older(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    """An older copy comes back under its own name, as from a backup, or under that of the present one."""
    older, present = flight.copies[-2:]
    present.path.unlink()
    path = flight.chance.choice([older.path, present.path])
    path.write_bytes(older.content)
    flight.lab.note(f"{path} has the rows of {older.path.name}")
    return held
