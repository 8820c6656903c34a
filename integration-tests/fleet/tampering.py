"""Proof that the checks can fail: each of these misdeeds must be noticed. Nothing runs any more."""

from functools import partial

import comparison
from chain import Chain
from client import Json
from comparison import Flow
from drill import Drill
from effects import OFFLINE, Alerts, Effect, wrong_site_alerts, wrong_states
from engines import Database
from selfcheck import must_notice


def tamper_with_rows(chain: Chain, drill: Drill) -> int:
    site, other = list(chain.sites.values())[:2]
    of_site = f"_agent = '{site.name}'"
    in_warehouse = [
        (
            f"INSERT INTO sales SELECT * FROM sales WHERE {of_site} AND id = 1",
            f"DELETE FROM sales WHERE ctid = (SELECT min(ctid) FROM sales WHERE {of_site} AND id = 1)",
        ),
        (
            f"CREATE TABLE aside AS SELECT * FROM deliveries WHERE {of_site} AND id = 1;"
            f"DELETE FROM deliveries WHERE {of_site} AND id = 1",
            "INSERT INTO deliveries SELECT * FROM aside; DROP TABLE aside",
        ),
        ("UPDATE orders SET cents = cents + 1", "UPDATE orders SET cents = cents - 1"),
        (
            f"INSERT INTO stock (_agent, id, tick) VALUES ('{site.name}', 0, 0)",
            "DELETE FROM stock WHERE id = 0",
        ),
    ]
    at_site = [
        (f"INSERT INTO prices VALUES (0, 0, '{other.name}', 0)", "DELETE FROM prices WHERE id = 0"),
        ("UPDATE prices SET cents = cents + 1", "UPDATE prices SET cents = cents - 1"),
    ]
    places: list[tuple[Database, list[tuple[str, str]]]] = [
        (chain.warehouse, in_warehouse),
        (site.database, at_site),
    ]
    for database, misdeeds in places:
        for do, undo in misdeeds:
            must_notice(do, drill.check_rows, partial(database.run, do), partial(database.run, undo))
    return len(in_warehouse) + len(at_site)


def forge_reports(chain: Chain, drill: Drill) -> int:
    flow = Flow("sales", next(iter(chain.sites)))
    told_once = {flow: Effect(("failing",), alerts=Alerts.ONCE)}
    failed: Json = {"event": "site_failed", "job": flow.job, "agent": flow.site, "text": "forged"}
    recovered = failed | {"event": "site_recovered"}
    chain.write()
    complaints = {
        "rows that never arrive": comparison.without_tick(chain, [flow], chain.tick),
        "a wrong state": wrong_states(drill.statuses, {flow: OFFLINE}),
        "a failure that is told twice": wrong_site_alerts([failed, failed, recovered], told_once, True),
        "a recovery that is not told": wrong_site_alerts([failed], told_once, True),
        "an alert about an offline site": wrong_site_alerts([failed, recovered], {flow: OFFLINE}, True),
    }
    for what, complaint in complaints.items():
        if not complaint:
            raise AssertionError(f"the campaign's own check has missed this: {what}")
    return len(complaints)


def run(chain: Chain, drill: Drill) -> int:
    """Gives the number of misdeeds."""
    return tamper_with_rows(chain, drill) + forge_reports(chain, drill)
