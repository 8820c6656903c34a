"""The stated limits hold before the memory is taken, and what is below them is read in little of it."""

import gzip
import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import column, copy, equal, job, record, refused, run_checks, succeeded, varint, write_blocks

MIB = 1 << 20
# Less than any of the values that are refused would take.
LITTLE = {"memory": 250 * MIB}


def field(number):
    """The next field of a Thrift structure, if that is a number of 32 bits."""
    return b"\x15" + varint(number)


def with_one_page(path, codec, packed, unpacked_size, values):
    """Writes a text column of so many values, and puts this page in the place of its own, which is larger."""
    table = pa.table(
        [[str(n).encode() * 9 for n in range(values)]], pa.schema([pa.field("v", pa.binary(), False)])
    )
    table = table.set_column(0, table.field(0), [[bytes(len(packed) + 99)] + table[0].to_pylist()[1:]])
    pq.write_table(table, path, compression="none", use_dictionary=False, write_statistics=False)
    whole = bytearray(Path(path).read_bytes())
    room = pq.read_metadata(path).row_group(0).column(0).total_compressed_size

    def page(kind, size, data, details=b""):
        return (
            field(kind)
            + field(size)
            + b"\x15"
            + struct.pack("3B", *padded(len(data)))
            + details
            + b"\0"
            + data
        )

    def padded(size):
        return [size << 1 & 0x7F | 0x80, size >> 6 & 0x7F | 0x80, size >> 13]

    data_page = page(
        0, unpacked_size, packed, b"\x2c" + field(values) + field(0) + field(3) + field(3) + b"\0"
    )
    # Readers pass over an index page.
    filler = page(1, 0, bytes(room - len(data_page) - len(page(1, 0, b""))))
    whole[4 : 4 + room] = filler + data_page
    # In the footer, the codec follows the column's path.
    at = whole.rindex(b"\x01v" + field(0)) + 2
    whole[at : at + 2] = field({"gzip": 2, "brotli": 4, "zstd": 6}[codec])
    Path(path).write_bytes(whole)


def zstd_of_zeros(mebibytes):
    return pa.compress(bytes(MIB), "zstd", asbytes=True) * mebibytes


def check_a_cell_of_600_mib_among_small_rows():
    def zstd(data):
        return pa.compress(data, "zstd", asbytes=True)

    for size in [1, 600]:
        page = zstd(struct.pack("<I", size * MIB)) + zstd_of_zeros(size) + zstd(b"\x01\0\0\0a" * 999)
        with_one_page(f"{size}.parquet", "zstd", page, 4 + size * MIB + 5 * 999, 1000)
    copy("1.parquet", "out.parquet", **LITTLE)
    refused("600.parquet", "limit_exceeded", "256 MiB", **LITTLE)
    page = zstd(struct.pack("<I", 300 * MIB)) + zstd_of_zeros(300) + zstd(b"\x01\0\0\0a" * 999)
    with_one_page("300.parquet", "zstd", page, 4 + 300 * MIB + 5 * 999, 1000)
    refused("300.parquet", "limit_exceeded", "256 MiB", memory=550 * MIB)


def check_pages_and_blocks_that_unpack_to_more_than_they_may():
    for codec, bomb in [
        ("gzip", gzip.compress(bytes(MIB)) * 600),
        ("zstd", zstd_of_zeros(600)),
        ("brotli", pa.Codec("brotli", 1).compress(bytes(260 * MIB), asbytes=True)),
    ]:
        with_one_page("in.parquet", codec, bomb, 1000, 10)
        refused("in.parquet", "bad_file", **LITTLE)
    deflate = zlib.compressobj(wbits=-15)
    mebibyte = deflate.compress(bytes(MIB)) + deflate.flush(zlib.Z_FULL_FLUSH)
    for codec, bomb in [
        ("deflate", mebibyte * 600 + deflate.flush()),
        ("zstandard", zstd_of_zeros(600)),
        ("snappy", varint(300 * MIB) + bytes(9)),
    ]:
        write_blocks("in.avro", record(v="long"), [(1, bomb)], codec)
        refused("in.avro", "limit_exceeded", "256 MiB", **LITTLE)


def check_few_bytes_that_stand_for_many_values():
    nulls = {"type": "array", "items": "null"}
    wide = {"type": "array", "items": ["null", {"type": "fixed", "name": "F", "size": MIB}]}
    for kind, data in [(nulls, varint(2**31 - 1) + varint(0)), (wide, varint(5000) + bytes(5001))]:
        write_blocks("in.avro", record(v=kind), [(1, data)])
        refused("in.avro", "limit_exceeded", "256 MiB", **LITTLE)
    pq.write_table(pa.table({"v": pa.ListArray.from_arrays([0, 8000], copies(8000))}), "in.parquet")
    refused("in.parquet", "limit_exceeded", "256 MiB", **LITTLE)


