"""PostgreSQL: its catalog, its users' grants, and the tables that a life starts with."""

from random import Random

from catalog import Column, Table
from engine import FOLLOWER, LOADER, READER, TARGET_SCHEMAS, Engine, TwoPhase
from servers import PostgresServer, Server
from sessions import PostgresSession, Refused

LINKED_TABLES = """
    CREATE TABLE customer (id int PRIMARY KEY, pos int UNIQUE, name varchar(40) NOT NULL, credit int);
    CREATE TABLE orders (
        id int PRIMARY KEY,
        customer_id int NOT NULL REFERENCES customer ON DELETE CASCADE ON UPDATE CASCADE,
        total numeric(10, 2),
        note text
    );
    CREATE TABLE line (
        id int PRIMARY KEY,
        orders_id int NOT NULL REFERENCES orders ON DELETE CASCADE ON UPDATE CASCADE,
        customer_id int REFERENCES customer ON DELETE SET NULL ON UPDATE CASCADE,
        amount int
    );
    CREATE TABLE node (
        id int PRIMARY KEY,
        node_id int REFERENCES node ON DELETE SET NULL ON UPDATE CASCADE,
        pos int NOT NULL UNIQUE,
        label varchar(40)
    )"""

OTHER_TABLES = """
    CREATE TYPE mood AS ENUM ('new', 'open', 'done');
    CREATE TYPE pair AS (a int, b int);
    CREATE DOMAIN quantity AS int;
    CREATE TABLE item (
        id int PRIMARY KEY, name varchar(40) NOT NULL, cents int, price numeric(10, 2), state mood,
        size pair, stocked quantity, seen timestamptz, body text
    );
    CREATE TABLE online (
        id int PRIMARY KEY, pos int UNIQUE, hits int NOT NULL, day date, body text, state mood
    );
    CREATE TABLE größe (code varchar(20) PRIMARY KEY, id int NOT NULL, width int, label varchar(40));
    CREATE TABLE sale (id int PRIMARY KEY, amount int, note text) PARTITION BY RANGE (id);
    CREATE TABLE sale_0 PARTITION OF sale FOR VALUES FROM (0) TO (25);
    CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (25) TO (50);
    CREATE TABLE attic.sale_2 PARTITION OF sale FOR VALUES FROM (50) TO (75);
    CREATE TABLE feed.visit (id serial PRIMARY KEY, page varchar(40), seconds int);
    CREATE TABLE feed.account (
        id serial PRIMARY KEY, changed_at timestamptz NOT NULL DEFAULT now(), name varchar(40), balance int
    );
    CREATE TABLE feed.reading (changed_at timestamptz(0) NOT NULL DEFAULT now(), is_on boolean)"""

VIRTUAL_IN_IDENTITY = """SELECT 1 FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE attgenerated = 'v' AND relreplident = 'f'"""


