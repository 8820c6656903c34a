"""Each type of Parquet and Avro, and what writers say about it, is read exactly or refused."""

import datetime
import json
import struct
import uuid
from decimal import Decimal
from pathlib import Path

import duckdb
import fastavro
import fastparquet
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    column,
    copy,
    equal,
    failed,
    job,
    read_avro,
    record,
    refused,
    rowferry,
    rows,
    run_checks,
    succeeded,
    write_avro,
    write_parquet,
)

ID = "123e4567-e89b-12d3-a456-426614174000"
SPARK = "org.apache.spark."
SPARK_SCHEMA = SPARK + "sql.parquet.row.metadata"
# The Julian 1500-06-15 is the day that the Gregorian calendar calls 1500-06-25.
JULIAN_JUNE = datetime.date(1500, 6, 25)
JULIAN_NOON = datetime.datetime(1500, 6, 25, 12)


def spark_notes(version="3.5.1", **types):
    fields = [{"name": name, "type": kind, "nullable": True, "metadata": {}} for name, kind in types.items()]
    return {SPARK + "version": version, SPARK_SCHEMA: json.dumps({"type": "struct", "fields": fields})}


def only_ids(path):
    succeeded(job({"files": path, "columns": ["id"]}, {"file": "ids.parquet", "type": "replace"}))
    return pq.read_table("ids.parquet")["id"].to_pylist()


def check_types_of_duckdb_at_any_depth():
    values = {
        "span": ("interval '1 year 2 months 3 days 4.005 seconds'", "P14M3DT4.005S"),
        "hours": ("interval '600 hours'", "P0M0DT2160000S"),
        "id": (f"uuid '{ID}'", ID),
        "doc": ("""json '{"a": [1, null]}'""", {"a": [1, None]}),
        "clock": ("timetz '12:30:00+02'", "10:30:00+00"),
    }
    shapes = "{0} as {1}, [{0}, null] as {1}_list, {{'x': {0}}} as {1}_record, map {{'k': {0}}} as {1}_map"
    query = "select " + ", ".join(shapes.format(sql, name) for name, (sql, _) in values.items())
    duckdb.sql(f"copy ({query}) to 'in.parquet'")
    expected = {}
    for name, (_, value) in values.items():
        expected |= {name: value, f"{name}_list": [value, None]}
        expected |= {f"{name}_record": {"x": value}, f"{name}_map": {"k": value}}
    equal(rows("in.parquet"), [expected])
    for between in ["out.parquet", "out.avro"]:
        copy("in.parquet", between)
        equal(rows(between), [expected])

    # A file that takes more rows keeps its types.
    def seen(path):
        found = duckdb.sql(f"from '{path}'")
        return [str(kind) for kind in found.types], duckdb.sql("select found::text from found").fetchall()

    types, once = seen("in.parquet")
    copy("out.avro", "in.parquet", "--type", "insert")
    equal(seen("in.parquet"), (types, once * 2))
    equal(rows("in.parquet"), [expected] * 2)
    duckdb.sql("copy (select [interval '1 second'] as v) to 'spans.parquet'")
    Path("fine.jsonl").write_text('{"v": ["PT1S"]}\n{"v": ["PT2S", "PT0.0001S"]}\n')
    failed(rowferry("copy", "fine.jsonl", "spans.parquet", "--type", "insert"), "row 2", "exactly")


def check_infinite_timestamps_of_duckdb_are_refused():
    for value in ["'infinity'::timestamp_ns", "['-infinity'::timestamp_ns]", "'infinity'::timestamptz"]:
        duckdb.sql(f"copy (select 1 as id, {value} as v) to 'in.parquet'")
        refused("in.parquet", "`v`", "row 1", "infinite")
        equal(only_ids("in.parquet"), [1])
    pandas.DataFrame({"v": [pandas.Timestamp.max]}).to_parquet("last.parquet")
    equal(column("last.parquet"), ["2262-04-11 23:47:16.854775807"])


