"""Peak memory of `rowferry copy` for a large CSV file and for a schema of many tables, each at two sizes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import servers

BLOCK = 100_000


def measure(what: str, command: list[str | Path]) -> None:
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{what} failed")
    print(
        f"{what:24} {time.perf_counter() - started:6.1f} s, peak {usage.ru_maxrss / 1024:.0f} MiB", flush=True
    )


def large_file(binary: Path, folder: Path, gigabytes: float) -> None:
    source, target = folder / "large.csv", folder / f"{gigabytes}.parquet"
    line = (
        '{0},{1}.{2:02},2024-{3:02}-{4:02},"Order {0}, placed by customer {5:x} at the branch in town {1}"\n'
    )
    rows = (line.format(n, n % 9973, n % 100, n % 12 + 1, n % 28 + 1, n * 2654435761) for n in range(BLOCK))
    block = "".join(rows).encode()
    blocks = round(gigabytes * 1e9 / len(block))
    with source.open("wb") as file:
        file.write(b"id,amount,day,note\n")
        file.writelines([block] * blocks)
    measure(f"{source.stat().st_size / 1e9:.1f} GB of CSV", [binary, "copy", source, target])
    source.unlink()
    # In a process of its own: a child's peak starts at the size of its parent.
    total = "import sys, pyarrow.parquet as p, pyarrow.compute as c\n"
    total += "print(c.sum(p.read_table(sys.argv[1], columns=['id'])[0]))"
    if int(subprocess.check_output([sys.executable, "-c", total, target])) != blocks * sum(range(BLOCK)):
        sys.exit("the Parquet file has other rows")


def many_tables(binary: Path, database: servers.Postgres, count: int) -> None:
    source, target = f"source_{count}", f"target_{count}"
    database.sql("postgres", f"CREATE DATABASE {source}", f"CREATE DATABASE {target}")
    for number in range(count):
        rows = f"SELECT n AS id, md5((n + {number})::text) AS note FROM generate_series(1, 10000) n"
        database.sql(
            source, f"CREATE TABLE t{number} AS {rows}", f"ALTER TABLE t{number} ADD PRIMARY KEY (id)"
        )
    measure(f"{count} tables", [binary, "copy", database.url(source), database.url(target), "--tables", "*"])
    sums = [f"SELECT count(*), sum(hashtext(t::text)) FROM t{number} t" for number in range(count)]
    if database.sql(source, *sums) != database.sql(target, *sums):
        sys.exit("the tables differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rowferry", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--gigabytes", type=float, default=10, help="the larger file (default 10)")
    parser.add_argument("--tables", type=int, default=500, help="the larger schema (default 500)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, servers.postgres() as database:
        for share in [10, 1]:
            large_file(arguments.rowferry, Path(folder), arguments.gigabytes / share)
            many_tables(arguments.rowferry, database, arguments.tables // share)


if __name__ == "__main__":
    main()
