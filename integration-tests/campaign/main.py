"""Throws seeded faults at real rowferry processes, and checks each run against a model."""

import argparse
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import ExitStack, nullcontext
from itertools import count
from pathlib import Path

import selfcheck
from hosts import Tools, find_faketime, in_memory, isolate_mounts
from jobs import MODES
from kinds import KINDS
from lab import Lab, Templates
from plans import CHANCES, Planner
from promises import Broken
from tally import Tally
from trial import Trial

SELF_CHECK = -1
MOST_FAILURES = 20


class Campaign:
    def __init__(self, tools: Tools, planner: Planner, folder: Path, faults: int, jobs: list[int]) -> None:
        self._tools, self._planner, self._folder, self._faults = tools, planner, folder, faults
        self._templates, self._lock = Templates(folder, planner.engines), threading.Lock()
        self._is_whole = not jobs
        self._queue = jobs or [*range(len(planner.kinds)), SELF_CHECK]
        self._further = count(len(planner.kinds) * CHANCES)
        # The faults that are planned for each job under way.
        self._under_way: dict[int, int] = {}
        self.tally = Tally(planner.kinds)

    def _next(self) -> int | None:
        with self._lock:
            if not self._queue and self._is_whole:
                if self.tally.hits + sum(self._under_way.values()) < self._faults:
                    self._queue.append(next(self._further))
            if not self._queue or len(self.tally.failures) >= MOST_FAILURES:
                return None
            number = self._queue.pop(0)
            if number != SELF_CHECK:
                self._under_way[number] = sum(map(len, self._planner.plan(number).runs))
            return number

    def work(self) -> None:
        """Takes jobs until none is left. A lab in which a promise was broken is not used again."""
        while (number := self._next()) is not None:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            folder.chmod(0o755)
            with ExitStack() as ending:
                try:
                    lab = Lab(self._tools, self._templates, folder, ending)
                    while number is not None:
                        self._try(lab, number)
                        number = self._next()
                except Exception as error:
                    self._fail(number, error, folder / "logs")
            shutil.rmtree(folder)

    def _try(self, lab: Lab, number: int) -> None:
        if number == SELF_CHECK:
            self.tally.misdeeds = selfcheck.run(lab)
            return
        plan = self._planner.plan(number)
        try:
            trial = Trial(lab, plan.job, f"{self._planner.seed} {number}", self.tally)
            for injections in plan.runs:
                trial.run(injections)
            trial.finish()
        finally:
            with self._lock:
                del self._under_way[number]
        print(f"{self.tally.hits:>5}  {plan.job}", file=sys.stderr)
        lead, again = self._planner.lead(number), number + len(self._planner.kinds)
        if self._is_whole and lead and not self.tally.has_hit(lead):
            if self._planner.lead(again):
                self._queue.append(again)
            else:
                self.tally.failures.append(f"FAILED: {lead.name} has hit no run in {CHANCES} jobs")

    def _fail(self, number: int | None, error: Exception, logs: Path) -> None:
        kept = tempfile.mkdtemp(prefix=f"rowferry-campaign-{number}-")
        shutil.copytree(logs, kept, dirs_exist_ok=True)
        what = (
            str(error)
            if isinstance(error, Broken)
            else f"the campaign itself failed: {traceback.format_exc()}"
        )
        lines = [f"FAILED: {what}", f"  logs: {kept}"]
        if number is not None and number != SELF_CHECK:
            plan = self._planner.plan(number)
            lines += [
                f"  {plan.job}",
                *(f"  run: {', '.join(map(str, run)) or 'clean'}" for run in plan.runs),
            ]
            lines.append(f"  to repeat it, add --job {number}")
        self.tally.failures.append("\n".join(lines))
        print(lines[0], lines[1], sep="\n", file=sys.stderr)


def parse() -> argparse.Namespace:
    names = [kind.name for kind in KINDS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Kinds: {', '.join(names)}.")
    parser.add_argument("--rowferry", type=Path, required=True, metavar="BIN", help="the binary to try")
    parser.add_argument("--seed", type=int, default=1, help="decides jobs, rows and faults (default 1)")
    parser.add_argument("--faults", type=int, default=1000, metavar="N", help="at least (default 1000)")
    parser.add_argument("--labs", type=int, metavar="N", help="side by side (default 8, or 4 with --short)")
    parser.add_argument("--only", action="append", choices=names, metavar="KIND", help="may be repeated")
    parser.add_argument("--mode", choices=MODES, help="only jobs that read in this way")
    parser.add_argument("--job", action="append", type=int, metavar="N", help="only the job of this number")
    parser.add_argument("--short", action="store_true", help="each quick kind once, and no MariaDB")
    return parser.parse_args()


def main() -> int:
    arguments, started = parse(), time.monotonic()
    # Leaving by an exception removes the folder. The labs' processes end with this one.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    tools = Tools(arguments.rowferry.resolve(strict=True), find_faketime(), isolate_mounts())
    quick = [kind for kind in KINDS if not (arguments.short and kind.is_slow)]
    kinds = [kind for kind in KINDS if kind.name in arguments.only] if arguments.only else quick
    modes = [arguments.mode] if arguments.mode else MODES
    kinds = [kind for kind in kinds if set(modes) & set(kind.modes())]
    if not kinds:
        raise SystemExit("these kinds of fault need `--mode diff`")
    engines = ["postgres"] if arguments.short else ["postgres", "mariadb"]
    planner = Planner(arguments.seed, kinds, modes, engines, arguments.short)
    with (
        tempfile.TemporaryDirectory(prefix="rowferry-campaign-", ignore_cleanup_errors=True) as name,
        in_memory(Path(name), "50%") if tools.may_mount else nullcontext(),
    ):
        Path(name).chmod(0o755)
        faults = 0 if arguments.short else arguments.faults
        campaign = Campaign(tools, planner, Path(name).resolve(), faults, arguments.job or [])
        width = arguments.labs or (4 if arguments.short else 8)
        labs = [threading.Thread(target=campaign.work, daemon=True) for _ in range(width)]
        for lab in labs:
            lab.start()
        for lab in labs:
            lab.join()
    tally = campaign.tally
    tally.show()
    verdict = f"{len(tally.failures)} jobs FAILED" if tally.failures else "every promise kept"
    seconds = time.monotonic() - started
    print(f"\nseed {arguments.seed}: {tally.hits} faults in {tally.runs} runs and {seconds:.0f} s; {verdict}")
    return 1 if tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
