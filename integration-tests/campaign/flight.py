"""One run, from its start to its receipt."""

from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import NamedTuple

from client import Json, state
from jobs import Job
from lab import Lab
from moments import Gate, Moment, arm
from promises import HANG_SECONDS, Broken, happens


class KeptCopy(NamedTuple):
    path: Path
    content: bytes


class Flight:
    def __init__(self, lab: Lab, job: Job, chance: Random, ending: ExitStack) -> None:
        self.lab, self.job, self.chance = lab, job, chance
        # What faults leave to be undone once the run has been judged.
        self.ending = ending
        self._shown: Json = {}
        # Whether a backup that was taken during the run has the rows of its transfer.
        self.backup_has_rows = False
        # Whether a standby has finished the run in the agent's place.
        self.is_overtaken = False
        # The kept copies that a diff's earlier runs have left. The last is the present one.
        self.copies: list[KeptCopy] = []

    def arm(self, moment: Moment) -> Gate:
        gate = arm(self.lab, self.job, moment, self.chance)
        self.ending.callback(gate.release)
        return gate

    def follow(self, run: str) -> None:
        self.run, self._watch = run, self.lab.client.watch(run)
        self.ending.callback(self._watch.close)

    def has_ended(self) -> bool:
        self.lab.check_alive()
        return self._watch.receipt() is not None

    def reaches(self, moment: Moment, gate: Gate) -> bool:
        """Whether the run is now held there, and the coordinator too has that step as running."""
        if not happens(lambda: gate.is_reached() or self.has_ended(), HANG_SECONDS):
            raise self._hang()
        if moment == Moment.ANYWHERE:
            return not self.has_ended()
        # A restarted coordinator may not listen yet, while an agent goes on without it.
        happens(lambda: "steps" in self._show(), HANG_SECONDS)
        return any(
            step["name"] == moment.step() and step["state"] == "running" for step in self._shown["steps"]
        )

    def has_read(self) -> bool:
        return state(self._show(), "read") == "succeeded"

    def receipt(self, within: float = HANG_SECONDS) -> Json:
        happens(self.has_ended, within)
        receipt = self._watch.receipt()
        if receipt is None:
            raise self._hang()
        return receipt

    def _show(self) -> Json:
        self.lab.check_alive()
        self._shown = dict(self.lab.client.attempt("runs", "show", self.run))
        return self._shown

    def _hang(self) -> Broken:
        steps = self._show().get("steps", [])
        states = [(step["name"], step["state"], step["waiting_for"], step["error"]) for step in steps]
        return Broken(f"run {self.run} hangs: {states}")
