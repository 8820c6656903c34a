"""MariaDB and MySQL: their catalog, their users' grants, and the tables that a life starts with."""

import re
import shutil
from random import Random

from catalog import Column, Table
from engine import FOLLOWER, LOADER, READER, TARGET_SCHEMAS, Engine, TwoPhase
from servers import MariadbServer, MysqlServer, Server
from sessions import Refused

LINKED_TABLES = """
    CREATE TABLE customer (id int PRIMARY KEY, pos int UNIQUE, name varchar(40) NOT NULL, credit int);
    CREATE TABLE orders (
        id int PRIMARY KEY, customer_id int NOT NULL, total decimal(10, 2), note text,
        CONSTRAINT orders_customer FOREIGN KEY (customer_id) REFERENCES customer (id)
            ON DELETE CASCADE ON UPDATE CASCADE
    );
    CREATE TABLE line (
        id int PRIMARY KEY, orders_id int NOT NULL, customer_id int, amount int,
        CONSTRAINT line_orders FOREIGN KEY (orders_id) REFERENCES orders (id)
            ON DELETE CASCADE ON UPDATE CASCADE,
        FOREIGN KEY (customer_id) REFERENCES customer (id) ON DELETE SET NULL ON UPDATE CASCADE
    );
    CREATE TABLE node (
        id int PRIMARY KEY, node_id int, pos int NOT NULL UNIQUE, label varchar(40),
        FOREIGN KEY (node_id) REFERENCES node (id) ON DELETE SET NULL
    )""".split(";")

OTHER_TABLES = """
    CREATE TABLE item (
        id int PRIMARY KEY, name varchar(40) NOT NULL, cents int, price decimal(10, 2),
        state enum('new', 'open', 'done'), seen timestamp(6) NULL, body mediumtext, facts json
    );
    CREATE TABLE online (
        id int PRIMARY KEY, pos int UNIQUE, hits int NOT NULL, day date, body mediumtext,
        state enum('new', 'open')
    );
    CREATE TABLE größe (
        code varchar(20) COLLATE utf8mb4_bin PRIMARY KEY, id int NOT NULL, width int, label varchar(40)
    );
    CREATE TABLE sale (id int PRIMARY KEY, amount int, note text) PARTITION BY RANGE (id) (
        PARTITION p0 VALUES LESS THAN (25), PARTITION p1 VALUES LESS THAN (50),
        PARTITION p2 VALUES LESS THAN (75)
    );
    CREATE TABLE feed.visit (id int AUTO_INCREMENT PRIMARY KEY, page varchar(40), seconds int);
    CREATE TABLE feed.account (
        id int AUTO_INCREMENT PRIMARY KEY, changed_at timestamp(6) NOT NULL DEFAULT now(6),
        name varchar(40), balance int
    );
    CREATE TABLE feed.reading (changed_at timestamp NOT NULL DEFAULT now(), is_on bit(1))""".split(";")

COMMON_TYPES = (
    "tinyint|smallint unsigned|mediumint|int|bigint|bigint unsigned|decimal(12,3)|decimal(50,10)|float|"
    "double|bit(4)|char(12)|varchar(40)|varchar(40) CHARACTER SET latin1|varchar(40) CHARACTER SET gbk|"
    "varchar(40) CHARACTER SET utf16|text|binary(4)|varbinary(40)|blob|date|time(3)|datetime|datetime(6)|"
    "timestamp(3) NULL|year|json|point|enum('a','b','c')|set('a','b','c')"
).split("|")


NO_LIMIT = f"sql_select_limit = {2**64 - 1}"

# The server's settings that events change, with the values that they start with.
COMMON_GLOBALS = [
    "binlog_row_metadata = FULL",
    "binlog_checksum = CRC32",
    "time_zone = DEFAULT",
    "sql_mode = DEFAULT",
    NO_LIMIT,
    "explicit_defaults_for_timestamp = ON",
]


