"""One job's life: its runs with their faults, the verdict on each, and an operator who does as told."""

import json
from contextlib import ExitStack
from random import Random

import leftovers
from client import Json, state
from ends import ServerTable, Source, open_target
from faults import Evidence
from flight import Flight, KeptCopy
from jobs import Job, Limits
from kinds import Backup
from lab import Lab
from leftovers import NOTHING, Allowance
from model import Model, difference, loaded
from moments import Moment
from plans import Injection
from promises import Broken, expect
from tally import Tally

# The campaign has lifted the cause of these, as their messages ask.
LIFTED = ("storage", "agent_offline", "timeout")
# A restored journal needs the most: the ledger's row, a reset, and the row again.
MOST_REMEDIES = 5


def errors(receipt: Json) -> list[Json]:
    return [step["error"] for step in receipt["steps"] if step["state"] != "succeeded" and step["error"]]


def check_receipt(receipt: Json, allowed: set[str]) -> None:
    for step in receipt["steps"]:
        if step["state"] == "succeeded" and step["kind"] != "map":
            if step["read"] != step["written"] + step["skipped"] + step["rejected"]:
                raise Broken(f"the receipt does not add up: {step}")
    if receipt["state"] != "succeeded" and not errors(receipt):
        raise Broken(f"the run is {receipt['state']}, and does not say why")
    for error in errors(receipt):
        if error["code"] not in allowed:
            raise Broken(f"the run has stopped, which its faults do not call for: {error}")


def is_sent_again(receipt: Json) -> bool:
    """Whether a diff says that it has sent its table whole, although it had a position."""
    return any("all rows are sent again" in note for step in receipt["steps"] for note in step["notes"])


