"""The events of MariaDB and MySQL, after their manuals' pages on ALTER TABLE and on table maintenance."""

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
    linked,
    named,
    partitioned,
    script,
    unlinked,
    whole,
)
from world import Group, Kind, World
from writes import Writer

write = partial(script, Group.WRITE)
schema = partial(script, Group.SCHEMA)
setting = partial(script, Group.SETTING)
maintenance = partial(script, Group.MAINTENANCE)

ALTER = "ALTER TABLE {table}"
RANGES = """PARTITION BY RANGE (id) (PARTITION p0 VALUES LESS THAN (25),
    PARTITION p1 VALUES LESS THAN (50), PARTITION p2 VALUES LESS THAN (75))"""
# Makes a table in `attic` with the same columns, and other values in one of them.
CHANGED_COPY = [
    "CREATE TABLE attic.{new} LIKE {table}",
    "INSERT INTO attic.{new} ({columns}) SELECT {columns} FROM {table}",
    "UPDATE attic.{new} SET {column} = {column_value}",
]


def purge_unread_logs(world: World, table: Table) -> None:
    Writer(world, table).write_anything()
    world.run("FLUSH BINARY LOGS")
    world.run(f"PURGE BINARY LOGS TO '{world.engine.current_log(world.source)}'")
    world.oldest_needed_log = None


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
    world.run(f"ALTER TABLE shop.{table.name} IMPORT TABLESPACE")
    world.run(f"DROP TABLE attic.{copy}")


WRITING = [
    write(
        "load data",
        free,
        "SELECT {columns} INTO OUTFILE '{file}' CHARACTER SET binary FROM {table} WHERE id % 2 = 0",
        "DELETE FROM {table} WHERE id % 4 = 0",
        "LOAD DATA INFILE '{file}' [[REPLACE|IGNORE]] INTO TABLE {table} CHARACTER SET binary ({columns})",
    ),
    write(
        "update with a join",
        followed,
        "UPDATE {table} a JOIN {other_table} b USING (id) SET a.{column} = {column_value}",
    ),
    write(
        "delete from two tables",
        free,
        "DELETE a, b FROM {table} a JOIN {other_table} b USING (id)",
        weight=0.5,
    ),
    write(
        "stored procedure",
        followed,
        "CREATE PROCEDURE attic.{new}() UPDATE shop.{name} SET {number} = {digit} WHERE id % 2 = 0",
        "CALL attic.{new}()",
        always=["DROP PROCEDURE attic.{new}"],
        weight=0.5,
    ),
    write(
        "change part of a JSON value",
        named("item"),
        "UPDATE {table} SET facts = json_set(facts, '$.a', {digit})",
    ),
    write(
        "write under LOCK TABLES",
        whole,
        "LOCK TABLES {table} WRITE",
        "UPDATE {table} SET {column} = {column_value}",
        always=["UNLOCK TABLES"],
        weight=0.5,
    ),
    write(
        "temporary table that hides a table",
        whole,
        "CREATE TEMPORARY TABLE {table} (id int)",
        "INSERT INTO {table} VALUES (1)",
        "TRUNCATE {table}",
        always=["DROP TEMPORARY TABLE {table}"],
        weight=0.5,
    ),
]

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
        ALTER + " DROP PRIMARY KEY",
        WRITES,
        later=[ALTER + " ADD PRIMARY KEY ({key})"],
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

STATEMENT_FORMAT = "SET binlog_format = [[STATEMENT|MIXED]]"
ROW_FORMAT = "SET binlog_format = ROW"

