"""Which job meets which faults at which moments. It follows from the seed and the job's number alone."""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from faults import Kind
from jobs import PAIRS, Job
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
    engines: list[str]
    is_short: bool

    def lead(self, number: int) -> Kind | None:
        """The kind that a job is sure to meet, so that even a few jobs have them all."""
        return self.kinds[number % len(self.kinds)] if number < len(self.kinds) * CHANCES else None

    def plan(self, number: int) -> Plan:
        chance, lead = Random(f"{self.seed} plan {number}"), self.lead(number)
        while True:
            job = self._job(number, chance)
            moments = [moment for stage in stages(job) for moment in stage]
            if any(kind.fits(job, moment) for kind in ([lead] if lead else self.kinds) for moment in moments):
                break
        runs: list[list[Injection]]
        if self.is_short:
            # Half of the faults then meet a position and a target with rows.
            runs = [[]] * chance.randrange(2) + [self._run(job, chance, lead)]
        else:
            runs = [self._run(job, chance, None) for _ in range(2 if job.is_large else chance.randint(2, 4))]
            runs[-1] = self._run(job, chance, lead)
        return Plan(number, job, runs)

    def _job(self, number: int, chance: Random) -> Job:
        mode, load = PAIRS[(number + self.seed) % len(PAIRS)]
        servers = ["postgres", "postgres", *self.engines]
        files = ["sqlite"] if load in ("update", "delete", "scd") else ["sqlite", "avro"]
        is_large = not self.is_short and mode == "extract" and load != "delete" and chance.random() < 0.2
        return Job(
            f"job_{number}",
            mode,
            load,
            source=chance.choice(servers),
            target=chance.choice(servers if is_large or chance.random() < 0.7 else files),
            loads_on_site=chance.random() < 0.5,
            has_map=chance.random() < 0.25,
            is_large=is_large,
            resumes=mode == "extract" and chance.random() < 0.5,
        )

    def _run(self, job: Job, chance: Random, lead: Kind | None) -> list[Injection]:
        def draw(kinds: list[Kind], moments: list[Moment]) -> list[Injection]:
            choices = [Injection(kind, at) for kind in kinds for at in moments if kind.fits(job, at)]
            return chance.choices(choices, [choice.kind.weight for choice in choices]) if choices else []

        course = stages(job)
        [main] = draw([lead] if lead else self.kinds, [moment for stage in course for moment in stage])
        # With such short limits, any other fault could stop the run first.
        others = [] if main.kind.limits else [kind for kind in self.kinds if not kind.is_last]
        injections = []
        for stage in course:
            if main.moment in stage:
                injections.append(main)
                if main.kind.is_last:
                    break
            elif chance.random() < (0.15 if self.is_short else 0.5):
                injections += draw(others, stage)
        return injections
