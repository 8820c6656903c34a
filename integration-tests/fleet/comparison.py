"""The oracle, which compares sources with targets. A *flow* is one job at one site."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from chain import Chain, Site
from engines import Row
from pipelines import TABLES
from promises import Broken


class Flow(NamedTuple):
    job: str
    site: str

    def __str__(self) -> str:
        return f"{self.job} at {self.site}"


def all_flows(chain: Chain) -> list[Flow]:
    return [Flow(job, site.name) for site in chain.sites.values() for job in site.plan.jobs]


class Targets:
    """The rows that the targets have now. Each table of the warehouse is read only once."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._by_table: dict[str, dict[str, list[Row]]] = {}

    def rows(self, table: str, site: Site) -> list[Row]:
        if table == "prices":
            return routed_rows(site)
        if table not in self._by_table:
            self._by_table[table] = self._read_warehouse(table)
        return self._by_table[table][site.name]

    def _read_warehouse(self, table: str) -> dict[str, list[Row]]:
        warehouse = self._chain.warehouse
        by_site: dict[str, list[Row]] = {name: [] for name in self._chain.sites}
        if warehouse.rows(f"SELECT tablename FROM pg_tables WHERE tablename = '{table}'"):
            for row in warehouse.rows(f"SELECT * FROM {table}"):
                site = row.pop("_agent", "nobody")
                if site not in by_site:
                    raise Broken(f"the warehouse's {table} has a row from {site}: {row}")
                by_site[site].append(row)
        return by_site


def routed_rows(site: Site) -> list[Row]:
    """Another site's row breaks a promise whenever it is seen, even if it would be deleted later."""
    rows = site.shop.rows("prices")
    for row in rows:
        if row["store"] != site.name:
            raise Broken(f"{site.name} has another site's row: {row}")
    return rows


def source_rows(chain: Chain, table: str, site: Site) -> list[Row]:
    if table == "prices":
        return chain.office.database.rows(f"SELECT * FROM prices WHERE store = '{site.name}'")
    if table == "deliveries":
        return site.exports.rows()
    return site.shop.rows(table)


def without_tick(chain: Chain, flows: Iterable[Flow], tick: int) -> list[Flow]:
    """Gives the flows with a target that has no row yet of this tick or a later one."""
    targets = Targets(chain)

    def has_arrived(table: str, site: str) -> bool:
        return any(int(row["tick"]) >= tick for row in targets.rows(table, chain.sites[site]))

    return [flow for flow in flows if not all(has_arrived(table, flow.site) for table in TABLES[flow.job])]


def differences(chain: Chain, flows: Iterable[Flow]) -> list[str]:
    """Describes each target that does not have exactly its source's rows, each once."""
    targets = Targets(chain)
    found = []
    for flow in flows:
        site = chain.sites[flow.site]
        for table in TABLES[flow.job]:
            wanted = count(source_rows(chain, table, site))
            present = count(targets.rows(table, site))
            for what, rows in [("lacks", wanted - present), ("should not have", present - wanted)]:
                if rows:
                    found.append(f"{flow}: {table} {what} {rows.total()} rows, such as {min(rows)}")
    return found


def count(rows: list[Row]) -> Counter[str]:
    return Counter(", ".join(f"{name}={value}" for name, value in sorted(row.items())) for row in rows)


def count_rows(chain: Chain) -> int:
    targets = Targets(chain)
    sites = chain.sites.values()
    return sum(
        len(targets.rows(table, site)) for site in sites for job in site.plan.jobs for table in TABLES[job]
    )
