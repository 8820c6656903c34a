"""Changes of the schema and of rights on MariaDB and MySQL, after their manuals' pages on ALTER TABLE."""

from functools import partial

from catalog import Table
from databases import execute
from templates import (
    WRITES,
    Blanks,
    anywhere,
    fed,
    followed,
    free,
    generating,
    named,
    partitioned,
    script,
    unlinked,
    whole,
)
from world import Group, Kind, World

schema = partial(script, Group.SCHEMA)

ALTER = "ALTER TABLE {table}"
RANGES = """PARTITION BY RANGE (id) (PARTITION p0 VALUES LESS THAN (25),
    PARTITION p1 VALUES LESS THAN (50), PARTITION p2 VALUES LESS THAN (75))"""
# Makes a table in `attic` with the same columns, and other values in one of them.
CHANGED_COPY = [
    "CREATE TABLE attic.{new} LIKE {table}",
    "INSERT INTO attic.{new} ({columns}) SELECT {columns} FROM {table}",
    "UPDATE attic.{new} SET {column} = {column_value}",
]


def import_tablespace(world: World, table: Table) -> None:
    """Puts the data file of a changed copy in the place of the table's own."""
    blanks = Blanks(world, table)
    for statement in [blanks.fill(step) for step in CHANGED_COPY]:
        world.run(statement)
    copy = blanks.fill("{new}")
    folder = world.source.folder
    world.run(f"ALTER TABLE shop.{table.name} FORCE")
    world.run(f"ALTER TABLE attic.{copy} FORCE")
    world.run(f"ALTER TABLE shop.{table.name} DISCARD TABLESPACE")
    world.run(f"FLUSH TABLES attic.{copy} FOR EXPORT")
    for suffix in ("ibd", "cfg"):
        execute(["cp", "-a", folder / f"attic/{copy}.{suffix}", folder / f"shop/{table.name}.{suffix}"])
    world.record("-- the copy's files are put in the table's place")
    world.run("UNLOCK TABLES")
    # The table must not stay without its file because a run happens to be reading it.
    world.run("SET lock_wait_timeout = 60")
    world.run(f"ALTER TABLE shop.{table.name} IMPORT TABLESPACE")
    world.run("SET lock_wait_timeout = 0")
    world.run(f"DROP TABLE attic.{copy}")


