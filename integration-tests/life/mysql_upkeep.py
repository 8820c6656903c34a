"""The maintenance of tables and logs on MariaDB and MySQL, and its accidents."""

from functools import partial

from catalog import Table
from mysql_schema import ALTER
from templates import (
    anywhere,
    followed,
    partitioned,
    script,
)
from world import Group, Kind, World
from writes import Writer

maintenance = partial(script, Group.MAINTENANCE)


def purge_unread_logs(world: World, table: Table) -> None:
    Writer(world, table).write_anything()
    world.run("FLUSH BINARY LOGS")
    world.run(f"PURGE BINARY LOGS TO '{world.engine.current_log(world.source)}'")
    world.oldest_needed_log = None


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