def check_lists_of_texts_that_borrow_from_the_one_before():
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    lists = [None, [], [None], *[["ab" * (n * m % 97) for m in range(n)] for n in range(40)]]
    for version in ["1.0", "2.0"]:
        pq.write_table(pa.table({"v": lists}), "small.parquet", data_page_version=version, **options)
        equal(column("small.parquet"), lists)
    # These views share one text, so the writer needs little memory too.
    views = pa.array(["x" * 400_000], pa.string_view())
    many = pa.concat_arrays([views] * 1400)
    pq.write_table(pa.table({"v": pa.ListArray.from_arrays([0, 1400], many)}), "in.parquet", **options)
    refused("in.parquet", "limit_exceeded", "256 MiB", **LITTLE)


def copies(count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), ["x" * 400_000])


def check_8000_copies_of_a_large_text():
    """All are read and measured. Only one is passed on, since packing 3 GB again would take long."""
    table = pa.table({"id": range(8000), "v": copies(8000)})
    pq.write_table(table, "in.parquet", store_schema=False, write_statistics=False, compression="zstd")
    transfer = {"files": "in.parquet", "where": "id = 7999"}
    succeeded(job(transfer, {"file": "out.parquet", "type": "replace"}, memory=500 * MIB))
    equal(pq.read_table("out.parquet").to_pylist(), [{"id": 7999, "v": "x" * 400_000}])


def check_large_values_that_stand_together_among_small_ones():
    ids = range(40_000)
    large = bytes(8 * MIB)
    chunks = [[b""] * 20_000, *[pa.array([large])] * 70, [b""] * 19_930]
    table = pa.table({"id": ids, "v": pa.chunked_array(chunks, pa.binary())})
    options = {"use_dictionary": False, "write_statistics": False, "compression": "zstd"}
    pq.write_table(table, "in.parquet", max_rows_per_page=40_000, **options)
    transfer = {"files": "in.parquet", "where": "id < 20000 or id > 20069 or v is null"}
    succeeded(job(transfer, {"file": "out.parquet", "type": "replace"}, memory=550 * MIB))
    equal(pq.read_table("out.parquet")["id"].to_pylist(), [n for n in ids if not 20_000 <= n < 20_070])


def check_columns_and_nesting():
    names = [f"c{n}" for n in range(16_385)]
    pq.write_table(pa.schema([(name, pa.int8()) for name in names]).empty_table(), "wide.parquet")
    write_blocks("wide.avro", record(**dict.fromkeys(names, "int")), [])
    # Each record has the one before it twice, so the last stands for 2^30 columns.
    doubling = {"r0": {"type": "record", "name": "R0", "fields": [{"name": "a", "type": "int"}]}}
    for n in range(1, 31):
        doubling[f"r{n}"] = record(a=f"R{n - 1}", b=f"R{n - 1}") | {"name": f"R{n}"}
    write_blocks("doubling.avro", record(**doubling), [])
    for path in ["wide.parquet", "wide.avro", "doubling.avro"]:
        refused(path, "limit_exceeded", "16384 columns", **LITTLE)

    arrow, avro, value = pa.int8(), "int", 1
    for depth in range(1, 34):
        arrow, avro, value = pa.list_(arrow), {"type": "array", "items": avro}, [value]
        if depth >= 32:
            pq.write_table(pa.table({"v": pa.array([value], arrow)}), f"{depth}.parquet")
            write_blocks(f"{depth}.avro", record(v=avro), [(1, varint(1) * (depth + 1) + bytes(depth))])
    for ending in ["parquet", "avro"]:
        copy(f"32.{ending}", f"{ending}.jsonl")
        equal(Path(f"{ending}.jsonl").read_text(), '{"v":' + "[" * 32 + "1" + "]" * 32 + "}\n")
        refused(f"33.{ending}", "limit_exceeded", "32 levels")
    # A footer whose schema is a chain of groups, each with a name and one child.
    footer = (
        field(1) + b"\x19\xfc" + varint(100_000) + (b"\x35\0\x18\x01g" + field(1) + b"\0") * 200_000 + b"\0"
    )
    Path("deep.parquet").write_bytes(b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1")
    refused("deep.parquet", "limit_exceeded", "32 levels")


run_checks(globals())
