"""Events that are written as lists of statements.

In a statement, `[[a|b]]` is one of its choices, and `{name}` is the result of that method of `Blanks`.
A blank has one value throughout an event. A statement that starts with `target:` goes to the target, and the
step `WRITES` makes random writes to the table.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import values
from catalog import FEED, SHOP, Column, Table
from sessions import Refused
from world import Group, Kind, NotNow, World
from writes import Writer

WRITES = "writes"
MOST_COLUMNS = 13
MOST_TABLES = 13


def anywhere(table: Table) -> bool:
    return True


def followed(table: Table) -> bool:
    return table.schema == SHOP


def linked(table: Table) -> bool:
    return table.is_linked


def free(table: Table) -> bool:
    """Only rowferry has made this table's target, so any change is fair."""
    return followed(table) and not table.is_linked


def whole(table: Table) -> bool:
    return free(table) and not table.is_partitioned


def generating(table: Table) -> bool:
    return free(table) and any(column.is_generated for column in table.columns)


def partitioned(table: Table) -> bool:
    return table.is_partitioned


def fed(table: Table) -> bool:
    return table.schema == FEED


def unlinked(table: Table) -> bool:
    """A free table, or a cursor's table that has a key."""
    return free(table) or (fed(table) and table.has("id"))


def named(*names: str) -> Callable[[Table], bool]:
    return lambda table: table.name in names


class Blanks:
    """Chooses the names and values of one event."""

    def __init__(self, world: World, table: Table) -> None:
        self._world = world
        self._table = table
        self._random = world.random
        self._chosen: dict[str, str] = {}

    def fill(self, template: str) -> str:
        text = re.sub(r"\[\[(.*?)\]\]", lambda choices: self._random.choice(choices[1].split("|")), template)
        return re.sub(r"\{([a-z_]+)\}", lambda blank: self._get(blank[1]), " ".join(text.split()))

    def _get(self, name: str) -> str:
        if name not in self._chosen:
            self._chosen[name] = getattr(self, name)()
        return self._chosen[name]

    def _pick(self, names: Sequence[str]) -> str:
        if not names:
            raise NotNow
        return self._random.choice(names)

    def _column(self, suits: Callable[[Column], bool]) -> str:
        return self._pick([column.name for column in self._table.plain_columns if suits(column)])

    def _find(self, blank: str) -> Column:
        return next(column for column in self._table.columns if column.name == self._get(blank))

    def table(self) -> str:
        return self._world.spell(self._table)

    def schema(self) -> str:
        return self._table.schema

    def name(self) -> str:
        return self._table.name

    def user(self) -> str:
        """The user as whom rowferry reads the table."""
        return "reader" if fed(self._table) else "follower"

    def copy(self) -> str:
        """One of the table's targets."""
        if fed(self._table):
            return f"feed.{self._table.name}"
        return f"{self._pick(['plain', 'linked']) if self._table.is_linked else 'plain'}.{self._table.name}"

    def other_table(self) -> str:
        tables = [table for table in self._world.tables if whole(table) and table.name != self._table.name]
        return self._pick([table.name for table in tables if not self._world.is_locked(table)])

    def new(self) -> str:
        return self._world.new_name()

    def new_table(self) -> str:
        if len(self._world.tables) >= MOST_TABLES:
            raise NotNow
        return self._world.new_name()

    def new_column(self) -> str:
        if len(self._table.columns) >= MOST_COLUMNS:
            raise NotNow
        return self._world.new_name()

    def column(self) -> str:
        return self._column(lambda column: True)

    def column_type(self) -> str:
        """The type of `column`, as MySQL wants it when a column is declared again."""
        column = self._find("column")
        declared = re.sub(r" (utf\w+|latin1|gbk|ascii)$", r" CHARACTER SET \1", column.type)
        return f"{declared} {'NULL' if column.is_nullable else 'NOT NULL'}"

    def column_value(self) -> str:
        return values.literal(self._find("column").type, self._random)

    def spare_column(self) -> str:
        """A column that the table can do without."""
        if len(self._table.plain_columns) < 3:
            raise NotNow
        return self.column()

    def number(self) -> str:
        return self._column(lambda column: values.is_integer(column.type))

    def text(self) -> str:
        return self._column(lambda column: values.is_text(column.type))

    def long_text(self) -> str:
        return self._column(lambda column: values.is_long_text(column.type))

    def enum(self) -> str:
        return self._column(lambda column: column.type.startswith("enum"))

    def labels(self) -> str:
        """The labels of `enum`."""
        return ",".join(re.findall(r"'[^']*'", self._find("enum").type))

    def reversed_labels(self) -> str:
        return ",".join(reversed(self._get("labels").split(",")))

    def label(self) -> str:
        return self._pick(self._get("labels").split(","))

    def required(self) -> str:
        return self._column(lambda column: not column.is_nullable)

    def generated(self) -> str:
        return self._pick([column.name for column in self._table.columns if column.is_generated])

    def columns(self) -> str:
        return ", ".join(column.name for column in self._table.writable_columns)

    def first_column(self) -> str:
        return self._table.columns[0].name

    def key(self) -> str:
        if not self._table.key:
            raise NotNow
        return ", ".join(self._table.key)

    def key_name(self) -> str:
        """The name of PostgreSQL's primary key constraint, and of its index."""
        table = self._world.engine.qualified(self._table.schema, self._table.name)
        query = f"SELECT conname FROM pg_constraint WHERE conrelid = '{table}'::regclass AND contype = 'p'"
        return self._pick(self._world.engine.admin(self._world.source).column(query))

    def type(self) -> str:
        return self._pick(self._world.engine.TYPES)

    def simple_type(self) -> str:
        return self._pick(["int", "varchar(40)", "decimal(8,2)", "date"])

    def simple_value(self) -> str:
        return values.literal(self._get("simple_type"), self._random)

    def partition(self) -> str:
        query = self._world.engine.PARTITIONS.format(schema=self._table.schema, name=self._table.name)
        return self._pick(self._world.engine.admin(self._world.source).column(query))

    def bounds(self) -> str:
        """The bounds of `partition` in PostgreSQL."""
        partition = self._get("partition")
        query = f"SELECT pg_get_expr(relpartbound, oid) FROM pg_class WHERE oid = '{partition}'::regclass"
        return self._pick(self._world.engine.admin(self._world.source).column(query))

    def digit(self) -> str:
        return str(self._random.randint(1, 9))

    def file(self) -> str:
        """A new file that the source's server can write and read."""
        return f"{self._world.source.folder}/{self._random.randbytes(8).hex()}.txt"

    def read_log(self) -> str:
        """A binary log before which the journals need none."""
        if self._world.oldest_needed_log is None:
            raise NotNow
        return self._world.oldest_needed_log