def check_int96_in_the_padded_pages_of_fastparquet():
    for texts in [["1969-12-31 23:59:59.000001", None], ["2024-01-02 03:04:05.000000006", None]]:
        frame = pandas.DataFrame({"v": pandas.Series(texts, dtype="datetime64[ns]")})
        fastparquet.write("in.parquet", frame, times="int96")
        equal(column("in.parquet"), texts)


def check_an_enum_is_text_and_survives_an_insert():
    write_parquet("in.parquet", pa.table({"v": ["a", None]}), {})
    # No writer here makes one, so the column's old and new annotations are changed from those of text.
    text, enum = b"\x25\x00\x4c\x1c\0\0", b"\x25\x08\x4c\x4c\0\0"
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes().replace(text, enum))
    equal(column("in.parquet"), ["a", None])
    copy("rows.jsonl", "in.parquet", "--type", "insert")
    equal(pq.ParquetFile("in.parquet").schema.column(0).logical_type.type, "ENUM")
    equal(duckdb.sql("from 'in.parquet'").fetchall(), [("a",), (None,)] * 2)


def check_128_bit_integers_of_polars_are_refused_with_a_way_out():
    frame = polars.DataFrame({"v": polars.Series([2**100], dtype=polars.Int128)})
    frame.write_parquet("in.parquet")
    refused("in.parquet", "unsupported", "cast them to Decimal")
    frame.cast(polars.Decimal(38, 0)).write_parquet("in.parquet")
    equal(column("in.parquet"), [2**100])


def check_uuids_as_bytes_and_in_files_that_differ_in_nulls():
    for name, nullable in [("a", True), ("b", False)]:
        schema = pa.schema([pa.field("v", pa.uuid(), nullable)])
        pq.write_table(pa.table([[uuid.UUID(ID).bytes]], schema), f"in_{name}.parquet")
    equal(column("in_*.parquet"), [ID, ID])
    equal(rows("in_a.parquet", "--types", "v=binary"), [{"v": "\\x" + uuid.UUID(ID).hex}])


def check_types_without_a_meaning_are_refused_and_can_be_left_out():
    duckdb.sql("copy (select 1 as id, 5::variant as v) to 'variant.parquet'")
    pandas.DataFrame({"id": [1], "v": pandas.period_range("2024-01", periods=1, freq="M")}).to_parquet(
        "p.parquet"
    )
    big = {"type": "array", "items": {"type": "bytes", "logicalType": "big-decimal"}}
    write_avro("big.avro", record(id="int", v=big), [{"id": 1, "v": [b"\x02\x05\x00"]}])
    for path, kind in [("variant.parquet", "VARIANT"), ("p.parquet", "periods"), ("big.avro", "big-decimal")]:
        refused(path, "`v`", kind)
        equal(only_ids(path), [1])
    write_avro("tree.avro", record(next=["null", "Theirs"]), [{"next": None}])
    refused("tree.avro", "contains itself")