COLUMNS = [
    schema(
        "add a column among the others",
        unlinked,
        ALTER + " ADD {new_column} {type} [[FIRST|AFTER id]]",
        WRITES,
    ),
    schema(
        "add a NOT NULL column without a default",
        unlinked,
        ALTER + " ADD {new_column} [[int|varchar(40)|enum('a','b')]] NOT NULL",
    ),
    schema(
        "add an invisible column", unlinked, ALTER + " ADD {new_column} int DEFAULT {digit} INVISIBLE", WRITES
    ),
    schema(
        "add a generated column",
        unlinked,
        ALTER + " ADD {new_column} int AS (id * 2) [[STORED|VIRTUAL]]",
        WRITES,
    ),
    schema(
        "change a generation expression",
        generating,
        ALTER + " MODIFY {generated} int AS (id * {digit}) [[STORED|VIRTUAL]]",
        weight=4,
    ),
    schema("move a column", anywhere, ALTER + " MODIFY {column} {column_type} FIRST", WRITES),
    schema("rename a column with CHANGE", unlinked, ALTER + " CHANGE {column} {new} {column_type}", WRITES),
    schema(
        "replace a column in one statement",
        unlinked,
        ALTER + " DROP {number}, ADD {number} int DEFAULT {digit}",
    ),
    schema("widen a number", unlinked, ALTER + " MODIFY {number} [[bigint|decimal(22,2)]]", WRITES),
    schema("widen the id", free, ALTER + " MODIFY id bigint NOT NULL", WRITES, weight=0.5),
    schema("widen a text", unlinked, ALTER + " MODIFY {text} [[mediumtext|varchar(60)]]", WRITES),
    schema(
        "narrow a number and widen it again",
        lambda table: followed(table) or table.name == "account",
        "SET sql_mode = ''",
        ALTER + " MODIFY {number} tinyint unsigned",
        ALTER + " MODIFY {number} int",
        always=["SET sql_mode = DEFAULT"],
    ),
    schema(
        "cut a text",
        free,
        "SET sql_mode = ''",
        ALTER + " MODIFY {text} varchar(3)",
        ALTER + " MODIFY {text} varchar(40)",
        always=["SET sql_mode = DEFAULT"],
    ),
    schema("turn a column into text", free, ALTER + " MODIFY {number} varchar(40)", WRITES, weight=0.5),
    schema(
        "change a column's character set",
        unlinked,
        ALTER + " MODIFY {text} varchar(40) CHARACTER SET [[latin1|utf8mb4|utf8mb3]]",
        WRITES,
    ),
    schema(
        "convert a table's character set",
        free,
        ALTER + " CONVERT TO CHARACTER SET utf8mb4 COLLATE [[utf8mb4_bin|utf8mb4_unicode_ci]]",
        WRITES,
    ),
    schema("set a table's character set", anywhere, ALTER + " DEFAULT CHARACTER SET [[latin1|utf8mb4]]"),
    schema(
        "drop NOT NULL",
        free,
        ALTER + " MODIFY {required} varchar(40) NULL",
        "UPDATE {table} SET {required} = NULL",
        weight=0.5,
    ),
    schema(
        "set NOT NULL",
        free,
        "SET sql_mode = ''",
        ALTER + " MODIFY {number} int NOT NULL",
        always=["SET sql_mode = DEFAULT"],
    ),
    schema("add an enum label", free, ALTER + " MODIFY {enum} enum({labels},'{new}')", WRITES),
    schema("reorder enum labels", free, ALTER + " MODIFY {enum} enum({reversed_labels})", WRITES),
    schema(
        "remove enum labels",
        free,
        "SET sql_mode = ''",
        ALTER + " MODIFY {enum} enum({label},'{new}')",
        always=["SET sql_mode = DEFAULT"],
    ),
]

KEYS = [
    schema(
        "add a spatial index",
        whole,
        ALTER + " ADD {new_column} point NOT NULL DEFAULT (point(1, 2))",
        ALTER + " ADD SPATIAL INDEX {new} ({new_column})",
        WRITES,
        later=[ALTER + " DROP INDEX {new}"],
        weight=0.5,
    ),
    schema(
        "widen the primary key",
        free,
        ALTER + " ADD tenant int NOT NULL DEFAULT 1, DROP PRIMARY KEY, ADD PRIMARY KEY (tenant, {key})",
        "INSERT IGNORE INTO {table} (tenant, {columns}) SELECT 2, {columns} FROM {table} WHERE id % 2 = 0",
    ),
    schema(
        "narrow the primary key",
        lambda table: table.has("tenant"),
        "DELETE a FROM {table} a JOIN {table} b ON a.id = b.id AND a.tenant > b.tenant",
        ALTER + " DROP PRIMARY KEY, DROP tenant, ADD PRIMARY KEY (id)",
    ),
    schema(
        "drop the primary key for a while",
        free,
        # Nothing could be advised for a table that has come to hold one key twice.
        ALTER + " DROP PRIMARY KEY, ADD UNIQUE {new} ({key})",
        WRITES,
        later=[ALTER + " ADD PRIMARY KEY ({key}), DROP INDEX {new}"],
        weight=0.5,
    ),
    schema(
        "make the key count by itself",
        whole,
        ALTER + " MODIFY id int NOT NULL AUTO_INCREMENT, AUTO_INCREMENT = 70",
        weight=0.5,
    ),
    schema(
        "add a foreign key",
        whole,
        "UPDATE {table} SET {number} = (SELECT min(id) FROM customer WHERE customer.id >= {name}.id)",
        ALTER + " ADD CONSTRAINT {new} FOREIGN KEY ({number}) REFERENCES customer (id) "
        "ON DELETE [[CASCADE|SET NULL]]",
        "DELETE FROM customer WHERE id % 9 = {digit}",
        later=["DELETE FROM customer WHERE id % 9 = 0", ALTER + " DROP FOREIGN KEY {new}"],
    ),
    schema(
        "cascade from a table that no job reads",
        whole,
        "CREATE TABLE attic.{new} (id int PRIMARY KEY) SELECT DISTINCT id FROM {table}",
        ALTER + " ADD CONSTRAINT {new} FOREIGN KEY (id) REFERENCES attic.{new} (id) ON DELETE CASCADE",
        later=[
            "DELETE FROM attic.{new} WHERE id % 3 = 0",
            ALTER + " DROP FOREIGN KEY {new}",
            "DROP TABLE attic.{new}",
        ],
    ),
    schema(
        "change a foreign key's action",
        named("line"),
        ALTER + " DROP FOREIGN KEY line_orders",
        ALTER + " ADD CONSTRAINT line_orders FOREIGN KEY (orders_id) REFERENCES orders (id) "
        "[[|ON DELETE CASCADE ON UPDATE CASCADE]]",
    ),
    schema(
        "rename an index",
        anywhere,
        ALTER + " ADD INDEX {new} ({number})",
        ALTER + " RENAME INDEX {new} TO old_{new}",
        later=["DROP INDEX old_{new} ON {table}"],
    ),
    schema(
        "add a full-text index",
        whole,
        "CREATE FULLTEXT INDEX {new} ON {table} ({text})",
        WRITES,
        later=[ALTER + " DROP KEY {new}"],
        weight=0.5,
    ),
]

