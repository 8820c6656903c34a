"""The faults. Each is injected while a gate holds a run, and gives the evidence that it has hit."""

import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path

import segments
from databases import Server
from flight import Flight
from hosts import Host
from moments import Gate, Moment
from promises import expect, happens

# It is asked when the run has ended.
Evidence = Callable[[], bool]
Inject = Callable[[Flight, Moment, Gate], Evidence]
Side = Callable[[Flight], Host]

# The other end gives a silent link up after 28 seconds.
LONG_SECONDS = 30
NOTICE_SECONDS = 30
CLOCK_JUMPS = [120, 3 * 3600, 12 * 86400]
FULL = "disk is full|No space left|File too large|disk I/O error"


def held() -> bool:
    """The gate is the evidence: it held the run on the very process or connection that was hit."""
    return True


def site(flight: Flight) -> Host:
    return flight.lab.site


def hub(flight: Flight) -> Host:
    return flight.lab.hub


def logged(flight: Flight, pattern: str) -> Evidence:
    """That either side logs this from now on."""
    lab, since = flight.lab, time.time()
    return lambda: lab.hub.has_logged(pattern, since) or lab.site.has_logged(pattern, since)


def kill(side: Side) -> Inject:
    def inject(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
        had_a_step = logged(flight, "restarted while it ran the step|going on with the rows in the spool")
        side(flight).kill()
        side(flight).start()
        # So that what the dead process had sent, such as a commit, may arrive after its successor has begun.
        time.sleep(flight.chance.choice([0, 0, 0, 1.5]))
        return had_a_step if side is site else held

    return inject


def stay_away(flight: Flight, _moment: Moment, gate: Gate) -> Evidence:
    flight.lab.site.kill()
    flight.lab.link.cut()
    gate.release()
    receipt = flight.receipt()
    flight.lab.site.start()
    return lambda: bool(receipt["state"] == "failed")


def freeze(side: Side, seconds: float | None = None) -> Inject:
    def inject(flight: Flight, _moment: Moment, gate: Gate) -> Evidence:
        has_dialled_again = logged(flight, "connected to the coordinator")
        side(flight).signal(signal.SIGSTOP)
        gate.release()
        time.sleep(seconds or flight.chance.uniform(0.1, 1))
        side(flight).signal(signal.SIGCONT)
        if seconds is None:
            return held
        return lambda: happens(has_dialled_again, NOTICE_SECONDS)

    return inject


def wake_late(flight: Flight, moment: Moment, gate: Gate) -> Evidence:
    """A loading agent freezes, a standby finishes its run, and it wakes with no word of that."""
    lab, since = flight.lab, time.time()
    lab.site.signal(signal.SIGSTOP)
    # A thread that still ran could take a folder's lock from the gate, and keep it from the standby.
    expect("the agent to stop", lab.site.is_frozen)
    old_link = lab.link.stall()
    if not flight.job.has_server_target():
        gate.release()
    elif moment != Moment.OPENING:
        # The server would free its locks after five minutes.
        lab.targets[flight.job.target].relay.cut()
    lab.standby.data.mkdir(mode=0o700, exist_ok=True)
    shutil.copy(lab.site.data / "identity.yaml", lab.standby.data)
    lab.standby.start()
    flight.is_overtaken = True
    receipt = flight.receipt()
    woken = time.time()
    lab.site.signal(signal.SIGCONT)
    gate.release()
    happens(lambda: lab.site.has_logged("attempt at .* (succeeded|failed|stopped)", woken), 2)
    lab.standby.kill()
    for wire in old_link:
        wire.cut()
    return lambda: (
        receipt["state"] == "succeeded"
        and lab.standby.has_logged("attempt at step `write` .* succeeded", since)
    )


def cut_link(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    was_open = flight.lab.link.cut()
    return lambda: was_open


def stall_link(flight: Flight, _moment: Moment, gate: Gate) -> Evidence:
    wires = flight.lab.link.stall()
    gate.release()
    time.sleep(flight.chance.uniform(0.2, 1.5))
    for wire in wires:
        wire.flowing.set()
    return lambda: bool(wires)


def silence_link(flight: Flight, _moment: Moment, gate: Gate) -> Evidence:
    lab, since = flight.lab, time.time()
    wires = lab.link.stall()
    for wire in wires:
        flight.ending.callback(wire.cut)
    gate.release()
    if wires:
        expect(
            "the agent to notice a silent link",
            lambda: lab.site.has_logged("trying again", since),
            NOTICE_SECONDS,
        )
    return lambda: bool(wires)


def server_at(flight: Flight, moment: Moment) -> Server:
    lab, job = flight.lab, flight.job
    return lab.sources[job.source] if moment == Moment.READING else lab.targets[job.target]


def silence_server(flight: Flight, moment: Moment, gate: Gate) -> Evidence:
    """The step's time runs out. What was held back, such as a commit, may arrive after that."""
    wires = server_at(flight, moment).relay.stall()
    gate.release()
    receipt = flight.receipt()
    is_lost = flight.chance.random() < 0.3
    for wire in wires:
        wire.cut() if is_lost else wire.flowing.set()
    return lambda: bool(receipt["state"] == "failed")


def upset_server(restarts: bool) -> Inject:
    def inject(flight: Flight, moment: Moment, _gate: Gate) -> Evidence:
        server = server_at(flight, moment)
        has_noticed = logged(flight, f"attempt at step `{moment.step()}` .* failed")
        if restarts:
            server.restart(crashes=flight.chance.random() < 0.6)
        else:
            server.relay.cut()
        return has_noticed

    return inject


def fill_disk(side: Side) -> Inject:
    def inject(flight: Flight, _moment: Moment, gate: Gate) -> Evidence:
        has_noticed = logged(flight, FULL)
        with side(flight).full_disk():
            gate.release()
            happens(lambda: has_noticed() or flight.has_ended(), 10)
            time.sleep(flight.chance.uniform(0, 0.5))
        return has_noticed

    return inject


def damage(flight: Flight, file: Path) -> int:
    """Flips a bit or cuts the file short, and returns how many of its first bytes are still right."""
    content = bytearray(file.read_bytes())
    place = flight.chance.randrange(len(content))
    if flight.chance.random() < 0.7:
        content[place] ^= 1 << flight.chance.randrange(8)
    else:
        del content[place:]
    file.write_bytes(content)
    flight.lab.note(f"{file} is damaged at byte {place}")
    return place


def damage_spool(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    """A running agent has the segment in memory, so it is killed too, once its spool is whole."""
    lab, has_noticed = flight.lab, logged(flight, "spool is damaged")
    happens(lambda: segments.is_spool_whole(lab), 10)
    lab.site.kill()
    lab.link.cut()
    for segment in segments.spooled(lab)[-1:]:
        damage(flight, segment)
    lab.site.start()
    return has_noticed


def damage_work(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    """The load may have read ahead, so its process is killed too, and loses what it has downloaded."""
    lab, has_noticed = flight.lab, logged(flight, "does not match its hash")
    loader = lab.site if flight.job.loads_on_site else lab.hub
    loader.kill()
    if flight.job.loads_on_site:
        for download in segments.downloads(lab):
            download.unlink()
    stored = [file for file in lab.hub.files(f"work/{flight.run}") if file.suffix == ".parquet"]
    for segment in {file.parent: file for file in sorted(stored) if file.stat().st_size}.values():
        damage(flight, segment)
    loader.start()
    return has_noticed


def jump_clock(side: Side) -> Inject:
    def inject(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
        host, since = side(flight), time.time()
        offset = flight.chance.choice(CLOCK_JUMPS) * flight.chance.choice([-1, 1])
        flight.lab.note(f"the clock of {host.name} is off by {offset} s")
        host.set_clock(offset)
        flight.ending.callback(host.set_clock, 0)
        return lambda: host.has_logged_with_clock(offset, since)

    return inject


def restore(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    flight.lab.restore()
    return held


def back_up(flight: Flight, _moment: Moment, _gate: Gate) -> Evidence:
    while True:
        flight.backup_has_rows = flight.has_read()
        flight.lab.back_up()
        if flight.backup_has_rows == flight.has_read():
            return held
