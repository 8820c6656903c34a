"""What the checks of Parquet and Avro files share. Each script gets rowferry's path as its argument."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import fastavro
import pyarrow.parquet as pq

ROWFERRY = sys.argv[1]
SYNC = b"0123456789abcdef"


def rowferry(*arguments, memory=4 << 30):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))

    command = [ROWFERRY, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, preexec_fn=cap, env={})


def succeeded(ran):
    assert ran.returncode == 0, (ran.args, ran.stderr)


def failed(ran, *words):
    said = ran.stdout + ran.stderr
    assert ran.returncode == 1 and all(word in said for word in words), (ran.args, ran.returncode, said)


def copy(*arguments, **limits):
    succeeded(rowferry("copy", *arguments, **limits))


def refused(source, *words, **limits):
    failed(rowferry("copy", source, "refused.parquet", "--json", **limits), *words)
    assert not os.path.exists("refused.parquet")


def rows(source, *arguments):
    """As rowferry reads them."""
    copy(source, "rows.jsonl", "--type", "replace", *arguments)
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


def column(source, name="v"):
    return [row[name] for row in rows(source)]


def job(transfer, load, **limits):
    """Runs two steps on the files of this folder."""
    steps = [{"transfer": "read", "from": "here", **transfer}, {"load": "write", "to": "here", **load}]
    Path("connections.yaml").write_text("here: { url: ., writable: true }")
    Path("job.yaml").write_text(json.dumps({"name": "job", "steps": steps}))
    return rowferry("run", "job.yaml", **limits)


def equal(found, expected):
    assert found == expected, f"\n   found {found}\nexpected {expected}"


def write_parquet(path, table, notes, **options):
    """As a writer that stores no Arrow schema."""
    with pq.ParquetWriter(path, table.schema, store_schema=False, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(notes)


def record(**types):
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    return {"type": "record", "name": "Theirs", "fields": fields}


def write_avro(path, schema, records, **options):
    with open(path, "wb") as file:
        fastavro.writer(file, schema, records, sync_marker=SYNC, **options)


def read_avro(path, **options):
    with open(path, "rb") as file:
        return list(fastavro.reader(file, **options))


def varint(number):
    """A signed number, as Avro and Thrift write it."""
    rest = (number << 1) ^ (number >> 63)
    encoded = b""
    while rest >= 0x80:
        encoded += bytes([rest & 0x7F | 0x80])
        rest >>= 7
    return encoded + bytes([rest])


def write_blocks(path, schema, blocks, codec="null"):
    """An Avro file with these pairs of a count and bytes, right or wrong."""
    entries = [b"avro.schema", json.dumps(schema).encode(), b"avro.codec", codec.encode()]
    header = b"Obj\x01" + varint(2) + b"".join(varint(len(entry)) + entry for entry in entries) + varint(0)
    body = b"".join(varint(count) + varint(len(data)) + data + SYNC for count, data in blocks)
    Path(path).write_bytes(header + SYNC + body)


def run_checks(names):
    """Runs each `check_` function, or those that the command names, in a folder of its own."""
    start = Path.cwd()
    for name in sys.argv[2:] or [name for name in names if name.startswith("check_")]:
        (start / name).mkdir()
        os.chdir(start / name)
        names[name]()
        print(name)