def check_layouts_of_arrow_keep_their_values_and_survive_an_insert():
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5, 6000, datetime.UTC)
    columns = {
        "half": (pa.float16(), 1.5, 1.5),
        "unsigned": (pa.uint64(), 2**64 - 1, 2**64 - 1),
        "wide": (pa.decimal256(50, 0), Decimal(10**49), 10**49),
        "day": (pa.date64(), datetime.date(1500, 6, 15), "1500-06-15"),
        "clock": (pa.time32("s"), datetime.time(1, 2, 3), "01:02:03"),
        "berlin": (pa.timestamp("ms", "Europe/Berlin"), moment, "2024-01-02 03:04:05.006+00:00"),
        "wait": (pa.duration("ms"), -3_600_500, "PT-1H-0.5S"),
        "label": (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
        "blob": (pa.large_binary(), b"\0", "\\x00"),
    }
    table, expected = {}, {}
    for name, (kind, value, spelled) in columns.items():
        table |= {name: pa.array([value], kind), f"{name}s": pa.array([[value, None]], pa.large_list(kind))}
        expected |= {name: spelled, f"{name}s": [spelled, None]}
    pq.write_table(pa.table(table), "in.parquet")
    before = pq.read_table("in.parquet")
    equal(rows("in.parquet"), [expected])
    copy("in.parquet", "out.avro")
    copy("in.parquet", "out.parquet")
    copy("out.parquet", "in.parquet", "--type", "insert")
    equal(pq.read_table("in.parquet").to_pylist(), before.to_pylist() * 2)
    equal(pq.read_schema("in.parquet").field("berlins").type, before.schema.field("berlins").type)


def check_int96_is_an_instant_where_the_writer_says_so():
    last = datetime.datetime(9999, 12, 31, 1, 2, 3, 4)
    table = pa.table(
        {
            "v": [last],
            "list": [[last, None]],
            "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.timestamp("ns"))),
        }
    )
    for notes, zone in [({}, ""), (spark_notes(), "+00:00"), ({"writer.time.zone": "Asia/Tokyo"}, "+00:00")]:
        write_parquet("in.parquet", table, notes, use_deprecated_int96_timestamps=True)
        spelled = f"9999-12-31 01:02:03.000004{zone}"
        fine = f"1970-01-01 00:00:00.000000001{zone}"
        equal(rows("in.parquet"), [{"v": spelled, "list": [spelled, None], "map": {"k": fine}}])


def check_the_legacy_calendar_of_spark_and_hive():
    legacy = spark_notes() | {SPARK + "legacyDateTime": ""}
    days = [JULIAN_JUNE, datetime.date(1582, 10, 14), datetime.date(1582, 10, 15), None]
    julian = ["1500-06-15", "1582-10-04", "1582-10-15", None]
    gregorian = [day and str(day) for day in days]
    date = {"type": "int", "logicalType": "date"}
    for notes, expected in [
        (legacy, julian),
        (spark_notes("2.4.8"), julian),
        ({"writer.date.proleptic": "false"}, julian),
        (spark_notes("3.0.0"), gregorian),
    ]:
        write_parquet("in.parquet", pa.table({"v": days, "all": [days] * 4}), notes)
        write_avro("in.avro", record(v=["null", date]), [{"v": day} for day in days], metadata=notes)
        equal(rows("in.parquet"), [{"v": day, "all": expected} for day in expected])
        equal(column("in.avro"), expected)
    # Spark's 0001-01-01, and a leap day that the Gregorian calendar lacks.
    write_parquet("in.parquet", pa.table({"v": pa.array([-719_164], pa.date32())}), legacy)
    equal(column("in.parquet"), ["0001-01-01"])
    write_parquet("in.parquet", pa.table({"v": [datetime.date(1500, 3, 10)]}), legacy)
    refused("in.parquet", "row 1", "only the Julian calendar")
    write_parquet("in.parquet", pa.table({"v": days}), {SPARK_SCHEMA: legacy[SPARK_SCHEMA]})
    refused("in.parquet", "row 1", "CORRECTED")

    instants = pa.table(
        {"v": pa.array([datetime.datetime(1900, 1, 1), JULIAN_NOON], pa.timestamp("us", "UTC"))}
    )
    for key, is_int96 in [("legacyDateTime", False), ("legacyINT96", True)]:
        for zone in ["UTC", "Europe/Berlin"]:
            notes = spark_notes() | {SPARK + key: "", SPARK + "timeZone": zone}
            write_parquet(f"{zone[0]}.parquet", instants, notes, use_deprecated_int96_timestamps=is_int96)
        equal(column("U.parquet"), ["1900-01-01 00:00:00+00:00", "1500-06-15 12:00:00+00:00"])
        refused("E.parquet", "row 2", "CORRECTED")


def check_a_load_into_a_file_with_the_legacy_calendar():
    notes = spark_notes("2.4.8") | {SPARK + "legacyDateTime": ""}
    write_parquet("t.parquet", pa.table({"v": [JULIAN_JUNE]}), notes)
    write_avro(
        "t.avro", record(v={"type": "int", "logicalType": "date"}), [{"v": JULIAN_JUNE}], metadata=notes
    )
    Path("new.csv").write_text("v\n1400-01-01\n")
    copy("new.csv", "t.parquet", "--type", "insert")
    failed(rowferry("copy", "new.csv", "t.avro", "--type", "insert"), "legacy calendar")
    copy("new.csv", "t.avro", "--type", "upsert", "--key", "v")
    expected = [{"v": datetime.date(1500, 6, 15)}, {"v": datetime.date(1400, 1, 1)}]
    equal(pq.read_table("t.parquet").to_pylist(), expected)
    equal(read_avro("t.avro"), expected)
    for path in ["t.parquet", "t.avro"]:
        equal(column(path), ["1500-06-15", "1400-01-01"])


def check_intervals_of_spark_and_a_column_that_is_added():
    months, micros = "interval year to month", "interval day to second"
    types = {"months": months, "waits": {"type": "array", "elementType": micros, "containsNull": True}}
    old = {"months": 14, "waits": [93_600_000_001]}
    table = pa.Table.from_pylist([old], pa.schema([("months", "int32"), ("waits", pa.list_(pa.int64()))]))
    write_parquet("t.parquet", table, spark_notes(**types))
    items = {"type": "long", "spark.sql.catalyst.type": micros}
    schema = record(
        months={"type": "int", "spark.sql.catalyst.type": months}, waits={"type": "array", "items": items}
    )
    write_avro("t.avro", schema, [old])
    Path("new.jsonl").write_text(
        '{"months": "P1Y", "waits": ["P1DT1S"], "note": "new", "tags": [{"a": 1}]}\n'
    )
    for path in ["t.parquet", "t.avro"]:
        equal(rows(path), [{"months": "P14M0DT0S", "waits": ["PT26H0.000001S"]}])
        succeeded(job({"files": "new.jsonl"}, {"file": path, "type": "insert", "drift": "add"}))
    new = {"months": 12, "waits": [86_401_000_000], "note": "new", "tags": [{"a": 1}]}
    expected = [old | {"note": None, "tags": None}, new]
    equal(pq.read_table("t.parquet").to_pylist(), expected)
    equal(read_avro("t.avro"), expected)
    member = {"name": "a", "type": "long", "nullable": True, "metadata": {}}
    tags = {"type": "array", "elementType": {"type": "struct", "fields": [member]}, "containsNull": True}
    listed = json.loads(spark_notes(**types, note="string", tags=tags)[SPARK_SCHEMA])
    equal(json.loads(pq.read_metadata("t.parquet").metadata[SPARK_SCHEMA.encode()]), listed)


def check_what_pandas_keeps_only_in_its_metadata():
    frame = pandas.DataFrame(
        {"v": pandas.to_timedelta(["1h", "49h"])}, pandas.RangeIndex(10, 14, 2, name="id")
    )
    Path("new.csv").write_text("id,v\n7,PT1S\n")
    for engine in ["pyarrow", "fastparquet"]:
        frame.to_parquet("t.parquet", engine=engine)
        equal(rows("t.parquet"), [{"v": "PT1H0S", "id": 10}, {"v": "PT49H0S", "id": 12}])
        equal(only_ids("t.parquet"), [10, 12])
        copy("new.csv", "t.parquet", "--type", "insert")
        equal(column("t.parquet"), ["PT1H0S", "PT49H0S", "PT0H1S"])
        equal(list(pandas.read_parquet("t.parquet", engine=engine)["id"]), [10, 12, 7])


def check_logical_types_of_avro_at_any_depth():
    def logical(base, kind, **more):
        return {"type": base, "logicalType": kind, **more}

    values = {
        "text_id": (logical("string", "uuid"), ID, ID),
        "fixed_id": (logical("fixed", "uuid", name="Id", size=16), uuid.UUID(ID).bytes, ID),
        "span": (
            logical("fixed", "duration", name="Span", size=12),
            struct.pack("<3I", 14, 3, 4005),
            "P14M3DT4.005S",
        ),
        "color": ({"type": "enum", "name": "Color", "symbols": ["RED", "BLUE"]}, "BLUE", "BLUE"),
        "doc": ({"type": "string", "sqlType": "JSON"}, '{"a": 1}', {"a": 1}),
        "only_text": (["string"], "a", "a"),
        "nothing": (record(n="null") | {"name": "Nothing"}, {"n": None}, {"n": None}),
        "clock": (logical("int", "time-millis"), 1500, "00:00:01.500"),
        "local": (logical("long", "local-timestamp-millis"), 1500, "1970-01-01 00:00:01.500"),
        "price": (
            logical("fixed", "decimal", name="Price", size=4, precision=9, scale=2),
            Decimal("-1.50"),
            -1.5,
        ),
    }
    types, written, expected = {}, {}, {}
    for name, (kind, value, spelled) in values.items():
        items = kind.get("name", kind) if isinstance(kind, dict) else kind
        gaps = [None] * isinstance(kind, dict)
        types |= {
            name: kind,
            f"{name}s": {
                "type": "map",
                "values": {"type": "array", "items": ["null", items] if gaps else items},
            },
        }
        written |= {name: value, f"{name}s": {"k": [value, *gaps]}}
        expected |= {name: spelled, f"{name}s": {"k": [spelled, *gaps]}}
    write_avro("in.avro", record(**types), [written])
    before = read_avro("in.avro")
    equal(rows("in.avro"), [expected])
    for between in ["out.parquet", "out.avro"]:
        copy("in.avro", between)
        equal(rows(between), [expected])
    for between in ["out.parquet", "out.avro"]:
        copy(between, "in.avro", "--type", "insert")
    equal(read_avro("in.avro"), before * 3)


def check_a_union_of_several_types_stays_one_in_avro():
    def event(name):
        return {
            "type": "record",
            "name": name,
            "namespace": "shop",
            "fields": [{"name": "n", "type": ["int", "string"]}],
        }

    millis = {"type": "long", "logicalType": "timestamp-millis"}
    schema = record(
        id="int",
        v=["int", "null", "string", "bytes", millis, event("Opened"), event("Closed")],
        all={"type": "array", "items": ["double", "shop.Closed"]},
        inner=[
            "null",
            {"type": "record", "name": "Inner", "fields": [{"name": "u", "type": ["long", "string"]}]},
        ],
    )
    moment = datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)
    values = [1, None, "1", b"1", moment, ("shop.Opened", {"n": 1}), ("shop.Closed", {"n": "x"})]
    records = [
        {"id": n, "v": v, "all": [1.5, ("shop.Closed", {"n": n})], "inner": {"u": "a"} if n % 2 else None}
        for n, v in enumerate(values)
    ]
    write_avro("in.avro", schema, records)
    named = {"return_record_name": True, "return_record_name_override": True}
    before = read_avro("in.avro", **named)
    copy("in.avro", "out.avro")
    equal(read_avro("out.avro", **named), before)
    with open("out.avro", "rb") as file:
        equal(fastavro.reader(file).writer_schema["fields"][1]["type"][:5], schema["fields"][1]["type"][:5])
    copy("in.avro", "out.avro", "--type", "upsert", "--key", "id")
    copy("out.avro", "in.avro", "--type", "insert")
    equal(read_avro("in.avro", **named), before * 2)
    spelled = [1, None, "1", "\\x31", "2024-01-02 00:00:00+00:00", {"n": 1}, {"n": "x"}]
    equal(column("out.avro"), spelled)
    equal([row["v"] for row in rows("out.avro", "--types", "v=json")], spelled)


run_checks(globals())
