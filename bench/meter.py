"""What one run of a command costs: time, CPU and memory, of its own processes and of PostgreSQL's."""

import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import servers

SAMPLE_SECONDS = 0.05
Command = list[str | Path]


@dataclass
class Cost:
    seconds: float
    cpu: float
    postgres_cpu: float
    # The sum over the command's processes and the services.
    peak_mib: float
    service_cpu: dict[str, float]
    service_peak_mib: dict[str, float]
    output: str


def family(pid: int) -> list[int]:
    members = [pid]
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            for child in (thread / "children").read_text().split():
                members += family(int(child))
    return members


def family_cpu(pid: int) -> float:
    """Includes children that have ended, whose time moves to their parent when it reaps them."""
    while True:
        members = family(pid)
        with suppress(FileNotFoundError, ProcessLookupError):
            stats = [Path(f"/proc/{each}/stat").read_text().rsplit(")", 1)[1].split() for each in members]
            if family(pid) == members:
                return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")


def family_peak_mib(pid: int) -> float:
    total = 0.0
    for member in family(pid):
        # A process that has ended has no file, or none with memory in it.
        with suppress(FileNotFoundError, ProcessLookupError, IndexError):
            total += servers.Process(member).peak_mib()
    return total


def reaped_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: Command, database: servers.Postgres, services: dict[str, servers.Process]) -> Cost:
    """`services` work for the command, and their cost counts as its own."""
    for service in services.values():
        service.forget_peak()
    before = {name: service.cpu_seconds() for name, service in services.items()}
    postgres_before, own_before = family_cpu(database.pid), reaped_cpu()
    peaks, ended = [0.0], threading.Event()

    # Sampled, since the kernel's figure is only that of the largest process, and starts at this one's size.
    def sample(pid: int) -> None:
        while not ended.wait(SAMPLE_SECONDS):
            peaks.append(family_peak_mib(pid))

    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            threading.Thread(target=sample, args=(process.pid,), daemon=True).start()
            output, _ = process.communicate()
        seconds = time.perf_counter() - started
        ended.set()
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{output}{errors.read()}\nthis failed: {' '.join(map(str, command))}")
    service_cpu = {name: service.cpu_seconds() - before[name] for name, service in services.items()}
    service_peak_mib = {name: service.peak_mib() for name, service in services.items()}
    return Cost(
        seconds=seconds,
        cpu=reaped_cpu() - own_before + sum(service_cpu.values()),
        postgres_cpu=family_cpu(database.pid) - postgres_before,
        peak_mib=max(peaks) + sum(service_peak_mib.values()),
        service_cpu=service_cpu,
        service_peak_mib=service_peak_mib,
        output=output,
    )