class Mariadb(Engine):
    SERVER = MariadbServer
    ORACLE_SETTINGS = [
        "SET time_zone = '+00:00', sql_mode = '', lock_wait_timeout = 10, innodb_lock_wait_timeout = 10",
        "SET binlog_format = ROW, binlog_row_image = FULL",
        f"SET {NO_LIMIT}",
    ]
    # MySQL takes the zeros as one second, its least.
    APPLICATION_SETTINGS = [
        "USE shop",
        f"SET lock_wait_timeout = 0, innodb_lock_wait_timeout = 0, {NO_LIMIT}",
    ]
    COLUMNS = """
        SELECT c.table_schema, c.table_name, 1, create_options LIKE '%partitioned%', column_name,
            concat(column_type, coalesce(concat(' ', character_set_name), '')),
            is_nullable = 'YES', coalesce(generation_expression, '') <> '', column_key = 'PRI'
        FROM (SELECT * FROM information_schema.columns
                WHERE table_schema IN ('shop', 'feed', 'plain', 'linked') LIMIT 10000) c
            JOIN (SELECT table_schema, table_name, create_options FROM information_schema.tables
                WHERE table_schema IN ('shop', 'feed', 'plain', 'linked')
                    AND table_type NOT IN ('VIEW', 'SEQUENCE') LIMIT 10000) t
            USING (table_schema, table_name)
        ORDER BY ordinal_position"""
    PARTITIONS = """SELECT DISTINCT partition_name FROM information_schema.partitions
        WHERE table_schema = '{schema}' AND table_name = '{name}' AND partition_name IS NOT NULL ORDER BY 1"""
    WAITING = """SELECT 1 FROM information_schema.processlist
        WHERE user <> 'app' AND state LIKE 'Waiting%lock'"""
    TYPES = [*COMMON_TYPES, "inet6", "uuid", "text COMPRESSED"]
    NOW = "now(6)"
    VERSION = "SELECT version()"
    FOLLOWER_RIGHTS = "SELECT"
    GLOBALS = [*COMMON_GLOBALS, "log_bin_compress = OFF"]

    def quote(self, name: str) -> str:
        return f"`{name}`"

    def url(self, user: str, port: int, schema: str) -> str:
        return f"mysql://{user}@127.0.0.1:{port}/{schema}?ssl-mode=DISABLED"

    def set_up(self, source: Server, target: Server, random: Random) -> str:
        self._empty(source, ("shop", "feed", "attic"))
        self.admin(source).run(
            "USE shop",
            *LINKED_TABLES,
            *OTHER_TABLES,
            f"CREATE USER {FOLLOWER}, {READER}, clerk",
        )
        self.grant(source)

        self._empty(target, TARGET_SCHEMAS)
        # ALTER is for `drift: add`.
        rights = "SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, CREATE TEMPORARY TABLES"
        self.admin(target).run(
            "USE linked",
            *LINKED_TABLES,
            f"CREATE USER {LOADER}",
            *(f"GRANT {rights} ON {schema}.* TO {LOADER}" for schema in TARGET_SCHEMAS),
        )
        return "the journal's user cannot see foreign keys or triggers"

    def _empty(self, server: Server, schemas: tuple[str, ...]) -> None:
        server.close_sessions()
        admin = self.admin(server)
        admin.run(*(f"SET GLOBAL {setting}" for setting in self.GLOBALS))
        admin.run(f"DROP USER IF EXISTS {FOLLOWER}, {READER}, {LOADER}, clerk", "SET foreign_key_checks = 0")
        for schema in schemas:
            try:
                admin.run(f"DROP DATABASE IF EXISTS {schema}")
            except Refused:
                # An imported tablespace or a crash can leave a file that the server does not know.
                shutil.rmtree(server.folder / schema)
            admin.run(f"DROP DATABASE IF EXISTS {schema}", f"CREATE DATABASE {schema} CHARACTER SET utf8mb4")
        admin.run("SET foreign_key_checks = 1", "FLUSH BINARY LOGS")
        admin.run(f"PURGE BINARY LOGS TO '{self.current_log(server)}'")

    def current_log(self, source: Server) -> str | None:
        return self.admin(source).column("SHOW BINARY LOGS")[-1]

    def grant(self, source: Server) -> None:
        self.admin(source).run(
            f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {FOLLOWER}",
            f"GRANT {self.FOLLOWER_RIGHTS} ON shop.* TO {FOLLOWER}",
            f"GRANT SELECT ON feed.* TO {READER}",
        )

    def two_phase(self, name: str) -> TwoPhase:
        prepare = [f"XA END '{name}'", f"XA PREPARE '{name}'"]
        return TwoPhase(f"XA START '{name}'", prepare, f"XA COMMIT '{name}'", f"XA ROLLBACK '{name}'")

    def upsert(self, table: Table, insert: str, change: str, random: Random) -> str:
        if random.random() < 0.5:
            return insert.replace("INSERT", "REPLACE", 1)
        return f"{insert} ON DUPLICATE KEY UPDATE {change}"

    def retype(self, target: str, column: Column) -> str:
        kind = re.sub(r" (utf\w+|latin1|gbk|ascii)$", r" CHARACTER SET \1", column.type)
        return f"ALTER TABLE {target} MODIFY {self.quote(column.name)} {kind}"

    def is_syntax_error(self, refusal: Refused) -> bool:
        return refusal.code == "1064" and "SQL syntax" in refusal.message


class Mysql(Mariadb):
    SERVER = MysqlServer
    TYPES = COMMON_TYPES
    GLOBALS = COMMON_GLOBALS
    FOLLOWER_RIGHTS = "SELECT, LOCK TABLES"
