"""Runs its arguments as SQL in DuckDB, with the postgres extension from its package and no downloads."""

import sys
from importlib.resources import files

import duckdb

extensions = files("duckdb_extension_postgres_scanner") / "extensions" / f"v{duckdb.__version__}"
with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
    connection.load_extension(str(extensions / "postgres_scanner.duckdb_extension"))
    for statement in sys.argv[1:]:
        connection.execute(statement)
