"""Moves one table with dlt: connectorx reads it as Arrow, and it is loaded without a pass over its rows."""

import argparse
import os
from typing import Any

import dlt  # type: ignore[import-not-found]
from dlt.sources.sql_database import sql_table  # type: ignore[import-not-found]

KEY = ["l_orderkey", "l_linenumber"]
HINTS: dict[str, dict[str, Any]] = {
    "insert": {"write_disposition": "append"},
    "upsert": {"write_disposition": {"disposition": "merge", "strategy": "upsert"}, "primary_key": KEY},
    "scd": {
        "write_disposition": {
            "disposition": "merge",
            "strategy": "scd2",
            "validity_column_names": ["valid_from", "valid_to"],
            "row_version_column_name": "row_hash",
        },
        # Without it, the versions of keys that the input lacks would be closed.
        "merge_key": KEY,
    },
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("load", choices=HINTS)
for name in ["source", "source_table", "target", "target_table", "scratch"]:
    parser.add_argument(name)
arguments = parser.parse_args()

os.environ |= {
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    # dlt insists on one. The benchmark's server does not ask for it.
    "DESTINATION__POSTGRES__CREDENTIALS__PASSWORD": "unused",
    "DLT_DATA_DIR": arguments.scratch,
    # Several plain files, which load side by side.
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "DATA_WRITER__FILE_MAX_ITEMS": "200000",
}
rows = sql_table(
    arguments.source.replace("postgres://", "postgresql+psycopg2://"),
    arguments.source_table,
    backend="connectorx",
    backend_kwargs={"conn": arguments.source, "return_type": "arrow_stream"},
    chunk_size=100_000,
    reflection_level="full_with_precision",
)
rows.apply_hints(table_name=arguments.target_table, **HINTS[arguments.load])
if arguments.target.startswith("postgres://"):
    # Its binary COPY through ADBC refuses lineitem's `integer` column.
    destination, file_format = dlt.destinations.postgres(arguments.target), "csv"
else:
    destination, file_format = dlt.destinations.filesystem(arguments.target), "parquet"
pipeline = dlt.pipeline("bench", destination=destination, dataset_name="public")
pipeline.run(rows, loader_file_format=file_format)