def perform(world: World, table: Table, step: str) -> None:
    if step == WRITES:
        world.forget_tables()
        # A refused write must not cut short the statements around it.
        for _ in range(2):
            with suppress(Refused, NotNow):
                Writer(world, world.find(table.schema, table.name)).write_anything()
    elif step.startswith("target:"):
        world.run_on_target(step.removeprefix("target:").strip())
    else:
        world.run(step)


def script(
    group: Group,
    name: str,
    suits: Callable[[Table], bool] | None,
    *steps: str,
    always: Sequence[str] = (),
    later: Sequence[str] = (),
    weight: float = 1,
) -> Kind:
    """An event that ends at its first refused step. One that suits None concerns the whole server.

    Unless the first step is refused, the steps of `always` follow at once, and those of `later` in the same
    round or one of the next. Each of those is tried, whatever became of the others.
    """

    def play(world: World, table: Table) -> None:
        blanks = Blanks(world, table)
        first, *rest = [blanks.fill(step) for step in steps]
        closing = [blanks.fill(step) for step in always]
        sequel = [blanks.fill(step) for step in later]

        def try_each(statements: list[str]) -> None:
            for statement in statements:
                with suppress(Refused):
                    perform(world, table, statement)

        perform(world, table, first)
        if sequel:
            world.later(lambda: try_each(sequel))
        try:
            for step in rest:
                perform(world, table, step)
        finally:
            try_each(closing)

    return Kind(name, group, suits or anywhere, play, weight, is_server_wide=suits is None)