SETTINGS = [
    setting("session that logs statements", anywhere, STATEMENT_FORMAT, WRITES, always=[ROW_FORMAT]),
    setting(
        "logged statement whose trigger writes a table",
        followed,
        "CREATE TABLE attic.{new} (id int PRIMARY KEY)",
        "CREATE TRIGGER attic.{new} AFTER INSERT ON attic.{new} " + CHANGE_OTHER_TABLE,
        STATEMENT_FORMAT,
        "INSERT INTO attic.{new} VALUES (1)",
        always=[ROW_FORMAT, "DROP TABLE attic.{new}"],
        weight=0.5,
    ),
    setting(
        "logged statement whose function writes a table",
        followed,
        """CREATE FUNCTION attic.{new}() RETURNS int DETERMINISTIC
        BEGIN UPDATE shop.{name} SET {number} = {digit}; RETURN 1; END""",
        STATEMENT_FORMAT,
        "[[SELECT|DO]] attic.{new}()",
        always=[ROW_FORMAT, "DROP FUNCTION attic.{new}"],
        weight=0.5,
    ),
    setting(
        "session that logs parts of rows",
        followed,
        "SET binlog_row_image = [[MINIMAL|NOBLOB]]",
        WRITES,
        always=["SET binlog_row_image = FULL"],
    ),
    setting(
        "session's character set",
        anywhere,
        "SET NAMES [[latin1|gbk|cp850|utf8mb3]]",
        WRITES,
        always=["SET NAMES utf8mb4"],
    ),
    setting(
        "truncate in another character set",
        named("größe"),
        "SET NAMES [[latin1|cp850]]",
        "TRUNCATE {table}",
        always=["SET NAMES utf8mb4"],
        weight=0.5,
    ),
    setting(
        "session's time zone",
        anywhere,
        "SET time_zone = '[[+05:45|-08:00]]'",
        WRITES,
        later=["SET time_zone = DEFAULT"],
    ),
    setting(
        "session's SQL mode",
        anywhere,
        "SET sql_mode = '[[|ANSI|NO_BACKSLASH_ESCAPES|PAD_CHAR_TO_FULL_LENGTH|TRADITIONAL]]'",
        WRITES,
        later=["SET sql_mode = DEFAULT"],
    ),
    setting(
        "truncate with ANSI quotes",
        free,
        "SET sql_mode = 'ANSI_QUOTES'",
        'TRUNCATE "shop"."{name}"',
        always=["SET sql_mode = DEFAULT"],
        weight=0.5,
    ),
    setting(
        "values that only a lax mode takes",
        named("online"),
        "SET sql_mode = 'ALLOW_INVALID_DATES'",
        "UPDATE {table} SET "
        "[[day = '0000-00-00'|day = '2024-02-31'|day = '2024-00-00'|state = 'none']] "
        "WHERE id % 2 = 0",
        always=["SET sql_mode = DEFAULT"],
        weight=0.5,
    ),
    setting(
        "delete and insert a parent without foreign key checks",
        named("customer", "orders"),
        "CREATE TABLE attic.{new} AS SELECT {columns} FROM {table} WHERE id % 2 = 0",
        "SET foreign_key_checks = 0",
        "DELETE FROM {table} WHERE id % 2 = 0",
        "INSERT INTO {table} ({columns}) SELECT {columns} FROM attic.{new}",
        always=["SET foreign_key_checks = 1", "DROP TABLE attic.{new}"],
    ),
    setting(
        "session without autocommit",
        linked,
        "SET autocommit = 0",
        WRITES,
        always=["SET autocommit = 1"],
        weight=0.5,
    ),
    setting(
        "server's log settings",
        None,
        "SET GLOBAL [[binlog_row_metadata = MINIMAL|binlog_checksum = NONE]]",
        WRITES,
        later=["SET GLOBAL binlog_row_metadata = FULL", "SET GLOBAL binlog_checksum = CRC32"],
        weight=0.5,
    ),
    setting(
        "source's defaults",
        None,
        "SET GLOBAL [[time_zone = '+09:00'|sql_mode = 'ANSI'|sql_mode = 'PAD_CHAR_TO_FULL_LENGTH']]",
        later=["SET GLOBAL time_zone = DEFAULT", "SET GLOBAL sql_mode = DEFAULT"],
    ),
    setting(
        "target's defaults",
        None,
        "target: SET GLOBAL [[time_zone = '-03:30'|sql_mode = ''|explicit_defaults_for_timestamp = OFF]]",
        later=[
            "target: SET GLOBAL time_zone = DEFAULT",
            "target: SET GLOBAL sql_mode = DEFAULT",
            "target: SET GLOBAL explicit_defaults_for_timestamp = ON",
        ],
    ),
]

