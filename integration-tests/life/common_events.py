"""The events that are the same on every server."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from catalog import Table
from sessions import Refused
from templates import (
    WRITES,
    anywhere,
    fed,
    followed,
    free,
    generating,
    linked,
    named,
    script,
    unlinked,
    whole,
)
from world import Group, Kind, NotNow, Transaction, World
from writes import SESSIONS, Writer

write = partial(script, Group.WRITE)
schema = partial(script, Group.SCHEMA)


def single(
    name: str, suits: Callable[[Table], bool], method: Callable[[Writer], None], weight: float
) -> Kind:
    """Statements that each commit by themselves."""
    return Kind(name, Group.WRITE, suits, lambda world, table: method(Writer(world, table)), weight)


def write_nearby(world: World, table: Table) -> None:
    """Writes to some table of the same schema."""
    tables = [other for other in world.tables if other.schema == table.schema]
    choices = [other for other in tables if fed(other) or not world.is_locked(other)]
    Writer(world, world.random.choice(choices)).write_anything()


def transaction(ending: str, world: World, table: Table) -> None:
    world.run("BEGIN")
    for _ in range(world.random.randint(2, 5)):
        write_nearby(world, table)
    world.run(ending)


def savepoints(world: World, table: Table) -> None:
    world.run("BEGIN")
    write_nearby(world, table)
    for name in ("a", "b"):
        world.run(f"SAVEPOINT {name}")
        write_nearby(world, table)
    world.run(world.random.choice(["ROLLBACK TO a", "ROLLBACK TO SAVEPOINT b", "RELEASE SAVEPOINT a"]))
    write_nearby(world, table)
    world.run("COMMIT")


def leave_open(is_prepared: bool, world: World, table: Table) -> None:
    taken = [other.session_number for other in world.transactions]
    numbers = [number for number in range(1, SESSIONS) if number not in taken]
    if not numbers:
        raise NotNow
    number = numbers[0]
    phases = world.engine.two_phase(world.new_name())
    world.run(phases.begin if is_prepared else "BEGIN", number)
    if is_prepared:
        opened = Transaction(number, table, phases.commit, phases.rollback, is_prepared=True)
    else:
        opened = Transaction(number, table, "COMMIT", "ROLLBACK", is_prepared=False)
    try:
        Writer(world, table, number).write_anything()
    except (Refused, NotNow):
        # Closing the connection is the one way to abandon a transaction of either kind.
        world.source.close_session(f"application {number}")
        raise
    if is_prepared:
        for statement in phases.prepare:
            world.run(statement, number)
    world.transactions.append(opened)
    world.later(lambda: finish(world, opened))


def begin_without_writing(world: World, table: Table) -> None:
    """On PostgreSQL such a transaction has no id yet, but its now() is fixed already."""
    if any(other.session_number == 1 for other in world.transactions):
        raise NotNow
    world.run("BEGIN", 1)
    opened = Transaction(1, table, "COMMIT", "ROLLBACK", is_prepared=False)
    world.transactions.append(opened)
    world.later(lambda: finish(world, opened))


def finish(world: World, opened: Transaction) -> None:
    if not any(other is opened for other in world.transactions):
        raise NotNow
    world.transactions.remove(opened)
    if not opened.is_prepared:
        with suppress(Refused, NotNow):
            table = world.find(opened.table.schema, opened.table.name)
            Writer(world, table, opened.session_number).write_anything()
    world.run(opened.commit if world.random.random() < 0.85 else opened.rollback, opened.session_number)


def commit_all(world: World) -> None:
    while world.transactions:
        opened = world.transactions.pop()
        # MariaDB forgets at a restart a prepared transaction that has changed nothing.
        with suppress(Refused):
            world.run(opened.commit, opened.session_number)


def restart_source(crashes: bool, world: World, table: Table) -> None:
    world.record(f"-- the source {'crashes' if crashes else 'stops'}, and starts again")
    world.transactions = [opened for opened in world.transactions if opened.is_prepared]
    world.source.restart(crashes)


def restart_target(crashes: bool, world: World, table: Table) -> None:
    world.record(f"-- the target {'crashes' if crashes else 'stops'}, and starts again")
    world.target.restart(crashes)


def back_up(end: str, world: World, table: Table) -> None:
    server = world.source if end == "source" else world.target
    if any(sequel.kind is world.events[-1].kind for sequel in world.sequels):
        raise NotNow

    def restore() -> None:
        commit_all(world)
        world.record(f"-- the {end} stops, and starts again from the copy of its data folder")
        server.restore()
        world.oldest_needed_log = None

    commit_all(world)
    world.record(f"-- the {end} stops, its data folder is copied, and it starts again")
    server.back_up()
    world.later(restore, least_rounds=1)


def of_server(name: str, group: Group, play: Callable[[World, Table], None], weight: float) -> Kind:
    return Kind(name, group, anywhere, play, weight, is_server_wide=True)


WRITING = [
    single("insert", followed, Writer.insert, 16),
    single("update", followed, Writer.update, 12),
    single("delete", followed, Writer.delete, 4),
    single("upsert", followed, Writer.upsert, 4),
    single("change a key", followed, Writer.change_key, 5),
    single("swap two keys", followed, Writer.swap_keys, 2),
    single("swap unique values", followed, Writer.swap_unique_values, 4),
    single("delete and insert one key", followed, Writer.delete_and_insert, 3),
    single("write a large value", followed, Writer.write_large_value, 3),
    single("cascade a delete", named("customer", "orders", "node"), Writer.delete, 2),
    single("cascade a key change", named("customer", "orders"), Writer.change_key, 2),
    single("append for a cursor", fed, Writer.append, 20),
    single("update for a cursor", fed, Writer.revise, 10),
    Kind("transaction", Group.WRITE, anywhere, partial(transaction, "COMMIT"), 10),
    Kind("transaction that rolls back", Group.WRITE, anywhere, partial(transaction, "ROLLBACK"), 2),
    Kind("savepoints", Group.WRITE, anywhere, savepoints, 4),
    write("update that changes nothing", followed, "UPDATE {table} SET {column} = {column}"),
    write("update every row", followed, "UPDATE {table} SET {column} = {column_value}"),
    write("delete every row", free, "DELETE FROM {table}", WRITES, weight=0.3),
    write(
        "transaction of over 8 MiB",
        named("item", "online"),
        "BEGIN",
        "UPDATE {table} SET {long_text} = repeat('0123456789', 50000)",
        "UPDATE {table} SET {long_text} = 'short again'",
        "COMMIT",
        weight=0.1,
    ),
    write(
        "temporary table in a savepoint",
        followed,
        "BEGIN",
        "SAVEPOINT a",
        "CREATE TEMPORARY TABLE {new} (id int)",
        "INSERT INTO {new} VALUES (1)",
        "UPDATE {table} SET {column} = {column_value}",
        "ROLLBACK TO a",
        WRITES,
        "COMMIT",
        always=["ROLLBACK", "DROP TABLE IF EXISTS {new}"],
        weight=0.5,
    ),
    write(
        "write to a table that no job reads",
        followed,
        "CREATE TABLE attic.{name} (id int PRIMARY KEY)",
        "INSERT INTO attic.{name} VALUES (1), (2)",
        "TRUNCATE attic.{name}",
        always=["DROP TABLE attic.{name}"],
    ),
    Kind("open transaction", Group.TRANSACTION, anywhere, partial(leave_open, False), 3),
    Kind("prepared transaction", Group.TRANSACTION, anywhere, partial(leave_open, True), 1.5),
    Kind("transaction that writes late", Group.TRANSACTION, fed, begin_without_writing),
]

SCHEMA = [
    schema("add a column", anywhere, "ALTER TABLE {table} ADD COLUMN {new_column} {type}", WRITES, weight=4),
    schema(
        "add a column with a default",
        anywhere,
        "ALTER TABLE {table} ADD {new_column} {simple_type} [[|NOT NULL]] DEFAULT {simple_value}",
        weight=2,
    ),
    schema("drop a column", unlinked, "ALTER TABLE {table} DROP COLUMN {spare_column}", WRITES, weight=3),
    schema(
        "drop a column and add it again",
        unlinked,
        "ALTER TABLE {table} DROP COLUMN {number}",
        "ALTER TABLE {table} ADD COLUMN {number} int",
    ),
    schema(
        "add a column and drop it again",
        followed,
        "ALTER TABLE {table} ADD COLUMN {new} int DEFAULT 1",
        WRITES,
        "ALTER TABLE {table} DROP COLUMN {new}",
    ),
    schema("rename a column", unlinked, "ALTER TABLE {table} RENAME COLUMN {column} TO {new}", WRITES),
    schema(
        "move a column's name to another",
        unlinked,
        "ALTER TABLE {table} RENAME COLUMN {number} TO {new_column}",
        "ALTER TABLE {table} ADD COLUMN {number} int DEFAULT {digit}",
    ),
    schema("drop a generated column", generating, "ALTER TABLE {table} DROP COLUMN {generated}"),
    schema(
        "set a default",
        anywhere,
        "ALTER TABLE {table} ALTER COLUMN {number} SET DEFAULT {digit}",
        later=["ALTER TABLE {table} ALTER COLUMN {number} DROP DEFAULT"],
    ),
    schema(
        "add a check",
        anywhere,
        "ALTER TABLE {table} ADD CONSTRAINT {new} CHECK ({number} <> 1000)",
        later=["ALTER TABLE {table} DROP CONSTRAINT {new}"],
    ),
    schema(
        "add a unique constraint",
        free,
        "ALTER TABLE {table} ADD CONSTRAINT {new} UNIQUE (id, {number})",
        later=["ALTER TABLE {table} DROP CONSTRAINT {new}"],
    ),
    schema("truncate", free, "TRUNCATE [[TABLE|]] {table}", WRITES, weight=2),
    schema(
        "create a table",
        followed,
        "CREATE TABLE shop.{new_table} (id int PRIMARY KEY, amount int, label varchar(40), extra {type})",
        "INSERT INTO shop.{new_table} (id, amount) VALUES (1, 1), (2, 2)",
        weight=2,
    ),
    schema(
        "drop a table", lambda table: free(table) and table.name[1:].isdigit(), "DROP TABLE {table}", weight=2
    ),
    schema(
        "drop a table and create another of its name",
        lambda table: free(table) and table.name[1:].isdigit(),
        "DROP TABLE {table}",
        later=["CREATE TABLE {table} (id int PRIMARY KEY, amount int, label varchar(40))", WRITES],
    ),
    schema(
        "rename a table and back",
        free,
        "ALTER TABLE {table} RENAME TO {new}",
        "UPDATE {new} SET {column} = {column_value}",
        later=["ALTER TABLE {new} RENAME TO {name}"],
    ),
    schema(
        "exchange the names of two tables",
        whole,
        "ALTER TABLE {table} RENAME TO {new}",
        "ALTER TABLE {other_table} RENAME TO {name}",
        always=["ALTER TABLE {new} RENAME TO {other_table}", "ALTER TABLE {new} RENAME TO {name}"],
        weight=0.3,
    ),
    schema(
        "write through a view",
        followed,
        "CREATE VIEW attic.{new} AS SELECT * FROM {table}",
        "UPDATE attic.{new} SET {column} = {column_value}",
        always=["DROP VIEW attic.{new}"],
    ),
    schema(
        "grant to another user",
        anywhere,
        "GRANT SELECT, UPDATE ON {table} TO clerk",
        later=["REVOKE SELECT, UPDATE ON {table} FROM clerk"],
    ),
    schema("drop a target table", unlinked, "target: DROP TABLE {copy}", weight=0.4),
    schema(
        "add a column to a target",
        anywhere,
        "target: ALTER TABLE {copy} ADD COLUMN own_{new} int",
        weight=0.5,
    ),
    schema("empty the linked tables", linked, "DELETE FROM customer", weight=0.4),
]

SERVER = [
    of_server("restart the source", Group.MAINTENANCE, partial(restart_source, False), 0.25),
    of_server("restart the target", Group.MAINTENANCE, partial(restart_target, False), 0.1),
    of_server("crash the source", Group.ACCIDENT, partial(restart_source, True), 1),
    of_server("crash the target", Group.ACCIDENT, partial(restart_target, True), 0.4),
    of_server("back up and restore the source", Group.ACCIDENT, partial(back_up, "source"), 1.5),
    of_server("back up and restore the target", Group.ACCIDENT, partial(back_up, "target"), 0.6),
]

KINDS = WRITING + SCHEMA + SERVER