class Postgres(Engine):
    SERVER = PostgresServer
    ORACLE_SETTINGS = [
        "SET TimeZone = UTC; SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3",
        "SET bytea_output = hex; SET search_path = shop; SET lock_timeout = '10s'",
        "SET default_transaction_isolation = 'read committed'",
    ]
    APPLICATION_SETTINGS = ["SET search_path = shop", "SET lock_timeout = '50ms'"]
    COLUMNS = """
        SELECT nspname, relname, (relpersistence = 'p')::int, (relkind = 'p')::int, attname,
            CASE typtype
                WHEN 'e' THEN (
                    SELECT 'enum(' || string_agg(quote_literal(enumlabel), ',' ORDER BY enumsortorder) || ')'
                    FROM pg_enum WHERE enumtypid = t.oid)
                WHEN 'c' THEN (SELECT 'composite(' || count(*) || ')'
                    FROM pg_attribute WHERE attrelid = typrelid AND NOT attisdropped)
                WHEN 'd' THEN format_type(typbasetype, typtypmod)
                ELSE format_type(atttypid, atttypmod)
            END,
            (NOT attnotnull)::int, (attgenerated <> '' OR attidentity = 'a')::int,
            (SELECT count(*) FROM pg_index WHERE indrelid = c.oid AND indisprimary AND attnum = ANY (indkey))
        FROM pg_class c
            JOIN pg_namespace n ON n.oid = relnamespace
            JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
            JOIN pg_type t ON t.oid = atttypid
        WHERE nspname IN ('shop', 'feed', 'plain', 'linked') AND relkind IN ('r', 'p') AND NOT relispartition
        ORDER BY attnum"""
    PARTITIONS = """SELECT inhrelid::regclass::text FROM pg_inherits
        WHERE inhparent = '"{schema}"."{name}"'::regclass ORDER BY 1"""
    WAITING = "SELECT 1 FROM pg_stat_activity WHERE usename <> 'app' AND wait_event_type = 'Lock'"
    TYPES = (
        "smallint|int|bigint|numeric(12,3)|numeric|real|double precision|money|boolean|text|varchar(40)|"
        "char(12)|bytea|date|time|timestamp|timestamptz|interval|uuid|json|jsonb|inet|bit(4)|int[]|text[]|"
        "int4range|point|shop.mood|shop.pair|shop.quantity"
    ).split("|")
    NOW = "now()"
    VERSION = "SHOW server_version"

    def quote(self, name: str) -> str:
        return f'"{name}"'

    def url(self, user: str, port: int, schema: str) -> str:
        return f"postgres://{user}@127.0.0.1:{port}/life?sslmode=disable"

    def own_rows(self, table: Table) -> str:
        name = super().own_rows(table)
        return name if table.is_partitioned else f"ONLY {name}"

    def set_up(self, source: Server, target: Server, random: Random) -> str:
        for server in (source, target):
            self._empty(server)
        admin = self.admin(source)
        admin.run("CREATE SCHEMA shop; CREATE SCHEMA feed; CREATE SCHEMA attic", LINKED_TABLES, OTHER_TABLES)
        admin.run(f"CREATE ROLE {FOLLOWER} LOGIN REPLICATION; CREATE ROLE {READER} LOGIN; CREATE ROLE clerk")
        self.grant(source)

        self.admin(target).run(
            f"CREATE ROLE {LOADER} LOGIN",
            *(f"CREATE SCHEMA {schema}" for schema in TARGET_SCHEMAS),
            f"GRANT USAGE, CREATE ON SCHEMA {', '.join(TARGET_SCHEMAS)} TO {LOADER}",
            # Only a table's owner can add a column, as `drift: add` does.
            f"SET LOCAL ROLE {LOADER}; SET LOCAL search_path = linked; {LINKED_TABLES}",
        )

        if random.random() < 0.2:
            return "the tables' owner keeps the publications"
        # A member has the rights of the tables' owner, but is no superuser.
        admin.run(f"GRANT app TO {FOLLOWER}")
        return "the journal's user owns the tables"

    def _empty(self, server: Server) -> None:
        admin = self.admin(server)
        for name in admin.column("SELECT gid FROM pg_prepared_xacts"):
            admin.run(f"ROLLBACK PREPARED '{name}'")
        admin.run("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename <> 'app'")
        server.close_sessions()
        outside = PostgresSession(server.port, "postgres")
        outside.run(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots",
            "DROP DATABASE life WITH (FORCE)",
            f"DROP ROLE IF EXISTS {FOLLOWER}, {READER}, {LOADER}, clerk",
            "DROP TABLESPACE IF EXISTS annex",
            "SET allow_in_place_tablespaces = on",
            "CREATE TABLESPACE annex LOCATION ''",
            "CREATE DATABASE life",
            "ALTER SYSTEM RESET ALL",
            "SELECT pg_reload_conf()",
        )
        outside.close()

    def grant(self, source: Server) -> None:
        for schema, user in (("shop", FOLLOWER), ("feed", READER)):
            self.admin(source).run(
                f"GRANT USAGE ON SCHEMA {schema} TO {user}",
                f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {user}",
                f"ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT SELECT ON TABLES TO {user}",
            )

    def two_phase(self, name: str) -> TwoPhase:
        return TwoPhase(
            "BEGIN",
            [f"PREPARE TRANSACTION '{name}'"],
            f"COMMIT PREPARED '{name}'",
            f"ROLLBACK PREPARED '{name}'",
        )

    def upsert(self, table: Table, insert: str, change: str, random: Random) -> str:
        if not table.key:
            return insert
        return f"{insert} ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {change}"

    def retype(self, target: str, column: Column) -> str:
        # The target lacks the source's own types.
        kind = "text" if column.type.startswith(("enum(", "composite(")) else column.type
        name = self.quote(column.name)
        return f"ALTER TABLE {target} ALTER {name} TYPE {kind} USING {name}::text::{kind}"

    def is_syntax_error(self, refusal: Refused) -> bool:
        return refusal.code == "42601" and refusal.message.startswith("syntax error")

    def is_caused_by_rowferry(self, source: Server, refusal: Refused) -> bool:
        # This is the code for a publication that does not cover the replica identity. A table that has just
        # lost its replica identity refuses writes with another, which no run has had a chance to prevent.
        if refusal.code != "42P10" or not refusal.message.startswith(("cannot update", "cannot delete")):
            return False
        # No publication can cover a virtual column that was just added. `try_writes` checks the next run.
        return not self.admin(source).rows(VIRTUAL_IN_IDENTITY)

    def try_writes(self, source: Server, tables: list[Table]) -> Refused | None:
        # The server checks a table's publications before it looks for rows.
        deletes = [f"DELETE FROM {self.own_rows(table)} WHERE random() < 0" for table in tables]
        try:
            self.admin(source).run(
                f"BEGIN; SET LOCAL session_replication_role = replica; {'; '.join(deletes)}"
            )
        except Refused as refusal:
            return refusal
        finally:
            self.admin(source).run("ROLLBACK")
        return None
