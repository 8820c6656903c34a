"""Prints Avro and Parquet files as JSON, as libraries that share no code with rowferry read them.

Each line of the input is a path as a JSON string, and is answered by one line.
"""

import json
import sys
import traceback

import fastavro
import pyarrow.parquet


def spell(value):
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)


def read(path):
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
    # Floats are given as text, so that no JSON parser can round them.
    rows = [{name: repr(v) if isinstance(v, float) else v for name, v in row.items()} for row in rows]
    return {"name": record, "order": list(columns), "columns": columns, "rows": rows}


for line in sys.stdin:
    try:
        answer = read(json.loads(line))
    except Exception:
        answer = {"error": traceback.format_exc()}
    print(json.dumps(answer, default=spell), flush=True)
