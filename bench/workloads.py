"""What is measured: each workload as a rowferry load, and as one would write it by hand for psql."""

from dataclasses import dataclass

COLUMNS = {
    "l_orderkey": "bigint",
    "l_partkey": "bigint",
    "l_suppkey": "bigint",
    "l_linenumber": "integer",
    "l_quantity": "numeric(15,2)",
    "l_extendedprice": "numeric(15,2)",
    "l_discount": "numeric(15,2)",
    "l_tax": "numeric(15,2)",
    "l_returnflag": "char(1)",
    "l_linestatus": "char(1)",
    "l_shipdate": "date",
    "l_commitdate": "date",
    "l_receiptdate": "date",
    "l_shipinstruct": "text",
    "l_shipmode": "text",
    "l_comment": "text",
}
TABLE = f"CREATE TABLE lineitem ({', '.join(f'{name} {kind}' for name, kind in COLUMNS.items())})"
KEY = "l_orderkey, l_linenumber"
VALUES = [name for name in COLUMNS if name not in KEY]

# A tenth of the rows: four in five change a row, and the others are new.
CHANGES = """CREATE TABLE changes AS SELECT * FROM lineitem WHERE abs(hashint8(l_orderkey)) % 10 = 0;
    UPDATE changes SET l_quantity = l_quantity + 1,
        l_orderkey = CASE WHEN l_orderkey % 5 = 0 THEN -l_orderkey ELSE l_orderkey END"""


def values(table: str) -> str:
    return ", ".join(f"{table}.{name}" for name in VALUES)


STAGE = [
    TABLE.replace("TABLE lineitem", "TEMPORARY TABLE s"),
    "COPY s FROM STDIN (FORMAT binary)",
]
SAME_KEY = "t.l_orderkey = s.l_orderkey AND t.l_linenumber = s.l_linenumber AND t.is_current"


@dataclass
class Workload:
    source_table: str
    # Turns a full copy of lineitem into the target as each run finds it.
    target: str
    by_hand: list[str]
    load: str
    # What must be equal after both tools.
    compared: str


WORKLOADS = {
    "insert": Workload(
        source_table="lineitem",
        target="TRUNCATE lineitem",
        by_hand=["COPY lineitem FROM STDIN (FORMAT binary)"],
        load="type: insert",
        compared="*",
    ),
    "upsert": Workload(
        source_table="changes",
        target=f"ALTER TABLE lineitem ADD PRIMARY KEY ({KEY})",
        by_hand=[
            *STAGE,
            f"""INSERT INTO lineitem AS t SELECT * FROM s ON CONFLICT ({KEY})
            DO UPDATE SET ({", ".join(VALUES)}) = ({values("excluded")})
            WHERE ({values("t")}) IS DISTINCT FROM ({values("excluded")})""",
        ],
        load="type: upsert",
        compared="*",
    ),
    "scd": Workload(
        source_table="changes",
        target=f"""ALTER TABLE lineitem ADD valid_from timestamptz DEFAULT '2000-01-01Z',
            ADD valid_to timestamptz, ADD is_current boolean DEFAULT true;
            CREATE UNIQUE INDEX ON lineitem ({KEY}) WHERE is_current""",
        by_hand=[
            *STAGE,
            f"ANALYZE s ({KEY})",
            f"""UPDATE lineitem t SET valid_to = now(), is_current = false FROM s
            WHERE {SAME_KEY} AND ({values("t")}) IS DISTINCT FROM ({values("s")})""",
            f"""INSERT INTO lineitem SELECT s.*, now(), NULL, true FROM s
            WHERE NOT EXISTS (SELECT FROM lineitem t WHERE {SAME_KEY})""",
        ],
        load=f"type: scd, key: [{KEY}]",
        compared=f"{', '.join(COLUMNS)}, valid_from > '2001-01-01Z', valid_to IS NULL, is_current",
    ),
}
