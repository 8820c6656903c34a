"""Lets some sites of a fleet fail, and checks that the others go on and that every row arrives once."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import comparison
import tampering
from chain import Chain, SitePlan
from drill import Drill
from hosts import in_memory, isolate_mounts
from pipelines import Pace
from promises import Broken
from troubles import KINDS
from waves import Planner, Wave, plan_sites

FULL_PACE = Pace(between_writes=2, between_runs=5, fresh_within=20, retries=3)
SHORT_PACE = Pace(between_writes=1, between_runs=2, fresh_within=4, retries=2)
FEWEST_SITES = 6


def parse() -> argparse.Namespace:
    names = [kind.NAME for kind in KINDS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Kinds: {', '.join(names)}.")
    parser.add_argument("--fleet", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rowferry", type=Path, required=True, metavar="BIN", help="the binary to try")
    parser.add_argument("--old-agent", type=Path, metavar="BIN", help="every fourth site runs this binary")
    parser.add_argument("--seed", type=int, default=1, help="decides the rows and the faults (default 1)")
    parser.add_argument("--sites", type=int, metavar="N", help="(default 20, or 8 with --short)")
    parser.add_argument("--times", type=int, metavar="N", help="of each kind (default 2, or 1 with --short)")
    parser.add_argument("--only", action="append", choices=names, metavar="KIND", help="may be repeated")
    parser.add_argument("--short", action="store_true", help="fewer sites and kinds, at a quicker pace")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the logs here, also if all goes well")
    arguments = parser.parse_args()
    if arguments.sites is not None and arguments.sites < FEWEST_SITES:
        parser.error(f"--sites must be at least {FEWEST_SITES}")
    return arguments


def plan(arguments: argparse.Namespace) -> tuple[list[SitePlan], list[Wave]]:
    sites = plan_sites(arguments.sites or (8 if arguments.short else 20), arguments.old_agent is not None)
    if arguments.only:
        kinds = [kind for kind in KINDS if kind.NAME in arguments.only]
    else:
        kinds = [kind for kind in KINDS if kind.IS_IN_SHORT or not arguments.short]
    times = arguments.times or (1 if arguments.short else 2)
    return sites, Planner(sites, arguments.seed).plan(kinds, times)


def run(arguments: argparse.Namespace, folder: Path, ending: ExitStack) -> None:
    sites, waves = plan(arguments)
    old_agent = arguments.old_agent.resolve(strict=True) if arguments.old_agent else None
    chain = Chain(sites, SHORT_PACE if arguments.short else FULL_PACE, arguments.seed, folder, ending)
    chain.start(arguments.rowferry.resolve(strict=True), old_agent)
    drill = Drill(chain, is_impatient=arguments.short)
    drill.begin()
    for number, wave in enumerate(waves, start=1):
        print(f"wave {number} of {len(waves)}", file=sys.stderr)
        for kind, site in wave:
            print(f"  {kind.NAME:<22} {site.name}{', an old agent' if site.is_old else ''}", file=sys.stderr)
        drill.run(wave)
    drill.finish()
    events = Counter(alert["event"] for alert in chain.webhook.alerts)
    figures = {
        "sites": len(sites),
        "of them with an old agent": sum(site.is_old for site in sites),
        "faults at sites": sum(map(len, waves)),
        "crashes of the warehouse, and as many of the coordinator": len(waves),
        "times that a healthy site's job brought new rows meanwhile": drill.arrivals,
        "alerts that a site has failed": events["site_failed"],
        "alerts that a site has recovered": events["site_recovered"],
        "rows in the targets, each once": comparison.count_rows(chain),
        "misdeeds of its own that the campaign noticed": tampering.run(chain, drill),
    }
    for what, figure in figures.items():
        print(f"{figure:>7}  {what}")


def keep_logs(folder: Path, kept: Path) -> None:
    kept.mkdir(parents=True, exist_ok=True)
    for log in folder.glob("*.log"):
        shutil.copy(log, kept)
    print(f"logs: {kept}")


def main() -> int:
    arguments = parse()
    started = time.monotonic()
    # Leaving by an exception ends the processes, and removes the folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    may_mount = isolate_mounts()
    has_failed = True
    with ExitStack() as ending:
        temporary = tempfile.TemporaryDirectory(prefix="rowferry-fleet-", ignore_cleanup_errors=True)
        folder = Path(ending.enter_context(temporary)).resolve()
        if may_mount:
            ending.enter_context(in_memory(folder, "50%"))
        folder.chmod(0o755)
        try:
            run(arguments, folder, ending)
            has_failed = False
        except Broken as broken:
            print(f"FAILED: {broken}")
        except Exception:
            print(f"FAILED: the campaign itself failed: {traceback.format_exc()}")
        finally:
            if has_failed or arguments.logs:
                keep_logs(folder, arguments.logs or Path(tempfile.mkdtemp(prefix="rowferry-fleet-logs-")))
    verdict = "FAILED" if has_failed else "every promise kept"
    print(f"\nseed {arguments.seed}: {time.monotonic() - started:.0f} s; {verdict}")
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