TABLES = [
    Kind(
        "import a tablespace",
        Group.SCHEMA,
        lambda table: whole(table) and table.name in ("item", "online"),
        import_tablespace,
    ),
    schema(
        "truncate in a comment that runs",
        free,
        "[[/*! TRUNCATE TABLE {table} */|/* why */ truncate /*!50000 table */ {table}]]",
        WRITES,
    ),
    schema("truncate and restart the ids", named("visit", "account"), "TRUNCATE {table}", WRITES, weight=0.5),
    schema(
        "truncate and refill a parent",
        named("customer", "orders"),
        "CREATE TABLE attic.{new} AS SELECT {columns} FROM {table}",
        "SET foreign_key_checks = 0",
        "TRUNCATE {table}",
        "INSERT INTO {table} ({columns}) SELECT {columns} FROM attic.{new}",
        always=["SET foreign_key_checks = 1", "DROP TABLE attic.{new}"],
    ),
    schema(
        "replace a table with a changed copy",
        whole,
        *CHANGED_COPY,
        "RENAME TABLE {table} TO attic.old_{new}, attic.{new} TO {table}",
        "DROP TABLE attic.old_{new}",
    ),
    schema(
        "replace a table in two statements",
        whole,
        *CHANGED_COPY,
        ALTER + " RENAME [[TO|AS|]] attic.old_{new}",
        "ALTER TABLE attic.{new} RENAME TO shop.{name}",
        "DROP TABLE attic.old_{new}",
    ),
    schema(
        "create a table from a query",
        free,
        "CREATE TABLE {new_table} (PRIMARY KEY (id)) "
        "SELECT id, max({number}) AS amount FROM {table} GROUP BY id",
    ),
    schema(
        "move a table to another database and back",
        whole,
        "RENAME TABLE {table} TO attic.{new}",
        "UPDATE attic.{new} SET {column} = {column_value}",
        later=["RENAME TABLE attic.{new} TO {table}"],
    ),
    schema(
        "change the engine for a while",
        whole,
        ALTER + " ENGINE = MyISAM",
        WRITES,
        always=[ALTER + " ENGINE = InnoDB"],
    ),
    schema(
        "run with another engine",
        whole,
        ALTER + " ENGINE = MyISAM",
        later=[WRITES, ALTER + " ENGINE = InnoDB"],
        weight=0.5,
    ),
    schema(
        "create a view among the tables",
        followed,
        "CREATE VIEW {new} AS SELECT 1 AS id",
        later=["DROP VIEW {new}"],
    ),
    schema("comment", anywhere, ALTER + " COMMENT 'truncate {name}'"),
    schema(
        "alter the database",
        None,
        "ALTER DATABASE shop COLLATE [[utf8mb4_bin|utf8mb4_general_ci]]",
        weight=0.5,
    ),
    schema(
        "statement from another database",
        free,
        "USE attic",
        "[[TRUNCATE shop.{name}|ALTER TABLE shop . {name} DROP {number}, ADD {number} int]]",
        always=["USE shop"],
    ),
]

