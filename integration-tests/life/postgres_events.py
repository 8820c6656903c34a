"""PostgreSQL's own events: writes, settings, maintenance and accidents, gathered with those of the schema."""

from functools import partial

import postgres_schema
from postgres_schema import ALTER, schema
from templates import (
    WRITES,
    anywhere,
    followed,
    free,
    generating,
    named,
    partitioned,
    script,
    unlinked,
    whole,
)
from world import Group

write = partial(script, Group.WRITE)
setting = partial(script, Group.SETTING)
maintenance = partial(script, Group.MAINTENANCE)
accident = partial(script, Group.ACCIDENT)

WRITING = [
    write(
        "merge",
        followed,
        """MERGE INTO {table} t USING (VALUES (1), (2), (3)) s (n) ON t.id % 9 + 1 = s.n
        WHEN MATCHED AND s.n = 1 THEN DELETE WHEN MATCHED THEN UPDATE SET {column} = {column_value}""",
    ),
    write(
        "copy from a file",
        free,
        "COPY (SELECT {columns} FROM {table} WHERE id % 2 = 0) TO '{file}'",
        "DELETE FROM {table} WHERE id % 2 = 0",
        "COPY {table} ({columns}) FROM '{file}'",
    ),
    write(
        "delete and insert in one statement",
        free,
        "WITH gone AS (DELETE FROM {table} WHERE id % 3 = 0 RETURNING {columns}) "
        "INSERT INTO {table} ({columns}) SELECT * FROM gone",
    ),
    write(
        "write to a partition by its name", partitioned, "UPDATE {partition} SET {column} = {column_value}"
    ),
    write(
        "logical message",
        followed,
        "SELECT pg_logical_emit_message([[true|false]], 'app', 'hello')",
        weight=0.5,
    ),
]

SPELLING = (
    "[[TimeZone = 'Asia/Kathmandu'|TimeZone = 'America/Los_Angeles'|DateStyle = German"
    "|DateStyle = 'SQL, DMY'|IntervalStyle = sql_standard|IntervalStyle = iso_8601|extra_float_digits = -3"
    "|bytea_output = escape|standard_conforming_strings = off|search_path = attic"
    "|default_transaction_isolation = serializable]]"
)

SETTINGS = [
    setting(
        "session's time zone",
        anywhere,
        "SET TimeZone = '[[Asia/Tokyo|America/St_Johns]]'",
        WRITES,
        later=["RESET TimeZone"],
    ),
    setting(
        "session's encoding",
        anywhere,
        "SET client_encoding = LATIN1",
        WRITES,
        always=["RESET client_encoding"],
    ),
    setting(
        "session as a replica",
        free,
        "SET session_replication_role = replica",
        WRITES,
        always=["RESET session_replication_role"],
    ),
    setting(
        "asynchronous commit",
        anywhere,
        "SET synchronous_commit = off",
        WRITES,
        always=["RESET synchronous_commit"],
    ),
    setting(
        "session with a replication origin",
        followed,
        "SELECT pg_replication_origin_create('{new}')",
        "SELECT pg_replication_origin_session_setup('{new}')",
        WRITES,
        always=["SELECT pg_replication_origin_session_reset()", "SELECT pg_replication_origin_drop('{new}')"],
    ),
    setting(
        "source's defaults",
        None,
        "ALTER DATABASE life SET " + SPELLING,
        later=["ALTER DATABASE life RESET ALL"],
        weight=1.5,
    ),
    setting(
        "reading user's defaults",
        anywhere,
        "ALTER ROLE {user} SET " + SPELLING,
        WRITES,
        later=["ALTER ROLE {user} RESET ALL"],
    ),
    setting(
        "target's defaults",
        None,
        "target: ALTER DATABASE life SET " + SPELLING,
        later=["target: ALTER DATABASE life RESET ALL"],
    ),
]

MAINTENANCE = [
    maintenance(
        "empty a tablespace",
        None,
        "ALTER TABLE ALL IN TABLESPACE annex SET TABLESPACE pg_default",
        weight=0.3,
    ),
    maintenance("vacuum", anywhere, "VACUUM [[|ANALYZE|FREEZE]] {table}"),
    maintenance("vacuum full", anywhere, "VACUUM FULL {table}", weight=2),
    maintenance("vacuum full of a partition", partitioned, "VACUUM FULL {partition}"),
    maintenance(
        "vacuum full of the catalog",
        None,
        "VACUUM FULL [[pg_class|pg_attribute|pg_enum|pg_publication_rel|pg_inherits]]",
        weight=0.5,
    ),
    maintenance("vacuum the database", None, "VACUUM (FREEZE)", weight=0.3),
    maintenance("analyze", anywhere, "ANALYZE {table}"),
    maintenance("cluster", anywhere, "CLUSTER {table} USING {key_name}"),
    maintenance(
        "choose the index to cluster on",
        whole,
        ALTER + " [[CLUSTER ON {key_name}|SET WITHOUT CLUSTER]]",
        weight=0.5,
    ),
    maintenance("reindex", anywhere, "REINDEX TABLE [[|CONCURRENTLY]] {table}"),
    maintenance(
        "create and drop an index",
        anywhere,
        "CREATE INDEX [[|CONCURRENTLY]] {new} ON {table} ({first_column})",
        "DROP INDEX {schema}.{new}",
    ),
    maintenance("move to another tablespace", anywhere, ALTER + " SET TABLESPACE [[annex|pg_default]]"),
    maintenance(
        "set storage parameters",
        anywhere,
        ALTER + " [[SET (fillfactor = 70)|SET (autovacuum_enabled = off)|RESET (fillfactor)]]",
    ),
    maintenance(
        "tune statistics",
        anywhere,
        ALTER + " ALTER {column} [[SET STATISTICS 50|SET (n_distinct = 5)|RESET (n_distinct)]]",
    ),
    maintenance("checkpoint", None, "SELECT pg_switch_wal()", "CHECKPOINT", weight=0.5),
    maintenance("reload the configuration", None, "SELECT pg_reload_conf(), pg_stat_reset()", weight=0.3),
    maintenance(
        "maintain a target",
        anywhere,
        "target: [[VACUUM FULL|VACUUM FREEZE|ANALYZE|REINDEX TABLE]] {copy}",
        weight=1.5,
    ),
]

ACCIDENTS = [
    accident(
        "drop the slots",
        None,
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots",
        WRITES,
        weight=0.5,
    ),
    accident(
        "advance the slots",
        None,
        WRITES,
        "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots",
        weight=0.5,
    ),
]

KINDS = WRITING + postgres_schema.KINDS + SETTINGS + MAINTENANCE + ACCIDENTS

SINCE_18 = [
    schema(
        "add a virtual column",
        unlinked,
        ALTER + " ADD {new_column} int GENERATED ALWAYS AS (id + 7) VIRTUAL",
        WRITES,
    ),
    schema(
        "change a generation expression",
        generating,
        ALTER + " ALTER {generated} SET EXPRESSION AS (id * {digit})",
        weight=4,
    ),
    schema(
        "add NOT NULL without checking it",
        free,
        ALTER + " ADD CONSTRAINT {new} NOT NULL {column} NOT VALID",
        later=[ALTER + " DROP CONSTRAINT {new}"],
    ),
    schema(
        "stop enforcing a foreign key",
        named("orders"),
        ALTER + " ALTER CONSTRAINT orders_customer_id_fkey NOT ENFORCED",
        WRITES,
        always=[ALTER + " ALTER CONSTRAINT orders_customer_id_fkey ENFORCED"],
    ),
]
