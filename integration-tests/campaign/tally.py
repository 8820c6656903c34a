"""What has been injected, and what came of it."""

import threading
from collections import Counter

from jobs import Job
from kinds import Kind
from plans import Injection

OUTCOMES = ["succeeded", "stopped", "missed"]


class Tally:
    def __init__(self, kinds: list[Kind]) -> None:
        self._kinds, self._lock = kinds, threading.Lock()
        self._outcomes: Counter[tuple[str, str]] = Counter()
        self._by: dict[str, Counter[str]] = {
            aspect: Counter() for aspect in ["moment", "mode", "load", "source", "target", "stop"]
        }
        self.hits = self.runs = self.misdeeds = 0
        self.failures: list[str] = []

    def count(self, job: Job, injections: list[Injection], hits: list[Injection], stops: list[str]) -> None:
        """For a run that has passed its checks."""
        with self._lock:
            self.hits, self.runs = self.hits + len(hits), self.runs + bool(hits)
            self._by["stop"].update(set(stops))
            for injection in injections:
                outcome = "missed" if injection not in hits else "stopped" if stops else "succeeded"
                self._outcomes[injection.kind.name, outcome] += 1
            for hit in hits:
                self._by["moment"][hit.moment] += 1
                for aspect in ["mode", "load", "source", "target"]:
                    self._by[aspect][getattr(job, aspect)] += 1

    def has_hit(self, kind: Kind) -> bool:
        return self._outcomes[kind.name, "succeeded"] + self._outcomes[kind.name, "stopped"] > 0

    def show(self) -> None:
        print(f"{'fault':<26}" + "".join(f"{outcome:>11}" for outcome in OUTCOMES))
        for kind in self._kinds:
            print(f"{kind.name:<26}" + "".join(f"{self._outcomes[kind.name, each]:>11}" for each in OUTCOMES))
        print()
        for aspect, counts in self._by.items():
            title = "runs stopped by" if aspect == "stop" else f"faults by {aspect}"
            print(f"{title:<17}", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
        print(f"{'self-check':<17} {self.misdeeds} misdeeds noticed")
        for failure in self.failures:
            print(f"\n{failure}")
