"""The flags that all benchmarks share."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def size(text: str) -> float:
    if not (number := float(text)) > 0:
        raise argparse.ArgumentTypeError("must be more than 0")
    return number


def program(text: str) -> Path:
    path = Path(text).resolve()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{path} is no program")
    return path


def parser(description: str | None, parts: Collection[str], rounds: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--rowferry", type=program, required=True, help="the binary to measure")
    flags.add_argument("--only", choices=parts, action="append", help="a part; repeatable (default: all)")
    flags.add_argument(
        "--rounds", type=count, default=rounds, help="timed runs of each (default %(default)s)"
    )
    return flags


def add_scale(flags: argparse.ArgumentParser) -> None:
    meaning = "the TPC-H scale factor; the default, %(default)s, gives 1.2 million rows"
    flags.add_argument("--scale", type=size, default=0.2, help=meaning)
