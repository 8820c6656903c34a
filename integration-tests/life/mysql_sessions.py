"""The ways in which sessions of MariaDB and MySQL write, and the settings that they write under."""

from functools import partial

from mysql_schema import CHANGE_OTHER_TABLE
from templates import (
    WRITES,
    anywhere,
    followed,
    free,
    linked,
    named,
    script,
    whole,
)
from world import Group

write = partial(script, Group.WRITE)
setting = partial(script, Group.SETTING)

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
        "source's limit on the rows of a query",
        None,
        "SET GLOBAL sql_select_limit = 2",
        later=["SET GLOBAL sql_select_limit = DEFAULT"],
        weight=0.5,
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
