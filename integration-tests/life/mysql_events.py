"""The events of MariaDB and MySQL: those that both have, gathered here, and those of only one."""

from functools import partial

import mysql_schema
from mysql_schema import ALTER, CHANGED_COPY
from mysql_sessions import SETTINGS, WRITING
from mysql_upkeep import ACCIDENTS, MAINTENANCE
from templates import (
    WRITES,
    anywhere,
    followed,
    free,
    named,
    partitioned,
    script,
    unlinked,
    whole,
)
from world import Group

schema = partial(script, Group.SCHEMA)
setting = partial(script, Group.SETTING)
maintenance = partial(script, Group.MAINTENANCE)

KINDS = WRITING + mysql_schema.KINDS + SETTINGS + MAINTENANCE + ACCIDENTS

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
