"""The tables of the database `source`, and the checksums by which results are compared with them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import servers

COLUMNS = {
    "lineitem": {
        "l_orderkey": "bigint",
        "l_partkey": "bigint",
        "l_suppkey": "bigint",
        "l_linenumber": "integer",
        "l_quantity": "numeric(15,2)",
        "l_extendedprice": "numeric(15,2)",
        "l_discount": "numeric(15,2)",
        "l_tax": "numeric(15,2)",
        "l_returnflag": "char(1)",
        "l_linestatus": "char(1)",
        "l_shipdate": "date",
        "l_commitdate": "date",
        "l_receiptdate": "date",
        "l_shipinstruct": "text",
        "l_shipmode": "text",
        "l_comment": "text",
    },
    "noise": {"id": "bigint", "a": "text", "b": "text", "c": "text", **dict.fromkeys("wxyz", "float8")},
}
# At this many rows for each unit of scale, both tables are about as large.
NOISE_ROWS = 6_000_000


def definition(table: str) -> str:
    return f"({', '.join(f'{name} {kind}' for name, kind in COLUMNS[table].items())})"


def create(table: str) -> str:
    # Autovacuum would work on one tool's rows in another's time.
    return f"CREATE TABLE {table} {definition(table)} WITH (autovacuum_enabled = off)"


def fill_lineitem(database: servers.Postgres, folder: Path, scale: float) -> None:
    """TPC-H's table. It also stays in the folder, as lineitem.csv."""
    generator = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.check_call(
        [generator, "csv", "-q", f"-s{scale}", "--tables=lineitem", f"--output-dir={folder}"]
    )
    load = f"\\copy lineitem FROM '{folder}/lineitem.csv' CSV HEADER"
    database.sql("source", create("lineitem"), load, "VACUUM FREEZE ANALYZE lineitem")


def fill_changes(database: servers.Postgres) -> None:
    """A tenth of lineitem's rows: four in five change a row, and the others are new."""
    database.sql(
        "source",
        "CREATE TABLE changes AS SELECT * FROM lineitem WHERE abs(hashint8(l_orderkey)) % 10 = 0",
        """UPDATE changes SET l_quantity = l_quantity + 1,
            l_orderkey = CASE WHEN l_orderkey % 5 = 0 THEN -l_orderkey ELSE l_orderkey END""",
        "VACUUM FULL changes",
        "VACUUM FREEZE ANALYZE changes",
    )


def fill_noise(database: servers.Postgres, scale: float) -> None:
    """Random strings and floats, which compress badly. They are the same each time."""
    strings = [
        f"left(encode(sha256(int8send(3 * n + {column})), 'base64'), 20 + (random() * 23)::int)"
        for column in range(3)
    ]
    floats = [f"(random() - 0.5) * 1e{power}" for power in [0, 3, 6, 9]]
    rows = f"SELECT n, {', '.join(strings + floats)} FROM generate_series(1, {round(NOISE_ROWS * scale)}) n"
    fill = f"INSERT INTO noise {rows}"
    database.sql("source", create("noise"), "SELECT setseed(0)", fill, "VACUUM FREEZE ANALYZE noise")


def fresh_source(database: servers.Postgres, table: str, scale: float) -> str:
    """Makes `source` anew with only this table, and gives its checksum."""
    database.sql("postgres", "DROP DATABASE IF EXISTS source (FORCE)", "CREATE DATABASE source")
    if table == "noise":
        fill_noise(database, scale)
    else:
        with tempfile.TemporaryDirectory() as folder:
            fill_lineitem(database, Path(folder), scale)
    return checksum(database, "source", f"TABLE {table}")


def empty_target(database: servers.Postgres, *statements: str) -> None:
    database.sql("postgres", "DROP DATABASE IF EXISTS target (FORCE)", "CREATE DATABASE target")
    database.sql("target", *statements, "CHECKPOINT")


def checksum(database: servers.Postgres, name: str, query: str) -> str:
    return database.sql(name, f"SELECT count(*), sum(hashtextextended(r::text, 0)) FROM ({query}) r")


def verify(what: str, database: servers.Postgres, query: str, expected: str) -> None:
    if (found := checksum(database, "target", query)) != expected:
        sys.exit(f"{what} gave the rows and checksum {found}, not {expected}")


def read_back(database: servers.Postgres, folder: Path, table: str) -> None:
    """Puts the folder's Parquet files into `target`, whose text for a value is the same whoever wrote it."""
    program = """import sys, pyarrow.csv, pyarrow.dataset
rows = pyarrow.dataset.dataset(sys.argv[1:])
with pyarrow.csv.CSVWriter(sys.stdout.buffer, rows.schema) as writer:
    for batch in rows.to_batches():
        writer.write(batch)"""
    read: list[str | Path] = [sys.executable, "-c", program, *folder.rglob("*.parquet")]
    with subprocess.Popen(read, stdout=subprocess.PIPE) as reader:
        write = database.command("target", f"COPY {table} FROM STDIN (FORMAT csv, HEADER)")
        subprocess.check_call(write, stdin=reader.stdout)
    if reader.returncode:
        sys.exit(f"the Parquet files in {folder} cannot be read")


def binary_copy_bytes(database: servers.Postgres, table: str) -> int:
    return int(database.sql("source", f"\\copy {table} TO PROGRAM 'wc -c' (FORMAT binary)"))
