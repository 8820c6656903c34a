"""One stretch of a database's life, from new tables on. Each of its rounds has events and then runs."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from advice import Adviser
from catalog import FEED, SHOP, Table
from common_events import commit_all
from findings import Fault, Finding
from flows import Job, Outcome, Stop
from oracle import Oracle
from report import Report
from sessions import Refused
from templates import anywhere, fed
from world import Event, Group, Kind, NotNow, World
from writes import Writer

# One piece of advice may uncover the next problem, but a user does not go on for ever.
MOST_RUNS = 10
# How often one message may come back after its advice has been followed.
MOST_REPEATS = 2
# After this long, open transactions end even if no session of rowferry's is seen to wait for a lock.
PATIENCE_SECONDS = 10
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Style:
    """What a round is made of."""

    weight: float
    schemas: tuple[str, ...]
    events: int
    groups: dict[Group, float]


MIXED = {
    Group.WRITE: 58,
    Group.TRANSACTION: 3,
    Group.SCHEMA: 24,
    Group.SETTING: 7,
    Group.MAINTENANCE: 7,
    Group.ACCIDENT: 0.6,
}
MAINTENANCE_ALONE = Style(1.2, (SHOP, FEED), 10, {Group.MAINTENANCE: 1})
STYLES = [
    Style(5, (SHOP,), 22, MIXED),
    # A table that is read again hides mistakes in following its log, so some rounds give no reason for that.
    Style(1.8, (SHOP,), 26, {Group.WRITE: 90, Group.TRANSACTION: 4, Group.MAINTENANCE: 6}),
    Style(2.5, (FEED,), 12, MIXED | {Group.TRANSACTION: 18, Group.SCHEMA: 9, Group.SETTING: 4}),
    MAINTENANCE_ALONE,
]
# The share of rounds in which the last few events happen while a job is running.
BUSY_SHARE = 0.12
BUSY_EVENTS = 8

# What the campaign does besides its events is recorded under this kind.
UPKEEP = Kind("runs", Group.WRITE, anywhere, lambda world, table: None)


class Era:
    def __init__(self, world: World, kinds: list[Kind], jobs: list[Job], report: Report) -> None:
        self._world = world
        self._random = world.random
        self._kinds = kinds
        self._jobs = jobs
        self._report = report
        self._oracle = Oracle(world)
        self._times: Counter[str] = Counter()
        # Every target was equal to its source before the event with this index.
        self.round_start = 0
        self._style = STYLES[0]
        self._events_during_run = 0
        self._has_source_changed = False
        self._next_poll = 0.0

    @property
    def played(self) -> int:
        return self._times.total()

    def play(self, events: int) -> None:
        self._fill_tables()
        for job in self._jobs:
            self._settle(job, [])
        flows = [flow for job in self._jobs for flow in job.flows]
        self._report.tamperings += self._oracle.check_itself(flows)
        while self.played < events:
            self._play_round(events - self.played)

    def _fill_tables(self) -> None:
        world = self._world
        self._begin_upkeep()
        parents_first = sorted(
            world.tables, key=lambda table: {"customer": 0, "orders": 1}.get(table.name, 2)
        )
        for table in parents_first:
            for _ in range(4):
                writer = Writer(world, table)
                with suppress(Refused):
                    if fed(table):
                        writer.append()
                    else:
                        writer.insert()

    def _begin_upkeep(self) -> None:
        if not self._world.events or self._world.events[-1].kind is not UPKEEP:
            self._world.events.append(Event(UPKEEP, self._world.tables[0]))

    def _play_round(self, most_events: int) -> None:
        world = self._world
        world.round += 1
        self.round_start = len(world.events)
        [self._style] = self._random.choices(STYLES, [style.weight for style in STYLES])
        if self._style is MAINTENANCE_ALONE and world.transactions:
            self._style = STYLES[0]
        is_maintenance = self._style is MAINTENANCE_ALONE

        count = min(self._style.events, most_events)
        if not is_maintenance and self._random.random() < BUSY_SHARE:
            self._events_during_run = min(BUSY_EVENTS, count // 2)
        for _ in range(count - self._events_during_run):
            if not is_maintenance and self._random.random() < 0.15:
                self._play_sequels()
            self._play_event(is_running=False)
        if not is_maintenance:
            self._play_sequels()

        self._report.rounds += 1
        if is_maintenance:
            self._report.maintenance_rounds += 1
            self._report.maintenance_events += count
        events = world.events[self.round_start :]
        schemas = {event.table.schema for event in events} | set(self._style.schemas)
        # The job of the round's own schema goes first, so that the other sees the events during its run.
        jobs = sorted(self._jobs, key=lambda job: job.schema not in self._style.schemas)
        stops: list[Stop] = []
        try:
            for job in jobs:
                if job.schema in schemas or any(event.kind.is_server_wide for event in events):
                    self._settle(job, stops)
        finally:
            self._events_during_run = 0
            self._report.count_stops(stops, world.events[self.round_start :])

    def _play_event(self, is_running: bool) -> None:
        """Tries events until the server has accepted one."""
        world = self._world
        while True:
            [group] = self._random.choices(list(self._style.groups), list(self._style.groups.values()))
            tables = [table for table in world.tables if table.schema in self._style.schemas]
            # Rows can be added to a cursor's table beside an open transaction, which is the point of those.
            is_append = group in (Group.WRITE, Group.TRANSACTION)
            tables = [table for table in tables if not world.is_locked(table) or (is_append and fed(table))]
            kinds = [kind for kind in self._kinds if kind.group == group and any(map(kind.suits, tables))]
            if is_running:
                kinds = [kind for kind in kinds if not kind.is_server_wide]
            if not kinds:
                continue
            [kind] = self._random.choices(kinds, [self._chance(kind) for kind in kinds])
            table = self._random.choice([table for table in tables if kind.suits(table)])
            if self._attempt(kind, table, partial(kind.play, world, table)):
                return

    def _chance(self, kind: Kind) -> float:
        """A kind grows less likely each time that it is played, so that an era sees most kinds."""
        return kind.weight / (1 + 3 * self._times[kind.name] / kind.weight)

    def _play_sequels(self) -> None:
        world = self._world
        for sequel in list(world.sequels):
            is_blocked = sequel.kind.group != Group.TRANSACTION and world.is_locked(sequel.table)
            if sequel.due_round <= world.round and not is_blocked:
                world.sequels.remove(sequel)
                self._attempt(sequel.kind, sequel.table, sequel.play)

    def _attempt(self, kind: Kind, table: Table, play: Callable[[], None]) -> bool:
        world = self._world
        event = Event(kind, table)
        world.events.append(event)
        try:
            play()
        except (Refused, NotNow):
            world.session().run("ROLLBACK")
            if event.lines:
                event.lines.append("ROLLBACK;")
                self._report.refused[kind.name] += 1
            else:
                world.events.pop()
            return False
        finally:
            if kind.group != Group.WRITE:
                world.forget_tables()
        self._report.played[kind.name] += 1
        self._times[kind.name] += 1
        return True

    def _meanwhile(self, seconds: float) -> None:
        """Keeps the application going while rowferry runs."""
        world = self._world
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + POLL_SECONDS
        if self._events_during_run:
            self._play_event_during_run()
        elif world.transactions:
            # A snapshot has to wait for transactions that began before it, and real ones do end.
            if seconds > PATIENCE_SECONDS or world.engine.admin(world.source).rows(world.engine.WAITING):
                world.record("-- rowferry waits, and the open transactions commit")
                commit_all(world)
                self._has_source_changed = True

    def _play_event_during_run(self) -> None:
        self._events_during_run -= 1
        self._has_source_changed = True
        self._play_event(is_running=True)
        self._begin_upkeep()

    def _run(self, job: Job) -> Outcome:
        world = self._world
        self._begin_upkeep()
        self._has_source_changed = False
        world.record(f"-- rowferry run {job.file}")
        for flow in job.flows:
            flow.left_out -= {table.name for table in world.tables}
        current_log = world.engine.current_log(world.source)
        started = time.monotonic()
        outcome = job.run(self._meanwhile)
        self._report.runs += 1
        self._report.run_seconds += time.monotonic() - started
        while self._events_during_run:
            self._play_event_during_run()
        for line in [
            *dict.fromkeys(outcome.notes),
            *(f"{stop.code}: {stop.message}" for stop in outcome.stops),
        ]:
            world.record(f"--   {line}")
        if job.schema == SHOP and not outcome.stops:
            world.oldest_needed_log = current_log
        return outcome

    def _settle(self, job: Job, stops: list[Stop]) -> None:
        """Runs a job and follows its advice until it has succeeded. Adds each of its stops to the list."""
        is_maintenance = self._style is MAINTENANCE_ALONE
        for _ in range(MOST_RUNS):
            outcome = self._run(job)
            stops += outcome.stops
            self._report.count_notes(outcome.notes, is_maintenance)
            self._oracle.hear(outcome.notes)
            # A run answers only for what was committed before it began.
            if not self._has_source_changed:
                self._judge(outcome)
                if not outcome.stops:
                    return
            for stop in outcome.stops:
                if stop.code == "internal":
                    raise Finding(Fault.CRASH, stop.message)
                if is_maintenance:
                    self._report.maintenance_stops += 1
                    raise Finding(Fault.STOP_AFTER_MAINTENANCE, stop.message)
                if stops.count(stop) > MOST_REPEATS + 1:
                    raise Finding(Fault.BAD_ADVICE, stop.message)
            # Advice about a moving source may be out of date, so the next run has the last word.
            if not self._has_source_changed:
                self._follow(job, outcome.stops)
        raise Finding(Fault.BAD_ADVICE, f"the job has not succeeded in {MOST_RUNS} runs")

    def _follow(self, job: Job, stops: list[Stop]) -> None:
        for stop in {stop.message: stop for stop in stops}.values():
            Adviser(self._world, job, stop, self._meanwhile).follow()
        self._world.forget_tables()

    def _judge(self, outcome: Outcome) -> None:
        world = self._world
        if differences := self._oracle.differences(outcome.succeeded):
            raise Finding(Fault.SILENT_DIFFERENCE, "\n    ".join(differences))
        if not outcome.stops and (refusal := world.engine.try_writes(world.source, world.tables)):
            raise Finding(Fault.SOURCE_HARMED, refusal.message)
