"""Random literals for a column's type: mostly ordinary ones, and some from the edges of its range."""

import re
from random import Random

from catalog import Column

# A backslash never comes last, so each word is one literal whether or not the session takes it as an escape.
WORDS = ["apple", "Apple", "pear ", "", "O''Neil", "a\\\\b", "two\nlines", "007", "12", "NULL", "x,y"]
WORDS_BY_CHARACTER_SET = {
    "latin1": ["Grüße", "€5"],
    "gbk": ["中文"],
    "ascii": [],
    "utf8mb3": ["Grüße", "中文"],
}
OTHER_WORDS = ["Grüße", "中文", "😀"]

# The first pattern that matches the start of a type's name gives its literals.
LITERALS = {
    r"integer\[\]": ["'{1,2}'", "'{}'", "'{NULL,3}'", "'{{1,2},{3,4}}'", "'[0:1]={5,6}'"],
    r"text\[\]": ["'{a,b}'", "'{}'", "'{\"x,y\",NULL}'"],
    r"int4range": ["'[1,5)'", "'empty'", "'(,3]'"],
    r"interval": ["'1 year 2 mons'", "'-3 days 04:05:06.7'", "'25 hours'", "'0'"],
    r"boolean": ["true", "false"],
    r"bit\(1\)": ["b'0'", "b'1'"],
    r"bit": ["b'0101'", "b'1111'", "b'0000'"],
    r"real|float": ["0.1", "-1.5", "16777216", "3.4e38", "0"],
    r"double": ["0.1", "-1.5", "0.30000000000000004", "1e300", "0"],
    r"money": ["'12.34'", "'-0.01'"],
    r"bytea": ["decode('00ff5c', 'hex')", "decode('', 'hex')", "decode('616263', 'hex')"],
    r"binary|varbinary|\w*blob": ["x'00ff5c'", "x''", "x'616263'", "x'6100'"],
    r"timestamp|datetime": ["'2024-03-10 12:30:00'", "'2001-02-03 04:05:06.789'", "'2037-12-30 00:00:00'"],
    r"date": ["'2024-02-29'", "'1000-01-01'", "'9999-12-31'", "'1970-01-01'"],
    r"time": ["'00:00:00'", "'23:59:59.5'", "'12:01:02'"],
    r"year": ["1901", "1999", "2155"],
    r"uuid": ["'123e4567-e89b-12d3-a456-426614174000'", "'00000000-0000-0000-0000-000000000000'"],
    r"inet": ["'::1.2.3.4'", "'2001:db8::1'", "'::ffff:10.0.0.1'"],
    r"point": ["point(1, 2)", "point(-0.5, 1e10)"],
}
JSON = ['\'{"a": 1, "b": [true, null]}\'', "'[]'", "'\"x\"'", '\'{"n": 1.5, "é": {}}\'', "'null'"]
INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "integer": 32, "bigint": 64}


def base_name(kind: str) -> str:
    return re.split(r"[ (]", kind)[0]


def is_integer(kind: str) -> bool:
    return base_name(kind) in INTEGER_BITS


def is_text(kind: str) -> bool:
    return base_name(kind) in ("character", "char", "varchar", "text", "mediumtext")


def is_long_text(kind: str) -> bool:
    return base_name(kind) in ("text", "mediumtext")


def value(column: Column, random: Random) -> str:
    if column.is_nullable and random.random() < 0.15:
        return "NULL"
    return literal(column.type, random)


def literal(kind: str, random: Random) -> str:
    """The type may be spelled as the catalog does it, or as a statement does."""
    name = base_name(kind)
    if name in INTEGER_BITS:
        return integer(INTEGER_BITS[name], "unsigned" in kind, random)
    if name in ("numeric", "decimal"):
        return decimal(kind, random)
    if name in ("enum", "set"):
        return str(random.choice(re.findall(r"'[^']*'", kind)))
    if name == "composite":
        fields = int(kind.removeprefix("composite(").removesuffix(")"))
        return f"'({','.join(str(random.randrange(9)) for _ in range(fields))})'"
    # MariaDB's JSON is a longtext with a check.
    if name in ("json", "jsonb", "longtext"):
        return random.choice(JSON)
    if is_text(kind):
        return text(kind, random)
    for pattern, literals in LITERALS.items():
        if re.match(pattern, kind):
            return random.choice(literals)
    raise ValueError(f"the campaign has no values of the type {kind}")


def integer(bits: int, is_unsigned: bool, random: Random) -> str:
    if random.random() < 0.9:
        return str(random.randrange(100))
    if is_unsigned:
        return str(2**bits - 1)
    return str(random.choice([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, -1]))


def decimal(kind: str, random: Random) -> str:
    declared = re.search(r"\((\d+), ?(\d+)\)", kind)
    precision = int(declared[1]) if declared else 25
    scale = int(declared[2]) if declared else random.randrange(6)
    whole_digits = precision - scale if random.random() < 0.1 else 2
    sign = random.choice(["", "", "-"])
    return f"{sign}{random.randrange(10**whole_digits)}.{random.randrange(10**scale):0{scale}}"


def text(kind: str, random: Random) -> str:
    length = re.search(r"\((\d+)\)", kind)
    if length and random.random() < 0.1:
        return f"'{'w' * int(length[1])}'"
    if random.random() < 0.1:
        foreign_words = WORDS_BY_CHARACTER_SET.get(kind.split()[-1], OTHER_WORDS)
        return f"'{random.choice(foreign_words or WORDS)}'"
    return f"'{random.choice(WORDS)}'"


def large_text(random: Random) -> str:
    """Text that does not compress, and so is too large for PostgreSQL to keep within its row."""
    return f"'{random.randbytes(random.choice([3000, 12000])).hex()}'"
