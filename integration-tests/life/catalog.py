"""The tables as a server has them now. Events pick from these, so no model has to follow the DDL."""

from dataclasses import dataclass, field

from sessions import Session

# The source has three schemas: journals follow `shop`, cursors read `feed`, and no job looks at `attic`.
SHOP = "shop"
FEED = "feed"

# These tables refer to each other, and one target has the same foreign keys and unique constraints.
LINKED = ("customer", "orders", "line", "node")

# Writes find rows and keep constraints by these names, so no event drops or renames such a column.
# `pos` is unique, and a name that ends in `_id` refers to that table.
STRUCTURAL = {"id", "tenant", "code", "pos", "customer_id", "orders_id", "node_id", "changed_at"}


@dataclass(frozen=True)
class Column:
    name: str
    # As the server spells it, but with the labels of an enum, and the base type for a domain.
    type: str
    is_nullable: bool
    is_generated: bool
    is_key: bool


@dataclass
class Table:
    schema: str
    name: str
    is_logged: bool
    is_partitioned: bool
    columns: list[Column] = field(default_factory=list)

    @property
    def is_linked(self) -> bool:
        return self.schema == SHOP and self.name in LINKED

    @property
    def key(self) -> list[str]:
        return [column.name for column in self.columns if column.is_key]

    @property
    def writable_columns(self) -> list[Column]:
        return [column for column in self.columns if not column.is_generated]

    @property
    def plain_columns(self) -> list[Column]:
        """The columns that may take any value of their type."""
        return [column for column in self.writable_columns if column.name not in STRUCTURAL]

    def has(self, name: str) -> bool:
        return any(column.name == name for column in self.columns)


def read_tables(session: Session, query: str) -> list[Table]:
    """The query gives a row for each column, and 1 or 0 for what is so or not."""
    tables: dict[tuple[str, str], Table] = {}
    for schema, name, logged, partitioned, column, kind, nullable, generated, key in session.texts(query):
        table = tables.setdefault((schema, name), Table(schema, name, logged == "1", partitioned == "1"))
        table.columns.append(Column(column, kind, nullable == "1", generated == "1", key == "1"))
    return [tables[name] for name in sorted(tables)]
