"""A count that disagrees with the data, and any other damage, ends as `bad_file`."""

import json
import os
import random
import signal
import struct
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    ROWFERRY,
    column,
    equal,
    failed,
    record,
    refused,
    rowferry,
    run_checks,
    varint,
    write_avro,
    write_blocks,
)

# Set it higher to search for longer.
TRIES = int(os.environ.get("ROWFERRY_DAMAGED_FILES", "20"))


def numbers(*values):
    return b"".join(map(varint, values))


def check_counts_of_avro():
    lists = {"type": "array", "items": "long"}
    write_blocks(
        "right.avro", record(v=lists), [(1, numbers(-2, 2, 5, 6, 1, 7, 0)), (0, b""), (1, numbers(0))]
    )
    equal(column("right.avro"), [[5, 6, 7], []])
    for kind, count, data in [
        ("long", 2, numbers(1, 2, 3)),
        ("long", 4, numbers(1, 2, 3)),
        ("long", 0, numbers(1)),
        ("long", 1, b""),
        ("long", -1, numbers(1)),
        ("null", 2**60, b""),
        (lists, 1, numbers(3, 5, 6, 0)),
        (lists, 1, numbers(2**40, 5, 0)),
        (lists, 1, numbers(-2, 3, 5, 6, 0)),
        (["null", "long"], 1, numbers(2, 5)),
        ("boolean", 1, b"\x02"),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, 1, numbers(1)),
    ]:
        write_blocks("in.avro", record(v=kind), [(count, data)])
        refused("in.avro", "bad_file")
    write_blocks("in.avro", record(v="long"), [(1, b"")], codec="snappy")
    refused("in.avro", "bad_file")

    write_blocks("target.avro", record(v="long"), [(2, numbers(1, 2, 3))])
    Path("new.csv").write_text("v\n4\n")
    failed(rowferry("copy", "new.csv", "target.avro", "--type", "insert"), "2 records that it states")


def check_counts_of_parquet():
    """Each place where the file states its 77 rows is changed alone, and then all of those in the footer."""
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    stated = varint(77)
    for values, version, places in [([0] * 77, "1.0", 4), ([0] * 77, "2.0", 5), ([[0, 0]] * 77, "1.0", 2)]:
        pq.write_table(pa.table({"v": values}), "whole.parquet", data_page_version=version, **plain)
        whole = Path("whole.parquet").read_bytes()
        footer = len(whole) - 8 - struct.unpack("<I", whole[-8:-4])[0]
        # A count follows the byte that starts a field of 32 or 64 bits. A run of levels does not.
        found = [
            at for at in range(len(whole)) if whole.startswith(stated, at) and whole[at - 1] in b"\x15\x16"
        ]
        equal(len(found), places)
        for changed in [[at] for at in found] + [[at for at in found if at > footer]]:
            for wrong in [76, 78]:
                damaged = bytearray(whole)
                for at in changed:
                    damaged[at : at + len(stated)] = varint(wrong)
                Path("in.parquet").write_bytes(damaged)
                refused("in.parquet", "bad_file")


def check_random_damage_gives_all_rows_or_a_refusal():
    draw = random.Random(18)
    rows = [
        {"n": n * 7919, "text": f"row {n % 9}", "list": [n] * (n % 3), "maybe": n / 2 or None}
        for n in range(60)
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "plain.parquet", compression="none", row_group_size=40, store_schema=False)
    deltas = {"n": "DELTA_BINARY_PACKED", "text": "DELTA_BYTE_ARRAY", "maybe": "BYTE_STREAM_SPLIT"}
    options = {"compression": "none", "use_dictionary": False, "data_page_version": "2.0"}
    pq.write_table(table, "delta.parquet", column_encoding=deltas, **options)
    schema = record(
        n="long", text="string", list={"type": "array", "items": "long"}, maybe=["null", "double"]
    )
    write_avro("plain.avro", schema, rows)
    write_avro("packed.avro", schema, rows, codec="deflate")
    for name in ["plain.parquet", "delta.parquet", "plain.avro", "packed.avro"]:
        whole = Path(name).read_bytes()
        for attempt in range(TRIES):
            damaged = bytearray(whole)
            at = draw.randrange(len(whole))
            if attempt % 10 == 0:
                del damaged[at:]
            else:
                noise = draw.choice([draw.randbytes(1), draw.randbytes(1), b"\xff\xff\xff\xff\x07"])
                damaged[at : at + len(noise)] = noise
            Path(f"damaged.{name}").write_bytes(damaged)
            ran = rowferry(
                "copy", f"damaged.{name}", "out.parquet", "--type", "replace", "--json", memory=1 << 30
            )
            assert ran.returncode in (0, 1), (name, attempt, ran.stderr)
            # Without checksums, a changed value or name cannot be noticed.
            if ran.returncode == 0:
                equal(json.loads(ran.stdout)["steps"][0]["read"], len(rows))
            else:
                codes = ["bad_file", "limit_exceeded", "unsupported", "schema_mismatch"]
                assert any(code in ran.stdout for code in codes), (name, attempt, ran.stderr)


def check_a_stop_signal_ends_a_long_read():
    """A few bytes state more rows than anyone waits for. They come from a program, which tells when."""
    write_blocks("long.avro", record(v="null"), [(2**28, b"")] * 1000)
    os.mkfifo("started")
    program = {"command": ["/bin/sh", "-c", "/bin/cat long.avro; echo > started"], "format": "avro"}
    Path("connections.yaml").write_text(json.dumps({"long": program, "here": {"url": ".", "writable": True}}))
    steps = [
        {"transfer": "read", "from": "long"},
        {"load": "write", "to": "here", "file": "o.csv", "type": "replace"},
    ]
    Path("job.yaml").write_text(json.dumps({"name": "job", "steps": steps}))
    run = subprocess.Popen([ROWFERRY, "run", "job.yaml"], env={}, stdout=subprocess.PIPE, text=True)
    try:
        Path("started").read_text()
        run.send_signal(signal.SIGTERM)
        assert "cancelled" in run.communicate(timeout=120)[0]
    finally:
        run.kill()


run_checks(globals())
