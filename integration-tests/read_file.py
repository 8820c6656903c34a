"""Prints an Avro or Parquet file as JSON, as libraries that share no code with rowferry read it."""

import json
import sys

import fastavro
import pyarrow.parquet


def spell(value):
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)


path = sys.argv[1]
if path.endswith(".avro"):
    with open(path, "rb") as file:
        reader = fastavro.reader(file)
        rows = list(reader)
        columns = {field["name"]: field["type"] for field in reader.writer_schema["fields"]}
        record = reader.writer_schema["name"]
else:
    table = pyarrow.parquet.read_table(path)
    rows, record = table.to_pylist(), None
    columns = {field.name: str(field.type) for field in table.schema}
# As text, so that no JSON parser can round them.
rows = [{name: repr(v) if isinstance(v, float) else v for name, v in row.items()} for row in rows]
json.dump(
    {"name": record, "order": list(columns), "columns": columns, "rows": rows}, sys.stdout, default=spell
)
