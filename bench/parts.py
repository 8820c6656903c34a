"""The command line of a benchmark whose parts all take the same arguments and share one PostgreSQL."""

from collections.abc import Callable
from pathlib import Path

import isolation
import options
import servers
from report import Figure, summary

# Takes the binary, the server, the scale and the number of rounds.
Part = Callable[[Path, servers.Postgres, float, int], list[Figure]]


def run(description: str | None, parts: dict[str, Part]) -> None:
    flags = options.parser(description, parts, rounds=3)
    options.add_scale(flags)
    arguments = flags.parse_args()
    isolation.only_loopback()
    figures = []
    with servers.postgres() as database:
        for name, measure in parts.items():
            if name in (arguments.only or parts):
                figures += measure(arguments.rowferry, database, arguments.scale, arguments.rounds)
    summary(figures)
