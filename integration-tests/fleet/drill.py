"""Takes the chain through a wave of faults, and checks each promise on the way."""

import time

import comparison
from chain import Chain
from client import Json
from comparison import Flow, all_flows
from effects import HEALTHY, OFFLINE, Effect, wrong_silence_alerts, wrong_site_alerts, wrong_states
from promises import Broken
from waves import Wave

# Each look at the status starts a process.
SECONDS_BETWEEN_STATUSES = 1.0


class Drill:
    def __init__(self, chain: Chain, is_impatient: bool) -> None:
        self._chain = chain
        # An impatient user starts a job after mending a site, and does not wait for the site's pause to end.
        self._is_impatient = is_impatient
        self._all_healthy = dict.fromkeys(all_flows(chain), HEALTHY)
        self._next_status = 0.0
        self.statuses: dict[Flow, Json] = {}
        # These describe the latest wave.
        self.effects = self._all_healthy
        self._first_alert = 0
        self._offline: set[str] = set()
        # This counts how often a healthy flow's new rows were seen to arrive while faults lasted.
        self.arrivals = 0

    def begin(self) -> None:
        # A restore must have rows to lose.
        self._chain.write()
        self._await_equal_rows(list(self._all_healthy))

    def run(self, wave: Wave) -> None:
        chain = self._chain
        troubles = [kind(chain, chain.sites[plan.name]) for kind, plan in wave]
        self.effects = dict(self._all_healthy)
        self._offline = set()
        for trouble in troubles:
            chain.note(f"{trouble.NAME} strikes {trouble.site.name}")
            trouble.strike()
            for job in trouble.EFFECTS.keys() & trouble.site.plan.jobs:
                self.effects[Flow(job, trouble.site.name)] = trouble.EFFECTS[job]
            if OFFLINE in trouble.EFFECTS.values():
                self._offline.add(trouble.site.name)

        self._await_states(self.effects)
        chain.wait_for("the alerts about the faults", lambda: self.wrong_alerts(is_mended=False))
        self._await_new_rows()
        self._stop_warehouse()
        self._kill_coordinator()
        self._await_new_rows()
        self._await_states(self.effects)

        statuses = self.statuses
        last = [trouble for trouble in troubles if trouble.IS_MENDED_LAST]
        first = [trouble for trouble in troubles if not trouble.IS_MENDED_LAST]
        for group, unmended in [(first, {trouble.site.name for trouble in last}), (last, set())]:
            for trouble in group:
                chain.note(f"{trouble.NAME} is mended at {trouble.site.name}")
                trouble.mend(statuses)
            chain.write()
            flows = [flow for flow in self._all_healthy if flow.site not in unmended]
            self._await_states(dict.fromkeys(flows, HEALTHY), is_mended=True)
            self._await_equal_rows(flows)
        chain.wait_for(
            "the alerts about the recoveries", lambda: self.wrong_alerts(True), keeps_writing=False
        )
        self._first_alert = len(chain.webhook.alerts)

    def finish(self) -> None:
        """Lets everything come to rest, and sees that no row and no alert has come late."""
        chain = self._chain

        def with_backlog() -> list[str]:
            self._read_statuses()
            return [f"{flow} has {status}" for flow, status in self.statuses.items() if status["backlog"] > 0]

        chain.wait_for("the backlogs to be empty", with_backlog, keeps_writing=False)
        chain.check_processes()
        chain.coordinator.kill()
        chain.check_no_panic()
        self.check_rows()
        if late := wrong_site_alerts(chain.webhook.alerts[self._first_alert :], self._all_healthy, True):
            raise Broken(late[0])

    def check_rows(self) -> None:
        if differences := comparison.differences(self._chain, self._all_healthy):
            raise Broken(differences[0])

    def wrong_alerts(self, is_mended: bool) -> list[str]:
        alerts = self._chain.webhook.alerts[self._first_alert :]
        about_sites = wrong_site_alerts(alerts, self.effects, is_mended)
        return about_sites + wrong_silence_alerts(alerts, self._offline, is_mended)

    def _read_statuses(self) -> None:
        if time.monotonic() >= self._next_status:
            answer = self._chain.client.attempt("status")
            if "error" in answer:
                raise Broken(f"`rowferry status` failed: {answer['error']}")
            self.statuses = {Flow(status["job"], status["agent"]): status for status in answer}
            self._next_status = time.monotonic() + SECONDS_BETWEEN_STATUSES

    def _await_states(self, effects: dict[Flow, Effect], is_mended: bool = False) -> None:
        """Waits until one answer of `status` shows every flow in its state."""
        started: set[str] = set()

        def wrong() -> list[str]:
            before = self.statuses
            self._read_statuses()
            if is_mended and self._is_impatient and self.statuses is not before:
                failing = {flow.job for flow in effects if self.statuses[flow]["state"] == "failing"}
                for job in failing - started:
                    # This is refused while the job has a run with central work left.
                    if "error" not in self._chain.client.attempt("start", job):
                        started.add(job)
            return wrong_states(self.statuses, effects)

        self._next_status = 0
        self._chain.wait_for("each site's state", wrong, keeps_writing=not is_mended)
        for flow, effect in effects.items():
            if not effect.rows_arrive:
                self._chain.note(f"{flow} has {self.statuses[flow]}")

    def _await_new_rows(self) -> None:
        """Waits until every flow that no fault stops has brought rows that are written from now on."""
        chain = self._chain
        chain.write()
        tick = chain.tick
        waiting = [flow for flow, effect in self.effects.items() if effect.rows_arrive]
        self.arrivals += len(waiting)

        def not_arrived() -> list[str]:
            waiting[:] = comparison.without_tick(chain, waiting, tick)
            return [f"{flow} has not brought tick {tick}" for flow in waiting]

        chain.wait_for("the healthy sites' new rows", not_arrived)

    def _await_equal_rows(self, flows: list[Flow]) -> None:
        chain = self._chain
        chain.wait_for("every row, once", lambda: comparison.differences(chain, flows), keeps_writing=False)

    def _stop_warehouse(self) -> None:
        """Crashes the warehouse, and starts it again when a run has failed for lack of it."""
        chain = self._chain
        chain.note("the warehouse crashes")
        alerts = chain.webhook.alerts
        earlier = len(alerts)
        chain.warehouse.disconnect()
        with chain.warehouse.server.stopped(crashes=True):
            chain.wait_until(
                "a failed run", lambda: any(new["event"] == "run_failed" for new in alerts[earlier:])
            )

    def _kill_coordinator(self) -> None:
        chain = self._chain
        chain.note("the coordinator is killed")
        chain.coordinator.kill()
        killed = time.time()
        chain.coordinator.start()
        chain.await_coordinator(since=killed)
