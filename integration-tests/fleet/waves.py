"""Decides from the seed which fault strikes which site. A *wave* is the faults that last at the same time."""

from collections import defaultdict
from random import Random

from chain import SitePlan
from troubles import Trouble

ENGINES = ["postgres", "mariadb", "sqlite"]
# With an old agent's binary, each site whose number is a multiple of this runs it. Those have all engines.
OLD_EVERY = 4

Wave = list[tuple[type[Trouble], SitePlan]]


def plan_sites(count: int, has_old_agents: bool) -> list[SitePlan]:
    sites = []
    for number in range(1, count + 1):
        engine = ENGINES[(number - 1) % len(ENGINES)]
        sites.append(SitePlan(f"{engine}-{number:02}", engine, has_old_agents and number % OLD_EVERY == 0))
    return sites


class Planner:
    def __init__(self, sites: list[SitePlan], seed: int) -> None:
        self._sites = sites
        self._random = Random(f"{seed} waves")
        self._marks: dict[str, set[str]] = defaultdict(set)

    def plan(self, kinds: list[type[Trouble]], times: int) -> list[Wave]:
        """Each kind strikes `times` times, at most once in a wave. What finds no site waits for the next."""
        due = dict.fromkeys(kinds, times)
        waves: list[Wave] = []
        waves_in_vain = 0
        while waiting := [kind for kind in kinds if due[kind] > 0]:
            wave = self._plan_wave(waiting)
            for kind, _ in wave:
                due[kind] -= 1
            if wave:
                waves.append(wave)
            elif (waves_in_vain := waves_in_vain + 1) > 100:
                raise SystemExit(f"there is no site left for {waiting[0].NAME}; raise --sites")
        return waves

    def _plan_wave(self, kinds: list[type[Trouble]]) -> Wave:
        spared = self._choose_spared()
        wave: Wave = []
        for kind in kinds:
            candidates = [site for site in self._sites if kind.is_harmless() or site not in spared]
            candidates = [site for site in candidates if self._may_strike(kind, site, wave)]
            if candidates:
                untouched = [site for site in candidates if all(site is not other for _, other in wave)]
                site = self._random.choice(untouched or candidates)
                kind.prepare(site)
                self._marks[site.name] |= kind.MARKS
                wave.append((kind, site))
        return wave

    def _choose_spared(self) -> list[SitePlan]:
        """A quarter of the sites, and at least two, get only harmless faults. The engines take turns."""
        spared: list[SitePlan] = []
        for turn in range(max(2, len(self._sites) // 4)):
            engine = ENGINES[turn % len(ENGINES)]
            others = [site for site in self._sites if site.engine == engine and site not in spared]
            spared.append(self._random.choice(others))
        return spared

    def _may_strike(self, kind: type[Trouble], site: SitePlan, wave: Wave) -> bool:
        if kind.NEEDS_SERVER and site.engine == "sqlite":
            return False
        if kind.NEEDS_NEW_AGENT and site.is_old:
            return False
        if kind.MARKS & self._marks[site.name]:
            return False
        # Two faults in one job of one site would leave it open which of them `status` has to show.
        for other, other_site in wave:
            are_both_harmless = kind.is_harmless() and other.is_harmless()
            if other_site is site and not are_both_harmless and kind.EFFECTS.keys() & other.EFFECTS.keys():
                return False
        return True