PARTITIONS = [
    schema(
        "partition a table",
        whole,
        ALTER + " [[PARTITION BY HASH (id) PARTITIONS 3|PARTITION BY KEY () PARTITIONS 2]]",
        later=[ALTER + " REMOVE PARTITIONING"],
    ),
    schema("partition a table anew", partitioned, ALTER + " " + RANGES),
    schema("remove partitioning", partitioned, ALTER + " REMOVE PARTITIONING", later=[ALTER + " " + RANGES]),
    schema(
        "add a partition", partitioned, ALTER + " ADD PARTITION (PARTITION {new} VALUES LESS THAN (8{digit}))"
    ),
    schema(
        "drop a partition", partitioned, ALTER + " DROP PARTITION {partition}", later=[ALTER + " " + RANGES]
    ),
    schema("truncate a partition", partitioned, ALTER + " TRUNCATE PARTITION [[{partition}|ALL]]", WRITES),
    schema(
        "coalesce partitions",
        partitioned,
        ALTER + " PARTITION BY HASH (id) PARTITIONS 3",
        ALTER + " COALESCE PARTITION 1",
        later=[ALTER + " " + RANGES],
    ),
    schema(
        "reorganize partitions",
        partitioned,
        ALTER
        + """ REORGANIZE PARTITION p0, p1
        INTO (PARTITION p0 VALUES LESS THAN (2{digit}), PARTITION p1 VALUES LESS THAN (50))""",
    ),
    schema(
        "exchange a partition",
        partitioned,
        "CREATE TABLE attic.{new} LIKE {table}",
        "ALTER TABLE attic.{new} REMOVE PARTITIONING",
        ALTER + " EXCHANGE PARTITION {partition} WITH TABLE attic.{new}",
        "UPDATE attic.{new} SET {column} = {column_value}",
        later=[ALTER + " EXCHANGE PARTITION {partition} WITH TABLE attic.{new}", "DROP TABLE attic.{new}"],
    ),
    schema(
        "exchange a table with a partition that no job reads",
        whole,
        "CREATE TABLE attic.{new} LIKE {table}",
        "ALTER TABLE attic.{new} PARTITION BY KEY () PARTITIONS 1",
        "ALTER TABLE attic.{new} EXCHANGE PARTITION p0 WITH TABLE {table}",
        always=["DROP TABLE attic.{new}"],
    ),
]

CHANGE_OTHER_TABLE = "FOR EACH ROW DELETE FROM shop.{other_table} WHERE id % 9 = {digit}"

TRIGGERS_AND_RIGHTS = [
    schema(
        "trigger that changes the row",
        followed,
        "CREATE TRIGGER {new} BEFORE [[INSERT|UPDATE]] ON {table} FOR EACH ROW SET NEW.{number} = {digit}",
        WRITES,
        later=["DROP TRIGGER {new}"],
    ),
    schema(
        "trigger that writes another table",
        followed,
        "CREATE TRIGGER {new} AFTER [[INSERT|UPDATE|DELETE]] ON {table} " + CHANGE_OTHER_TABLE,
        WRITES,
        later=["DROP TRIGGER {new}"],
    ),
    schema(
        "revoke the right to read",
        anywhere,
        "REVOKE SELECT ON {schema}.* FROM {user}",
        WRITES,
        later=["GRANT SELECT ON {schema}.* TO {user}"],
        weight=0.3,
    ),
    schema(
        "grant only some columns",
        fed,
        "REVOKE SELECT ON feed.* FROM reader",
        "GRANT SELECT ON feed.visit TO reader",
        "GRANT SELECT ON feed.reading TO reader",
        "GRANT SELECT (id, changed_at) ON feed.account TO reader",
        later=["GRANT SELECT ON feed.* TO reader"],
        weight=0.5,
    ),
    schema(
        "manage users",
        None,
        "CREATE USER {new}",
        "RENAME USER {new} TO old_{new}",
        "DROP USER old_{new}",
        weight=0.5,
    ),
]

KINDS = COLUMNS + KEYS + TABLES + PARTITIONS + TRIGGERS_AND_RIGHTS
