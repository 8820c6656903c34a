"""Where segments lie while they cross the link. The names are those that the manual gives."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lab import Lab


def size(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        # Its owner may have removed it since it was listed.
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def spooled(lab: Lab) -> list[Path]:
    """The segments that the agent has written, and the coordinator has not acknowledged."""
    return sorted(file for file in lab.site.files("spool") if file.suffix == ".parquet")


def is_spool_whole(lab: Lab) -> bool:
    """Whether a restarted agent would send the rest, and not read its source again."""
    return any(file.name == "outcome.json" for file in lab.site.files("spool"))


def uploaded_parts(lab: Lab) -> list[Path]:
    """The coordinator's pieces of segments that are not whole yet."""
    pieces = [file for file in lab.hub.files("work") if ".partial-" in file.parent.name]
    # A `#` marks a file that the store is still writing.
    return sorted(piece for piece in pieces if "#" not in piece.name)


def downloads(lab: Lab) -> list[Path]:
    """What the agent has of its steps' inputs. Each name starts with a run, and ends with the full size."""
    return sorted(lab.site.files("spool/_inbox"))


def run_of(download: Path) -> str:
    return download.name.partition(".")[0]


def full_size(download: Path) -> int:
    return int(download.name.rpartition("-")[2])