class Trial:
    def __init__(self, lab: Lab, job: Job, seed: str, tally: Tally) -> None:
        lab.note(f"--- {job}")
        self._lab, self._job, self._tally, self._chance = lab, job, tally, Random(f"{seed} faults")
        self._model = Model(job, Random(f"{seed} rows"))
        self.source, self.target = Source(lab, job), open_target(lab, job)
        # Those of the job as the coordinator has it.
        self._limits: Limits | None = None
        # Whether the model has the rows that the latest run has read.
        self._has_read = False
        # A run that has stopped, and whose rows are left to the next.
        self._stopped: Json | None = None
        self._allowed: set[str] = set()
        # The runs whose load the agent has not finished.
        self._abandoned: set[str] = set()
        # A diff's kept copies, as runs that went well have left them.
        self._copies: list[KeptCopy] = []
        # A fault has struck the kept copy since the last read.
        self._is_copy_lost = False
        # The coordinator was restored, to a position whose copy the agent may have released.
        self._is_copy_in_doubt = False
        # The agent was not there to release its old copy, which then stays until the next run.
        self._may_have_old_copy = False

    def run(self, injections: list[Injection]) -> None:
        """Changes the source, runs the job under these faults, and brings it back to health."""
        backup = injections[-1].kind.backup if injections else None
        if backup or any(kind.counts_bytes for kind, _ in injections):
            self._settle()
        if injections and injections[0].moment == Moment.IDLE:
            self._make_copies(injections[0].kind.needs_copies)
        self._apply(next((kind.limits for kind, _ in injections if kind.limits), Limits()))
        position = self._model.position
        if backup == Backup.OLDER:
            self._lab.back_up()
            for _ in range(self._chance.choice([0, 1, 1, 2])):
                self.run([])
        self._change_source()
        self._allowed = {code for kind, _ in injections for code in kind.stops}
        with ExitStack() as ending:
            flight = Flight(self._lab, self._job, self._chance, ending)
            injected = self._inject(flight, injections)
            is_restored = backup is not None and injections[-1] in injected
            if is_restored and backup == Backup.OLDER:
                self._abandoned.add(flight.run)
                receipt = self._go_on_without(injections[-1].moment, position)
            else:
                receipt = self._judge(flight.receipt())
                if flight.is_overtaken:
                    self._abandoned.add(flight.run)
                    self._may_have_old_copy = True
                if is_restored and receipt["state"] == "succeeded":
                    receipt = self._rewind(flight, position)
            hits = [injection for injection, evidence in injected.items() if evidence()]
            self._stopped = receipt
            if is_restored or not self._may_be_left(receipt) or self._chance.random() < 0.5:
                self._settle()
        self._tally.count(self._job, injections, hits, [error["code"] for error in errors(receipt)])

    def finish(self) -> None:
        self._settle()
        self._lab.await_online()
        self._lab.client.call("jobs", "delete", self._job.name)
        leftovers.check(self._lab, self.source, self.target, NOTHING)
        self._lab.check_no_panic()
        self.source.drop()
        self.target.drop()

    def check_target(self) -> None:
        if differs := difference(self._model.target, self.target.rows()):
            raise Broken(f"the target is not what a clean run gives: {differs}")

    def _apply(self, limits: Limits) -> None:
        if limits != self._limits:
            file = self._lab.logs / "job.yaml"
            file.write_text(json.dumps(self._job.document(limits), indent=2))
            self._lab.await_online()
            self._lab.client.call("apply", file)
            self._limits = limits

    def _make_copies(self, count: int) -> None:
        """Runs a diff without faults until it has had this many kept copies, and has only the last."""
        self._settle()
        while len(self._copies) < count or self._lab.site.files("diff") != [self._copies[-1].path]:
            self.run([])

    def _change_source(self) -> None:
        self.source.commit(self._model.write())

    def _start(self) -> str:
        self._model.begin_run()
        self._has_read = False
        self._may_have_old_copy = False
        return str(self._lab.client.call("start", self._job.name)["run"])

    def _inject(self, flight: Flight, injections: list[Injection]) -> dict[Injection, Evidence]:
        injected = {}
        if injections and injections[0].moment == Moment.IDLE:
            first, *injections = injections
            self._lab.note(str(first))
            flight.copies = self._copies
            injected[first] = first.kind.inject(flight, first.moment, flight.arm(first.moment))
            self._is_copy_lost = True
        gates = [flight.arm(moment) for _, moment in injections[:1]]
        flight.follow(self._start())
        for index, injection in enumerate(injections):
            kind, moment = injection
            is_held = flight.reaches(moment, gates[index])
            # Before the fault, which may let another attempt run ahead.
            gates += [flight.arm(following) for _, following in injections[index + 1 : index + 2]]
            self._lab.note(str(injection) if is_held else f"missed: {injection}")
            if is_held:
                injected[injection] = kind.inject(flight, moment, gates[index])
            gates[index].release()
        return injected

    def _await(self, run: str) -> Json:
        with ExitStack() as ending:
            flight = Flight(self._lab, self._job, self._chance, ending)
            flight.follow(run)
            return self._judge(flight.receipt())

    def _judge(self, receipt: Json) -> Json:
        model = self._model
        self._lab.note(json.dumps(receipt))
        if receipt["state"] == "succeeded":
            self._abandoned.discard(receipt["run"])
        else:
            self._abandoned.add(receipt["run"])
            self._may_have_old_copy |= any(error["code"] in LIFTED for error in errors(receipt))
        if state(receipt, "read") == "succeeded" and not self._has_read:
            self._judge_copy(is_sent_again(receipt))
            model.read()
            self._has_read = True
        if state(receipt, "write") == "succeeded":
            while model.due:
                model.load()
            self.check_target()
        else:
            self._check_untouched(is_in_doubt=state(receipt, "write") == "unknown")
        check_receipt(receipt, self._allowed)
        return receipt

    def _judge_copy(self, is_whole: bool) -> None:
        """A diff must send its table whole if its kept copy was lost, and must not do so without a cause."""
        is_lost = self._is_copy_lost and self._model.position is not None
        if is_lost and not is_whole:
            raise Broken("the kept copy was lost, and the receipt does not say that all rows are sent again")
        if is_whole and not (is_lost or self._is_copy_in_doubt):
            raise Broken("all rows are sent again, although nothing has happened to the kept copy")
        if is_whole:
            self._model.position = None
        self._is_copy_lost = self._is_copy_in_doubt = False

    def _check_untouched(self, is_in_doubt: bool) -> None:
        """Batches of the backlog commit one by one, so a run that has stopped may have taken some."""
        model, found = self._model, self.target.rows()
        while differs := difference(model.target, found):
            if is_in_doubt and model.due:
                if not difference(loaded(self._job, model.target, model.due[0]), found):
                    return
            if len(model.due) <= self._has_read:
                raise Broken(f"a run that has stopped has changed its target: {differs}")
            model.load()

    def _go_on_without(self, moment: Moment, position: int | None) -> Json:
        """The restored coordinator knows nothing of the run, which may have committed all the same."""
        self._lab.await_online()
        if isinstance(self.target, ServerTable):
            server = self.target.server
            expect(
                "the forgotten load to end",
                lambda: not server.relay.wires() and not server.sql(server.TRANSIENT),
            )
        if moment in (Moment.COMMITTING, Moment.COMMITTED):
            if difference(self._model.target, self.target.rows()):
                if self._is_copy_lost:
                    self._model.position = None
                self._model.read()
                self._model.load()
        self.check_target()
        self._model.position = position
        self._is_copy_in_doubt = True
        return self._await(self._start())

    def _rewind(self, flight: Flight, position: int | None) -> Json:
        """The restored coordinator takes up a run that has committed, and the source has moved on."""
        self._change_source()
        self._lab.restore()
        if not flight.backup_has_rows:
            self._model.position, self._has_read = position, False
            self._is_copy_in_doubt = True
        self._lab.await_online()
        receipt = self._await(flight.run)
        return self._await(self._start()) if receipt["state"] == "succeeded" else receipt

    @staticmethod
    def _may_be_left(receipt: Json) -> bool:
        return receipt["state"] != "succeeded" and all(error["code"] in LIFTED for error in errors(receipt))

    def _settle(self) -> None:
        receipt, self._stopped = self._stopped, None
        if receipt is None:
            return
        remedies = 0
        while receipt["state"] != "succeeded":
            if (remedies := remedies + 1) > MOST_REMEDIES:
                raise Broken(f"doing what the message says does not help: {errors(receipt)}")
            self._lab.await_online()
            receipt = self._await(self._remedy(receipt, is_first=remedies == 1))
        copies = 0
        if self._job.mode == "diff":
            copies = 2 if self._may_have_old_copy else 1
        allowed = Allowance(has_job=True, copies=copies, abandoned_runs=self._abandoned)
        leftovers.check(self._lab, self.source, self.target, allowed)
        leftovers.check_downloads_expire(self._lab)
        if self._job.mode == "diff":
            self._check_diff()

    def _check_diff(self) -> None:
        """Whichever copies a diff has compared with, `apply` must have ended with the source's rows."""
        if self._job.load == "apply":
            if differs := difference(loaded(self._job, [], self._model.whole_source()), self.target.rows()):
                raise Broken(f"the target is not a copy of the source: {differs}")
        match self._lab.site.files("diff"):
            case []:
                raise Broken("the diff has succeeded, and has no kept copy")
            case [path]:
                self._copies.append(KeptCopy(path, path.read_bytes()))

    def _remedy(self, receipt: Json, is_first: bool) -> str:
        """Does what the run's message says, and gives the run to wait for."""
        told, client = " ".join(error["message"] for error in errors(receipt)), self._lab.client
        if is_first:
            told = told.partition("If that fails in the same way")[0]
        needs_reset = "rowferry reset" in told
        if "delete that row" in told:
            if not self.target.forget_ledger():
                # The rows have gone with the file, and must all be read again.
                self._model.target, needs_reset = [], self._job.mode != "extract"
        elif not (needs_reset or "retry" in told or "new run" in told or self._may_be_left(receipt)):
            raise Broken(f"the message does not say what to do: {told}")
        if state(receipt, "write") != "unknown":
            if needs_reset:
                client.call("reset", self._job.name)
                self._model.reset()
            # A retry of such a run would load rows of two moments.
            is_pieced = self._job.resumes and "other rows" in told
            if needs_reset or is_pieced or "new run" in told:
                return self._start()
        return str(client.call("retry", receipt["run"])["run"])
