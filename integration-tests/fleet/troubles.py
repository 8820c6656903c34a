"""The ways in which one site fails, and how its user mends each."""

import shlex
import signal
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace

from chain import CITY_AS_BEFORE, Chain, Site, SitePlan
from client import Json
from comparison import Flow
from effects import HEALTHY, INTERRUPTED, OFFLINE, Alerts, Effect, failing, stopped
from pipelines import FAN_OUT_BACKLOG, TABLES
from promises import Broken
from shops import BAD_CENTS

DATABASE_JOBS = ["changes", "sales", "stock", "prices"]


class Trouble(ABC):
    """A class is a kind of fault, and an instance is that fault at one site."""

    NAME: str
    # These are the jobs that the fault concerns. The site's other jobs must go on.
    EFFECTS: dict[str, Effect]
    NEEDS_SERVER = False
    # Release 0.1.0 lacks something that an agent needs for this.
    NEEDS_NEW_AGENT = False
    IS_IN_SHORT = True
    # Faults that leave their mark on the same thing cannot strike one site, not even in different waves.
    MARKS: frozenset[str] = frozenset()
    # Its mending reads other sites' rows again, which would hide any that they had lost.
    IS_MENDED_LAST = False

    def __init__(self, chain: Chain, site: Site) -> None:
        self.chain = chain
        self.site = site

    @classmethod
    def is_harmless(cls) -> bool:
        return all(effect.rows_arrive for effect in cls.EFFECTS.values())

    @classmethod
    def prepare(cls, plan: SitePlan) -> None:
        """Asks for what the site must be built with. Most faults need nothing."""
        return None

    @abstractmethod
    def strike(self) -> None: ...

    def mend(self, statuses: dict[Flow, Json]) -> None:
        """A harmless fault needs no mending."""
        return None

    def follow_resets(self, statuses: dict[Flow, Json]) -> None:
        """Runs the command that `status` gives for each job that this fault has stopped."""
        for job in self.EFFECTS:
            status = statuses.get(Flow(job, self.site.name))
            if status is None or status["state"] != "stopped":
                continue
            if "command" not in status["error"]:
                raise Broken(f"{job} at {self.site.name} is stopped, and no command is given: {status}")
            if job == "sales":
                self.remove_inserted_rows(job)
            self.chain.client.call(*shlex.split(status["error"]["command"])[1:])

    def remove_inserted_rows(self, table: str) -> None:
        """A reset warns that an `insert` load would add them again."""
        self.chain.warehouse.run(f"DELETE FROM {table} WHERE _agent = '{self.site.name}'")


def keep_transactions_apart(plan: SitePlan) -> None:
    """A PostgreSQL snapshot waits for all open transactions of its server, also for another site's."""
    plan.has_own_server |= plan.engine == "postgres"


class StoppedDatabase(Trouble):
    NAME = "stopped-database"
    EFFECTS = dict.fromkeys(DATABASE_JOBS, failing("unreachable", "commit_unknown"))
    NEEDS_SERVER = True

    @classmethod
    def prepare(cls, plan: SitePlan) -> None:
        plan.has_own_server = True

    def strike(self) -> None:
        self.site.shop.is_open = False
        self.site.database.disconnect()
        self._outage = ExitStack()
        self._outage.enter_context(self.site.server_database.server.stopped(crashes=True))

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self._outage.close()
        self.site.shop.is_open = True


class WrongPassword(Trouble):
    NAME = "wrong-password"
    EFFECTS = dict.fromkeys(DATABASE_JOBS, failing("auth_failed"))
    NEEDS_SERVER = True
    MARKS = frozenset(["password"])

    def strike(self) -> None:
        self.site.server_database.change_password("second")

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.site.reload_connections()


class HungDatabase(Trouble):
    """The database accepts connections, and never answers."""

    NAME = "hung-database"
    # A step that was connected waits, and one that was not may give up.
    EFFECTS = dict.fromkeys(DATABASE_JOBS, Effect(("late", "failing"), alerts=Alerts.MAYBE))
    NEEDS_SERVER = True

    @classmethod
    def prepare(cls, plan: SitePlan) -> None:
        plan.has_relay = True
        keep_transactions_apart(plan)

    def strike(self) -> None:
        self._is_mended = threading.Event()
        self._trap = self.site.relay.trap(lambda *_: self._delay())

    def _delay(self) -> None:
        self._is_mended.wait()

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self._trap.release()
        self._is_mended.set()


class SlowDatabase(HungDatabase):
    NAME = "slow-database"
    EFFECTS = dict.fromkeys(DATABASE_JOBS, HEALTHY)
    IS_IN_SHORT = False

    def _delay(self) -> None:
        time.sleep(0.02)


class FrozenAgent(Trouble):
    NAME = "frozen-agent"
    # The coordinator takes the agent for offline only when its keep-alives have failed.
    EFFECTS = dict.fromkeys(TABLES, Effect(("late", "offline")))
    # A frozen load would keep an SQLite file locked against the shop.
    NEEDS_SERVER = True
    IS_IN_SHORT = False

    @classmethod
    def prepare(cls, plan: SitePlan) -> None:
        keep_transactions_apart(plan)

    def strike(self) -> None:
        self.site.agent.signal(signal.SIGSTOP)

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.site.agent.signal(signal.SIGCONT)


class DarkSite(Trouble):
    NAME = "dark"
    EFFECTS = dict.fromkeys(TABLES, OFFLINE) | {"prices": replace(OFFLINE, least_backlog=FAN_OUT_BACKLOG + 1)}

    def strike(self) -> None:
        self.site.agent.kill()

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.site.agent.start()


