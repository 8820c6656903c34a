"""Has rowferry copy each file to Parquet and to Avro, and compares all three with pyarrow and fastavro."""

import os
import struct
import subprocess
import sys
import uuid

import fastavro
import pyarrow
import pyarrow.parquet

# It breaks the format's rules.
MAY_BE_REFUSED = "incorrect_map_schema.parquet"
# Their maps have numbers as keys.
NOT_FOR_AVRO = ("nested_maps.snappy.parquet", "map_no_value.parquet")
# pyarrow wraps these around; the answers are those of the file's own notes.
SPARK = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, None, 9089380393200000000]

# Python's own times end in the year 9999 and at microseconds, so instants are compared as nanoseconds.
for unit, nanos in [("millis", 10**6), ("micros", 10**3), ("nanos", 1)]:
    for kind in ["timestamp", "local-timestamp"]:
        fastavro.read.LOGICAL_READERS[f"long-{kind}-{unit}"] = lambda count, *_, nanos=nanos: count * nanos
fastavro.read.LOGICAL_READERS["fixed-duration"] = lambda span, *_: "P{}M{}DT{:g}S".format(
    *(
        count / unit if unit > 1 else count
        for count, unit in zip(struct.unpack("<3I", span), [1, 1, 1000], strict=True)
    )
)


def plain(value):
    if isinstance(value, pyarrow.Scalar) and not value.is_valid:
        return None
    if isinstance(value, pyarrow.TimestampScalar):
        return value.value * {"ms": 10**6, "us": 10**3, "ns": 1}[value.type.unit]
    if isinstance(value, pyarrow.MapScalar):
        return [[plain(entry[0]), plain(entry[1])] for entry in value.values]
    if isinstance(value, dict | pyarrow.StructScalar):
        return [[key, plain(item)] for key, item in value.items()]
    if isinstance(value, list | pyarrow.ListScalar):
        return [plain(item) for item in value]
    if isinstance(value, pyarrow.Scalar):
        return plain(value.as_py())
    return repr(value) if isinstance(value, float) else str(value) if isinstance(value, uuid.UUID) else value


def read(path):
    if path.endswith(".avro"):
        with open(path, "rb") as file:
            return [plain(list(row.values())) for row in fastavro.reader(file)]
    return [plain(list(row)) for row in zip(*pyarrow.parquet.read_table(path).columns, strict=True)]


def difference(source, target):
    copy = subprocess.run([sys.argv[1], "copy", source, target], capture_output=True, text=True)
    if source.endswith(MAY_BE_REFUSED):
        return copy.returncode not in (0, 1) and copy.stderr
    if source.endswith(NOT_FOR_AVRO) and target.endswith(".avro"):
        return "only text keys" not in copy.stderr and "not refused"
    if copy.returncode:
        return copy.stderr
    is_spark = source.endswith("int96_from_spark.parquet")
    theirs, ours = (
        [[micros and micros * 1000] for micros in SPARK] if is_spark else read(source),
        read(target),
    )
    return next(((a, b) for a, b in zip(theirs, ours, strict=True) if a != b), None)


agreeing = 0
for source in sys.argv[2:]:
    name = os.path.basename(source)
    differences = [difference(source, f"{name}.{ending}") for ending in ["parquet", "avro"]]
    if any(differences):
        print(name, [str(found)[:400] for found in differences])
    else:
        agreeing += 1
print(agreeing, "files agree")
