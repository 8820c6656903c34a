"""Figures, and the targets that they meet or miss, as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

Bound = Literal["at most", "under", "at least"]


def spread(figures: Iterable[float], digits: int = 2) -> str:
    """The median, and the range if there is one."""
    ordered = sorted(figures)
    middle, least, most = (f"{each:.{digits}f}" for each in [median(ordered), ordered[0], ordered[-1]])
    return middle if least == most else f"{middle} ({least} to {most})"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    print(f"\n{title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", flush=True)


@dataclass
class Target:
    what: str
    goal: str
    measured: str
    met: bool


def target(what: str, figure: float, bound: Bound, limit: float, unit: str = "", digits: int = 2) -> Target:
    met = {"at most": figure <= limit, "under": figure < limit, "at least": figure >= limit}[bound]
    return Target(what, f"{bound} {limit:.4g}{unit}", f"{figure:.{digits}f}{unit}", met)


def verdicts(targets: Sequence[Target]) -> None:
    rows = [[each.what, each.goal, each.measured, "met" if each.met else "**missed**"] for each in targets]
    if rows:
        title = f"Targets, {sum(each.met for each in targets)} of {len(targets)} met:"
        table(title, ["what", "target", "measured", "verdict"], rows)