class KilledAgent(Trouble):
    NAME = "killed-agent"
    EFFECTS = dict.fromkeys(TABLES, HEALTHY)

    def strike(self) -> None:
        self.site.agent.kill()
        self.site.agent.start()


class RestoredDatabase(Trouble):
    """The site goes back to its first rows, and then gives the lost rows' ids to new ones."""

    NAME = "restored"
    EFFECTS = {
        "changes": stopped("refused"),
        "sales": stopped("refused"),
        "prices": stopped("ledger_mismatch"),
        "stock": INTERRUPTED,
    }
    NEEDS_NEW_AGENT = True
    MARKS = frozenset(["password", "points", "types", "city"])
    IS_MENDED_LAST = True

    @classmethod
    def prepare(cls, plan: SitePlan) -> None:
        plan.has_own_server = True
        plan.has_backup = True

    def strike(self) -> None:
        self.site.database.restore()
        self.site.shop.last_id = max(int(row["id"]) for row in self.site.shop.rows("sales"))

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.follow_resets(statuses)


class MissingTable(Trouble):
    """A table has another name for a while, under which the shop goes on writing to it."""

    NAME = "missing-table"
    TABLE = "stock"
    EFFECTS = {"stock": failing("not_found")}

    def strike(self) -> None:
        self._rename(f"{self.TABLE}_aside")

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self._rename(self.TABLE)

    def _rename(self, name: str) -> None:
        self.site.database.run(f"ALTER TABLE {self.site.shop.names[self.TABLE]} RENAME TO {name}")
        self.site.shop.names[self.TABLE] = name


class MissingCursorTable(MissingTable):
    NAME = "missing-cursor-table"
    TABLE = "sales"
    EFFECTS = {"sales": failing("not_found")}
    IS_IN_SHORT = False


class MissingJournalTable(MissingTable):
    NAME = "missing-journal-table"
    TABLE = "orders"
    EFFECTS = {"changes": Effect(("failing", "stopped"), alerts=Alerts.ONCE)}
    NEEDS_SERVER = True
    NEEDS_NEW_AGENT = True
    IS_IN_SHORT = False

    def mend(self, statuses: dict[Flow, Json]) -> None:
        super().mend(statuses)
        self.follow_resets(statuses)


class BadValue(Trouble):
    """A sale breaks a rule of the warehouse. Rows in a backlog never change, so the rule has to go."""

    NAME = "bad-value"
    EFFECTS = {"sales": failing("bad_value", least_backlog=1)}

    def strike(self) -> None:
        self.chain.warehouse.run(
            f"ALTER TABLE sales ADD CONSTRAINT rule CHECK (cents <> {BAD_CENTS}) NOT VALID"
        )
        self.site.shop.next_sale_is_bad = True

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.chain.warehouse.run("ALTER TABLE sales DROP CONSTRAINT rule")


class BadFile(Trouble):
    """A file has text where the warehouse has a number. The user corrects it, and has the site read again."""

    NAME = "bad-file"
    EFFECTS = {"deliveries": failing("bad_value", least_backlog=1)}

    def strike(self) -> None:
        self.site.exports.next_row_is_bad = True

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.site.exports.correct()
        self.remove_inserted_rows("deliveries")
        self.chain.client.call("reset", "deliveries", "read", "--agent", self.site.name)


class AddedColumn(Trouble):
    NAME = "added-column"
    EFFECTS = {"changes": HEALTHY, "sales": HEALTHY}
    NEEDS_SERVER = True
    NEEDS_NEW_AGENT = True
    MARKS = frozenset(["points"])

    def strike(self) -> None:
        for table in ["customers", "sales"]:
            self.site.database.run(f"ALTER TABLE {table} ADD COLUMN points integer")
        self.site.shop.has_points = True


class WidenedColumn(Trouble):
    NAME = "widened-column"
    EFFECTS = {"changes": HEALTHY}
    NEEDS_SERVER = True
    NEEDS_NEW_AGENT = True
    MARKS = frozenset(["types"])

    def strike(self) -> None:
        database = self.site.server_database
        database.change_type("customers", "visits", "bigint")
        database.change_type("customers", self.site.shop.city, "varchar(100)")
        self.site.shop.has_wide_values = True


class RenamedColumn(Trouble):
    """The warehouse insists on a city, so the site's rows wait until an override renames them."""

    NAME = "renamed-column"
    EFFECTS = {"changes": failing("bad_value", "schema_mismatch", least_backlog=1)}
    NEEDS_SERVER = True
    NEEDS_NEW_AGENT = True
    MARKS = frozenset(["city"])

    def strike(self) -> None:
        self.site.database.run("ALTER TABLE customers RENAME COLUMN city TO town")
        self.site.shop.city = "town"

    def mend(self, statuses: dict[Flow, Json]) -> None:
        self.chain.overrides[self.site.name] = CITY_AS_BEFORE
        self.chain.apply("changes")


class PlannedRename(RenamedColumn):
    """The job has the override before the site is upgraded."""

    NAME = "planned-rename"
    EFFECTS = {"changes": HEALTHY}
    IS_IN_SHORT = False

    @classmethod
    def prepare(cls, plan: SitePlan) -> None:
        plan.has_override = True

    def mend(self, statuses: dict[Flow, Json]) -> None:
        return None


# The kinds that are hardest to find a site for come first.
KINDS: list[type[Trouble]] = [
    StoppedDatabase,
    WrongPassword,
    HungDatabase,
    FrozenAgent,
    RenamedColumn,
    MissingJournalTable,
    RestoredDatabase,
    DarkSite,
    BadValue,
    BadFile,
    MissingTable,
    MissingCursorTable,
    AddedColumn,
    WidenedColumn,
    PlannedRename,
    SlowDatabase,
    KilledAgent,
]
