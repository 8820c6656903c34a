"""Counts what a campaign has played and what came of it."""

import re
from collections import Counter, defaultdict

from findings import Finding
from flows import Stop
from world import Event, Group, Kind

READ_AGAIN = re.compile(r"\b(read|reads|reading)\b.*\bagain\b")


def generalize(message: str) -> str:
    """A message's first clause without names and numbers, so that stops of one cause count together."""
    clause = re.sub(r"^((the backlog|table|in|`[^`]*` in) [^:]*: )+", "", message).split("; ")[0]
    clause = re.sub(r"`[^`]*`|\"[^\"]*\"|'[^' ]*'|\w+\.\w+", "…", clause)
    return re.sub(r"\b\w*\d[\w/:]*", "…", clause).replace("….…", "…")[:150]


def suspects(stop: Stop, events: list[Event]) -> set[str]:
    """The kinds of event that may have caused a stop. A round has several, so this is only a lead."""
    unusual = [event for event in events if event.kind.group not in (Group.WRITE, Group.MAINTENANCE)]
    accidents = [event for event in unusual if event.kind.group == Group.ACCIDENT]
    text = f"{stop.message} {stop.flow.name}"
    named = [event for event in unusual if re.search(rf"\b{event.table.name}\b", text)]
    return {event.kind.name for event in accidents + named or unusual}


class Report:
    def __init__(self, kinds: list[Kind]) -> None:
        self._kinds = kinds
        self.played: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self.runs = 0
        self.run_seconds = 0.0
        self.rounds = 0
        self.rounds_with_a_stop = 0
        self.maintenance_rounds = 0
        self.maintenance_events = 0
        self.maintenance_stops = 0
        self.tamperings = 0
        self.findings: list[Finding] = []
        self._stops: Counter[str] = Counter()
        self._suspects: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._read_again: Counter[str] = Counter()
        self._read_again_after_maintenance = 0

    def count_stops(self, stops: list[Stop], events: list[Event]) -> None:
        """A cause counts once in a round, however many steps and runs it has stopped."""
        causes = {f"{stop.code}: {generalize(stop.message)}": stop for stop in stops}
        self.rounds_with_a_stop += bool(causes)
        for cause, stop in causes.items():
            self._stops[cause] += 1
            self._suspects[cause].update(suspects(stop, events))

    def count_notes(self, notes: list[str], is_maintenance: bool) -> None:
        for note in sorted(set(notes)):
            if READ_AGAIN.search(note):
                self._read_again[generalize(note)] += 1
                self._read_again_after_maintenance += is_maintenance

    def show(self, with_kinds: bool) -> None:
        events = max(self.played.total(), 1)
        print("\n events  refused by the server, and not counted")
        for group in Group:
            names = [kind.name for kind in self._kinds if kind.group == group]
            played = sum(self.played[name] for name in names)
            refused = sum(self.refused[name] for name in names)
            seen = sum(self.played[name] > 0 for name in names)
            print(f"{played:>7}{refused:>9}  {group.value} ({seen} of {len(names)} kinds)")
            if with_kinds:
                for name in names:
                    print(f"{self.played[name]:>7}{self.refused[name]:>9}      {name}")

        print(f"\n{self._stops.total()} stops, for {self._stops.total() / events:.2%} of the events")
        for cause, count in self._stops.most_common():
            likely = ", ".join(f"{name} ({times})" for name, times in self._suspects[cause].most_common(3))
            print(f"{count:>7}{count / events:>9.2%}  {cause}\n{'':>22}after: {likely or 'writes alone'}")

        print(f"\n{self._read_again.total()} tables were read again without a stop")
        for cause, count in self._read_again.most_common():
            print(f"{count:>7}  {cause}")

        print(
            f"\n{self.rounds} rounds, of which {self.rounds_with_a_stop} had a stop; "
            f"{self.runs} runs in {self.run_seconds:.0f} s\n"
            f"{self.maintenance_rounds} rounds of routine maintenance alone: "
            f"{self.maintenance_events} events, {self.maintenance_stops} stops, "
            f"{self._read_again_after_maintenance} tables read again\n"
            f"the oracle noticed all {self.tamperings} changes that were made in a target to test it"
        )
        for fault, count in Counter(finding.fault for finding in self.findings).most_common():
            print(f"FAILED {count} times: {fault.value}")
