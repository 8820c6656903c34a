"""Processes that can be killed, frozen and started again, and that never outlive the campaign."""

import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path


class Port:
    """A loopback port that nothing else is given while its server is down."""

    def __init__(self) -> None:
        self._claim = socket.socket()
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind(("127.0.0.1", 0))
        self.number: int = self._claim.getsockname()[1]

    def is_open(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.number)) == 0

    def close(self) -> None:
        self._claim.close()


class Process:
    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        user: int | None = None,
        sudden_death: signal.Signals = signal.SIGKILL,
    ) -> None:
        self.name = log.stem
        # What all its lives have logged, each line with the true time.
        self.lines: list[tuple[float, str]] = []
        self._command, self._log, self._user, self._sudden_death = command, log, user, sudden_death
        self._child: subprocess.Popen[str] | None = None

    @property
    def pid(self) -> int:
        assert self._child is not None
        return self._child.pid

    def start(self, *more: str) -> None:
        assert self._child is None
        # The log is a pipe and SIGXFSZ stays ignored, so that a limit on file sizes acts as a full disk.
        self._child = subprocess.Popen(
            ["setpriv", "--pdeathsig", self._sudden_death.name, *self._command, *more],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            user=self._user,
            cwd="/",
            restore_signals=False,
        )
        threading.Thread(target=self._keep, args=[self._child.stdout], daemon=True).start()

    def _keep(self, output: Iterable[str]) -> None:
        with self._log.open("a", buffering=1) as log:
            for line in output:
                self.lines.append((time.time(), line))
                log.write(line)

    def signal(self, number: signal.Signals) -> None:
        assert self._child is not None
        self._child.send_signal(number)

    def is_frozen(self) -> bool:
        """Whether all threads have stopped, which they do only a moment after SIGSTOP was sent."""
        try:
            states = [file.read_text() for file in Path(f"/proc/{self.pid}/task").glob("*/stat")]
        except (FileNotFoundError, ProcessLookupError):
            return False
        return all(state.rpartition(") ")[2].startswith("T") for state in states)

    def kill(self) -> None:
        if self._child is not None:
            self.signal(self._sudden_death)
            self.reap()

    def reap(self) -> None:
        assert self._child is not None
        self._child.wait()
        self._child = None

    def has_ended_by_itself(self) -> bool:
        return self._child is not None and self._child.poll() is not None

    def has_logged(self, pattern: str, since: float = 0) -> bool:
        return any(at >= since and re.search(pattern, line) for at, line in self.lines)

    def open_files(self) -> list[str]:
        try:
            return [str(link.readlink()) for link in Path(f"/proc/{self.pid}/fd").iterdir()]
        except FileNotFoundError:
            return []
