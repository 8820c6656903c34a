"""The tables that compare.py prints."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from meter import Cost
from report import Figure, spread, table


@dataclass
class Result:
    costs: dict[str, list[Cost]]
    wire_bytes: dict[str, int]
    file_bytes: dict[str, int]
    binary_copy_bytes: int

    def seconds(self, tool: str) -> float:
        return median(cost.seconds for cost in self.costs[tool])


def main_figures(results: dict[str, Result]) -> list[Figure]:
    """Compares rowferry with each other tool that has run."""
    ours = {name: result for name, result in results.items() if "rowferry" in result.costs}
    found = []
    for name, result in ours.items():
        for tool in result.costs:
            # psql only reads where rowferry writes Parquet, so their times say nothing side by side.
            if tool != "rowferry" and not (tool == "psql" and result.file_bytes):
                ratio = result.seconds("rowferry") / result.seconds(tool)
                found.append(Figure(f"`{name}`: time beside {tool}", ratio, " times"))
    if insert := ours.get("insert"):
        share = 100 * insert.wire_bytes["rowferry"] / insert.binary_copy_bytes
        found.append(Figure("`insert`: wire bytes beside binary COPY", share, "%"))
    return found


def beside_rowferry(figures: dict[str, list[float]], tool: str, digits: int) -> str:
    if tool not in figures:
        return ""
    cell, own = spread(figures[tool], digits), median(figures[tool])
    if tool != "rowferry" and "rowferry" in figures and own:
        cell += f", **{median(figures['rowferry']) / own:.2f}**"
    return cell


def inside_rowferry(costs: list[Cost]) -> list[str]:
    receipts = [json.loads(cost.output) for cost in costs]
    cells = [spread(receipt["steps"][step]["seconds"] for receipt in receipts) for step in range(2)]
    for service in ["agent", "coordinator"]:
        cells.append(spread(cost.service_cpu[service] for cost in costs))
        cells.append(spread((cost.service_peak_mib[service] for cost in costs), 0))
    return cells


def show(results: dict[str, Result], tools: list[str]) -> None:
    print("\nMedians, with their range. In bold: rowferry's figure divided by that tool's.")
    if "psql" in tools and any(result.file_bytes for result in results.values()):
        print("psql only reads where the others write Parquet. rowferry has `repack: false`.")
    measures: list[tuple[str, Callable[[Cost], float], int]] = [
        ("Wall time in seconds:", lambda cost: cost.seconds, 2),
        ("CPU seconds of the tool's own processes:", lambda cost: cost.cpu, 2),
        ("CPU seconds of PostgreSQL:", lambda cost: cost.postgres_cpu, 2),
        ("CPU seconds of both:", lambda cost: cost.cpu + cost.postgres_cpu, 2),
        ("Peak memory in MiB, summed over the tool's processes:", lambda cost: cost.peak_mib, 0),
    ]
    for title, figure, digits in measures:
        rows = []
        for name, result in results.items():
            figures = {tool: list(map(figure, costs)) for tool, costs in result.costs.items()}
            rows.append([f"`{name}`", *(beside_rowferry(figures, tool, digits) for tool in tools)])
        table(title, ["workload", *tools], rows)

    rows = []
    for name, result in results.items():
        megabytes = {"binary COPY": [result.binary_copy_bytes / 1e6]}
        megabytes |= {tool: [size / 1e6] for tool, size in result.wire_bytes.items()}
        rows.append([f"`{name}`", *(beside_rowferry(megabytes, tool, 1) for tool in ["binary COPY", *tools])])
    table("MB on the wire:", ["workload", "binary COPY", *tools], rows)

    writers = [tool for tool in tools if any(tool in result.file_bytes for result in results.values())]
    rows = [
        [f"`{name}`", *(f"{result.file_bytes[tool] / 1e6:.1f}" for tool in writers)]
        for name, result in results.items()
        if result.file_bytes
    ]
    if rows:
        table("MB of Parquet, with each tool's default codec:", ["workload", *writers], rows)

    if "rowferry" in tools:
        services = [
            f"{service}'s {cost}" for service in ["agent", "coordinator"] for cost in ["CPU s", "MiB"]
        ]
        rows = [[f"`{name}`", *inside_rowferry(result.costs["rowferry"])] for name, result in results.items()]
        table("Inside rowferry:", ["workload", "transfer, s", "load, s", *services], rows)
