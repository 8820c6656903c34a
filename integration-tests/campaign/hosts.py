"""A rowferry service with a disk that can fill up and a clock that can jump."""

import ctypes
import os
import resource
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from processes import Process

CLONE_NEWNS = 0x20000


def isolate_mounts() -> bool:
    """Makes this process's mounts end with it, and says whether it may mount. Call it before any thread."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNS) != 0:
        return False
    return subprocess.call(["mount", "--make-rprivate", "/"], stderr=subprocess.DEVNULL) == 0


@contextmanager
def in_memory(folder: Path, size: str) -> Iterator[None]:
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", f"size={size}", "campaign", folder])
    try:
        yield
    finally:
        subprocess.check_call(["umount", "--lazy", folder])


def find_faketime() -> Path:
    places = ["lib*/faketime", "lib/*/faketime", "local/lib/faketime"]
    for place in places:
        for library in Path("/usr").glob(f"{place}/libfaketimeMT.so.1"):
            return library
    raise SystemExit("libfaketime is missing; install `faketime`, as scripts/campaign does")


@dataclass(frozen=True)
class Tools:
    rowferry: Path
    faketime: Path
    may_mount: bool


class Host(Process):
    def __init__(self, tools: Tools, folder: Path, log: Path, *arguments: str | Path) -> None:
        self._disk, self._clock, self._is_mounted = folder / "disk", folder / "clock", tools.may_mount
        self._disk.mkdir(parents=True)
        self._mounts = ExitStack()
        if self._is_mounted:
            self._mounts.enter_context(in_memory(self._disk, "96m"))
        self.data = self._disk / "data"
        self.set_clock(0)
        clock = [
            f"LD_PRELOAD={tools.faketime}",
            f"FAKETIME_TIMESTAMP_FILE={self._clock}",
            "FAKETIME_NO_CACHE=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
            "NO_FAKE_STAT=1",
        ]
        super().__init__(["env", "-i", *clock, tools.rowferry, *arguments, "--data", self.data], log)

    def reap(self) -> None:
        # libfaketime removes these only at an orderly exit.
        for name in [f"faketime_shm_{self.pid}", f"sem.faketime_sem_{self.pid}"]:
            Path("/dev/shm", name).unlink(missing_ok=True)
        super().reap()

    def set_clock(self, offset: int) -> None:
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{offset:+}\n")
        draft.replace(self._clock)

    def has_logged_with_clock(self, offset: int, since: float) -> bool:
        for at, line in self.lines:
            if at >= since and line[:1].isdigit():
                if abs(datetime.fromisoformat(line.split()[0]).timestamp() - at - offset) < 5:
                    return True
        return False

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        if self._is_mounted:
            with (self._disk / "ballast").open("wb", buffering=0) as ballast:
                os.unlink(ballast.name)
                with suppress(OSError):
                    while True:
                        ballast.write(bytes(1 << 20))
                yield
        else:
            limits = resource.prlimit(self.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
            yield
            resource.prlimit(self.pid, resource.RLIMIT_FSIZE, limits)

    def files(self, folder: str) -> list[Path]:
        """It may be removing them meanwhile, which `os.walk` puts up with."""
        return [Path(above, name) for above, _, names in os.walk(self.data / folder) for name in names]

    def close(self) -> None:
        self.kill()
        self._mounts.close()