MAINTENANCE = [
    maintenance("optimize", anywhere, "OPTIMIZE [[|NO_WRITE_TO_BINLOG]] TABLE {table}", weight=2),
    maintenance("analyze", anywhere, "ANALYZE TABLE {table}"),
    maintenance("check and repair", anywhere, "[[CHECK|CHECKSUM|REPAIR]] TABLE {table}"),
    maintenance(
        "rebuild",
        anywhere,
        ALTER + " [[FORCE|ENGINE = InnoDB|FORCE, ALGORITHM = COPY|ORDER BY {first_column}]]",
        weight=2,
    ),
    maintenance("change the row format", anywhere, ALTER + " ROW_FORMAT = [[DYNAMIC|COMPACT|COMPRESSED]]"),
    maintenance(
        "maintain a partition",
        partitioned,
        ALTER + " [[ANALYZE|CHECK|OPTIMIZE|REBUILD|REPAIR]] PARTITION {partition}",
    ),
    maintenance(
        "create and drop an index",
        anywhere,
        "CREATE INDEX {new} ON {table} ({number})",
        "DROP INDEX {new} ON {table}",
    ),
    maintenance(
        "disable and enable keys", anywhere, ALTER + " DISABLE KEYS", ALTER + " ENABLE KEYS", weight=0.5
    ),
    maintenance("flush", None, "FLUSH [[BINARY LOGS|BINARY LOGS|PRIVILEGES|STATUS|TABLES {table}]]"),
    maintenance(
        "purge the logs that have been read", None, "FLUSH BINARY LOGS", "PURGE BINARY LOGS TO '{read_log}'"
    ),
    maintenance(
        "maintain a target",
        anywhere,
        "target: [[OPTIMIZE TABLE {copy}|ANALYZE TABLE {copy}|ALTER TABLE {copy} FORCE, ALGORITHM = COPY]]",
        weight=1.5,
    ),
]

ACCIDENTS = [
    Kind(
        "purge logs that have not been read",
        Group.ACCIDENT,
        followed,
        purge_unread_logs,
        0.6,
        is_server_wide=True,
    )
]

KINDS = (
    WRITING + COLUMNS + KEYS + TABLES + PARTITIONS + TRIGGERS_AND_RIGHTS + SETTINGS + MAINTENANCE + ACCIDENTS
)

