"""The command line, as an operator uses it."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from promises import HANG_SECONDS, Broken

Json = dict[str, Any]


def state(receipt: Json, name: str) -> str:
    return next(str(step["state"]) for step in receipt["steps"] if step["name"] == name)


class Client:
    def __init__(self, rowferry: Path, profile: Path, note: Callable[[str], None]) -> None:
        self._command: list[str | Path] = [rowferry, "--json", "--profile", profile]
        self._note = note

    def attempt(self, *arguments: str | Path) -> Any:
        try:
            done = subprocess.run(
                [*self._command, *arguments], capture_output=True, text=True, timeout=HANG_SECONDS, env={}
            )
            return json.loads(done.stdout)
        except subprocess.TimeoutExpired:
            raise Broken(f"`rowferry {arguments[0]}` hangs") from None
        except json.JSONDecodeError:
            raise Broken(f"`rowferry {arguments[0]}` printed no JSON: {done.stderr}") from None

    def call(self, *arguments: str | Path) -> Any:
        line = " ".join(map(str, arguments))
        self._note(f"$ rowferry {line}")
        answer = self.attempt(*arguments)
        if "error" in answer:
            raise Broken(f"`rowferry {line}` failed: {answer['error']}")
        return answer

    def is_online(self, agent: str) -> bool:
        agents = self.attempt("agents", "list")
        return "error" not in agents and any(each["name"] == agent and each["online"] for each in agents)

    def watch(self, run: str) -> "Watch":
        return Watch([*self._command, "runs", "watch", run])


class Watch:
    """Follows a run to its end, across restarts of the coordinator."""

    def __init__(self, command: list[str | Path]) -> None:
        self._command, self._output = command, tempfile.TemporaryFile()
        self._receipt: Json | None = None
        self._child = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        self._output.seek(0)
        self._output.truncate()
        return subprocess.Popen(self._command, stdout=self._output, stderr=subprocess.DEVNULL, env={})

    def receipt(self) -> Json | None:
        """`None` until the run has ended."""
        if self._receipt is None and self._child.poll() is not None:
            self._output.seek(0)
            answer = json.load(self._output)
            if "steps" in answer:
                self._receipt = answer
            else:
                self._child = self._start()
        return self._receipt

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._output.close()
