"""Prints figures as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median


def spread(figures: Iterable[float], digits: int = 2) -> str:
    """The median, and the range if there is one."""
    ordered = sorted(figures)
    middle, least, most = (f"{each:.{digits}f}" for each in [median(ordered), ordered[0], ordered[-1]])
    return middle if least == most else f"{middle} ({least} to {most})"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    print(f"\n{title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", flush=True)


@dataclass
class Figure:
    """One of the main figures, which the summary repeats."""

    what: str
    value: float
    unit: str
    digits: int = 2


def summary(figures: Sequence[Figure]) -> None:
    rows = [[each.what, f"{each.value:.{each.digits}f}{each.unit}"] for each in figures]
    if rows:
        table("Summary:", ["what", "measured"], rows)
