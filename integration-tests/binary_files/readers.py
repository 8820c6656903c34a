"""The Parquet that rowferry writes by default is read right by pyarrow, DuckDB, Polars and fastparquet."""

import datetime
import random
from decimal import Decimal

import duckdb
import fastparquet
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
from common import copy, run_checks

# Enough for the pages of a work table to be worth copying.
ROWS = 1200
EPOCH = datetime.datetime(1970, 1, 1)
draw = random.Random(18)


def whole(bits, is_signed=True):
    return lambda: draw.getrandbits(bits) - (is_signed << bits - 1)


def decimal(digits, scale):
    return lambda: Decimal(f"{draw.randrange(1 - 10**digits, 10**digits)}e-{scale}")


def moment():
    return EPOCH + datetime.timedelta(microseconds=whole(53)())


FLAT = {
    "boolean": (pa.bool_(), lambda: draw.random() < 0.5),
    "billions": (pa.int64(), lambda: draw.randrange(10**9)),
    **{f"int{bits}": (pa.type_for_alias(f"int{bits}"), whole(bits)) for bits in [8, 16, 32, 64]},
    **{f"uint{bits}": (pa.type_for_alias(f"uint{bits}"), whole(bits, False)) for bits in [8, 16, 32, 64]},
    "real": (pa.float32(), lambda: whole(20)() / 8),
    "double": (pa.float64(), lambda: draw.choice([draw.random(), float("inf"), -1e300])),
    **{f"decimal{digits}": (pa.decimal128(digits, 1), decimal(digits, 1)) for digits in [1, 9, 18, 38]},
    "text": (pa.string(), lambda: draw.choice(["", "é😀", str(draw.random()) * 20])),
    "binary": (pa.binary(), lambda: draw.randbytes(draw.randrange(9))),
    "date": (pa.date32(), lambda: moment().date()),
    "time": (pa.time64("us"), lambda: moment().time()),
    "timestamp": (pa.timestamp("us"), moment),
    "nanos": (pa.timestamp("ns"), moment),
    "timestamptz": (pa.timestamp("us", "UTC"), lambda: moment().replace(tzinfo=datetime.UTC)),
}
NESTED = {
    "list": (pa.list_(pa.int64()), lambda: [whole(40)() for _ in range(draw.randrange(3))]),
    "record": (pa.struct([("n", pa.int32()), ("t", pa.string())]), lambda: {"n": whole(32)(), "t": "x"}),
    "map": (pa.map_(pa.string(), pa.int64()), lambda: {"k": whole(40)()}),
}


def with_pyarrow(path):
    table = pq.read_table(path)
    return {name: table[name].to_pylist(maps_as_pydicts="strict") for name in table.column_names}


def with_duckdb(path):
    table = pa.table(duckdb.sql(f"from '{path}'"))
    return {name: table[name].to_pylist(maps_as_pydicts="strict") for name in table.column_names}


def with_polars(path):
    return polars.read_parquet(path).to_dict(as_series=False)


def with_fastparquet(path):
    """For dates, times and records it gives timestamps, lengths of time, and a column for each field."""
    frame = fastparquet.ParquetFile(path).to_pandas()
    found = {name: [None if pandas.isna(v) is True else v for v in frame[name].tolist()] for name in frame}
    if "date" in found:
        found["date"] = [at and at.date() for at in found["date"]]
        # It gives an instant in UTC, but names the zone only in files from pandas.
        found["timestamptz"] = [at and at.replace(tzinfo=datetime.UTC) for at in found["timestamptz"]]
        found["time"] = [span and (EPOCH + span).time() for span in found["time"]]
    else:
        found["record"] = [
            t and {"n": n, "t": t} for n, t in zip(found["record.n"], found["record.t"], strict=True)
        ]
    return found


def is_right(reader, found, expected):
    # fastparquet gives any decimal as a float.
    if reader is with_fastparquet and isinstance(expected, Decimal):
        return abs(Decimal(found) - expected) <= abs(expected) / 10**14
    return found == expected


def check_every_type_with_and_without_nulls():
    for types, share in [(FLAT, 0), (FLAT, 0.2), (NESTED, 0.2)]:
        values = {
            name: [None if draw.random() < share else make() for _ in range(ROWS)]
            for name, (_, make) in types.items()
        }
        schema = pa.schema([pa.field(name, kind, share > 0) for name, (kind, _) in types.items()])
        pq.write_table(pa.table(values, schema), "in.parquet")
        copy("in.parquet", "out.parquet", "--type", "replace")
        for reader in [with_pyarrow, with_duckdb, with_polars, with_fastparquet]:
            found = reader("out.parquet")
            for name, expected in values.items():
                wrong = [
                    pair for pair in zip(found[name], expected, strict=True) if not is_right(reader, *pair)
                ]
                assert not wrong, (reader.__name__, name, len(wrong), wrong[0])


run_checks(globals())