MARIADB = [
    schema(
        "update a portion of a period",
        whole,
        "CREATE TABLE {new_table} (id int PRIMARY KEY, amount int, since date NOT NULL, until date NOT NULL)",
        "INSERT INTO {new_table} VALUES (1, 1, '2020-01-01', '2021-01-01')",
        "ALTER TABLE {new_table} ADD PERIOD FOR valid (since, until), DROP PRIMARY KEY, "
        "ADD PRIMARY KEY (id, since)",
        later=["UPDATE {new_table} FOR PORTION OF valid FROM '2020-03-01' TO '2020-04-01' SET amount = 2"],
        weight=0.5,
    ),
    schema(
        "truncate in MariaDB's own syntax",
        free,
        "[[/*M! TRUNCATE {table} */|SET STATEMENT max_statement_time = 9 FOR TRUNCATE {table} NOWAIT]]",
        WRITES,
    ),
    schema(
        "drop duplicates with ALTER IGNORE",
        whole,
        "ALTER IGNORE TABLE {table} ADD UNIQUE {new} ({number})",
        "DROP INDEX {new} ON {table}",
    ),
    schema(
        "create or replace a table",
        whole,
        *CHANGED_COPY,
        "CREATE OR REPLACE TABLE {table} LIKE attic.{new}",
        "INSERT INTO {table} ({columns}) SELECT {columns} FROM attic.{new} WHERE id % 2 = 0",
        always=["DROP TABLE attic.{new}"],
    ),
    schema(
        "system versioning",
        whole,
        ALTER + " ADD SYSTEM VERSIONING",
        WRITES,
        later=[WRITES, "DELETE HISTORY FROM {table}", ALTER + " DROP SYSTEM VERSIONING"],
    ),
    schema(
        "convert a partition to a table and back",
        partitioned,
        ALTER + " CONVERT PARTITION p2 TO TABLE attic.{new}",
        "UPDATE attic.{new} SET {column} = {column_value}",
        later=[ALTER + " CONVERT TABLE attic.{new} TO PARTITION p2 VALUES LESS THAN (75)"],
    ),
    schema(
        "create a sequence among the tables",
        followed,
        "CREATE SEQUENCE {new}",
        "SELECT nextval({new})",
        later=["DROP SEQUENCE {new}"],
        weight=0.5,
    ),
    schema(
        "change to Aria for a while",
        whole,
        ALTER + " ENGINE = Aria",
        WRITES,
        always=[ALTER + " ENGINE = InnoDB"],
        weight=0.5,
    ),
    schema(
        "ignore an index",
        anywhere,
        ALTER + " ADD INDEX {new} ({number})",
        ALTER + " ALTER INDEX {new} IGNORED",
        later=[ALTER + " DROP INDEX {new}"],
        weight=0.5,
    ),
    setting(
        "compressed log events",
        followed,
        "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10",
        WRITES,
        later=["SET GLOBAL log_bin_compress = OFF"],
    ),
    setting(
        "ALTER logged in two phases",
        whole,
        "SET binlog_alter_two_phase = ON",
        ALTER + " DROP {number}, ADD {number} int DEFAULT {digit}",
        always=["SET binlog_alter_two_phase = OFF"],
        weight=0.5,
    ),
    setting(
        "another replication domain",
        followed,
        "SET gtid_domain_id = {digit}",
        WRITES,
        always=["SET gtid_domain_id = 0"],
        weight=0.5,
    ),
]

MYSQL = [
    schema(
        "empty a table through the engine",
        whole,
        ALTER + " ENGINE = BLACKHOLE",
        ALTER + " ENGINE = InnoDB",
        weight=0.5,
    ),
    schema(
        "hide a column",
        unlinked,
        ALTER + " ALTER {column} SET INVISIBLE",
        WRITES,
        later=[ALTER + " ALTER {column} SET VISIBLE"],
    ),
    schema(
        "add an index on an expression",
        anywhere,
        ALTER + " ADD INDEX {new} (({number} % 7))",
        WRITES,
        later=[ALTER + " ALTER INDEX {new} INVISIBLE", ALTER + " DROP INDEX {new}"],
    ),
    schema(
        "create a table with a generated key",
        followed,
        "SET sql_generate_invisible_primary_key = ON",
        "CREATE TABLE {new_table} (id int NOT NULL, amount int)",
        "INSERT INTO {new_table} VALUES (1, 1), (2, 2)",
        always=["SET sql_generate_invisible_primary_key = OFF"],
        later=["UPDATE {new_table} SET amount = 3", "DROP TABLE {new_table}"],
        weight=0.5,
    ),
    setting(
        "compressed transactions",
        followed,
        "SET binlog_transaction_compression = ON",
        WRITES,
        later=["SET binlog_transaction_compression = OFF"],
    ),
    setting(
        "session that logs parts of JSON values",
        named("item"),
        "SET binlog_row_value_options = PARTIAL_JSON",
        "UPDATE {table} SET facts = json_replace(facts, '$.a', {digit})",
        always=["SET binlog_row_value_options = ''"],
    ),
    setting(
        "session that logs its queries too",
        followed,
        "SET binlog_rows_query_log_events = ON",
        WRITES,
        later=["SET binlog_rows_query_log_events = OFF"],
        weight=0.5,
    ),
    maintenance(
        "update a histogram", anywhere, "ANALYZE TABLE {table} UPDATE HISTOGRAM ON {number}", weight=0.5
    ),
]
