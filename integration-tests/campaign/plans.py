"""Which job meets which faults at which moments. It follows from the seed and the job's number alone."""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from jobs import PAIRS, Job
from kinds import Kind
from moments import Moment, stages

# A fault can miss, so this many job numbers are kept for each kind.
CHANCES = 4


class Injection(NamedTuple):
    kind: Kind
    moment: Moment

    def __str__(self) -> str:
        return f"{self.kind.name} when {self.moment}"


@dataclass(frozen=True)
class Plan:
    number: int
    job: Job
    runs: list[list[Injection]]


@dataclass(frozen=True)
class Planner:
    seed: int
    kinds: list[Kind]
    modes: list[str]
    engines: list[str]
    is_short: bool

    def lead(self, number: int) -> Kind | None:
        """The kind that a job is sure to meet, so that even a few jobs have them all."""
        return self.kinds[number % len(self.kinds)] if number < len(self.kinds) * CHANCES else None

    def plan(self, number: int) -> Plan:
        chance, lead = Random(f"{self.seed} plan {number}"), self.lead(number)
        kinds = [lead] if lead else self.kinds
        while True:
            job = self._job(number, chance, kinds)
            moments = [moment for stage in stages(job) for moment in stage]
            if any(kind.can_strike(job, moment) for kind in kinds for moment in moments):
                break
        runs: list[list[Injection]]
        if self.is_short:
            # Half of the faults then meet a position and a target with rows. Long rows are too slow for that.
            runs = [[]] * chance.randrange(1 if job.has_long_rows else 2) + [self._run(job, chance, lead)]
        else:
            runs = [self._run(job, chance, None) for _ in range(2 if job.is_large else chance.randint(2, 4))]
            runs[-1] = self._run(job, chance, lead)
        return Plan(number, job, runs)

    def _job(self, number: int, chance: Random, kinds: list[Kind]) -> Job:
        modes = {mode for kind in kinds for mode in kind.modes() if mode in self.modes}
        pairs = [(mode, load) for mode, load in PAIRS if mode in modes]
        mode, load = pairs[(number + self.seed) % len(pairs)]
        servers = ["postgres", "postgres", *self.engines]
        files = ["sqlite"] if load in ("update", "delete", "scd") else ["sqlite", "avro"]
        is_large = not self.is_short and mode == "extract" and load != "delete" and chance.random() < 0.2
        has_long_rows = (
            all(kind.counts_bytes for kind in kinds) or not self.is_short and chance.random() < 0.15
        )
        return Job(
            f"job_{number}",
            mode,
            load,
            source="sqlite" if mode == "diff" and chance.random() < 0.5 else chance.choice(servers),
            target=chance.choice(servers if is_large or chance.random() < 0.7 else files),
            loads_on_site=chance.random() < 0.5,
            has_map=chance.random() < 0.25,
            is_large=is_large,
            resumes=mode == "extract" and chance.random() < 0.5,
            has_long_rows=has_long_rows and not is_large,
        )

    def _run(self, job: Job, chance: Random, lead: Kind | None) -> list[Injection]:
        def draw(kinds: list[Kind], moments: list[Moment]) -> list[Injection]:
            choices = [Injection(kind, at) for kind in kinds for at in moments if kind.can_strike(job, at)]
            return chance.choices(choices, [choice.kind.weight for choice in choices]) if choices else []

        course = stages(job)
        [main] = draw([lead] if lead else self.kinds, [moment for stage in course for moment in stage])
        # With short limits, any other fault could stop the run first.
        if main.kind.limits or main.kind.counts_bytes:
            return [main]
        others = [kind for kind in self.kinds if not (kind.is_last or kind.counts_bytes)]
        injections = []
        for stage in course:
            if main.moment in stage:
                injections.append(main)
                if main.kind.is_last:
                    break
            elif chance.random() < (0.15 if self.is_short else 0.5):
                injections += draw(others, stage)
        return injections
