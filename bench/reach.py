"""Measures the main figures in one run.

The exit status is 1 if a part failed or gave a wrong result.
"""

import subprocess
import sys
from collections.abc import Callable

import compare
import faults
import isolation
import links
import options
import scale
import servers
from report import Figure, summary
from workloads import WORKLOADS

PARTS = [*WORKLOADS, *links.PARTS, "rows", "join", *faults.PARTS]
# Each of their rounds is long, and they vary little.
MOST_LONG_ROUNDS = 3


def main() -> None:
    flags = options.parser(__doc__, PARTS, rounds=5)
    options.add_scale(flags)
    for module in [compare, links, scale]:
        module.add_options(flags)
    arguments = flags.parse_args()
    isolation.only_loopback()
    binary, size, chosen = arguments.rowferry, arguments.scale, arguments.only or PARTS
    workloads, few = [name for name in WORKLOADS if name in chosen], min(arguments.rounds, MOST_LONG_ROUNDS)
    parts: dict[str, Callable[[servers.Postgres], list[Figure]]] = {
        "compare": lambda at: compare.contests(
            binary, at, size, arguments.rounds, workloads, arguments.tools
        ),
        "link": lambda at: links.slow_link(binary, at, size, few),
        "rows": lambda at: scale.many_rows(binary, at, size, few),
        "join": lambda at: scale.large_join(binary, at, size, arguments.map_memory),
        "small": lambda at: links.small_work(binary, at, arguments.times),
        "cut": lambda at: faults.cuts(binary, at, size, few),
        "silence": lambda at: faults.silences(binary, at, size, few),
        "verify": lambda at: faults.one_cent(binary, at, size, few),
    }
    figures, failed = [], []
    for name, measure in parts.items():
        if name in chosen or (name == "compare" and workloads):
            # A server of its own, so that a part does not pay for what the one before has written.
            with servers.postgres() as database:
                try:
                    figures += measure(database)
                except (SystemExit, subprocess.CalledProcessError, TimeoutError) as failure:
                    print(failure, file=sys.stderr)
                    failed.append(name)
    summary(figures)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
