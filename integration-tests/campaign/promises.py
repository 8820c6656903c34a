"""How the campaign says that rowferry has broken a promise, and how long it waits before it does."""

import time
from collections.abc import Callable

# The slowest fault costs a run two silent links of 28 seconds each.
HANG_SECONDS = 90.0


class Broken(Exception):
    """A promise is broken. Any other exception is the campaign's own failure."""


def happens(done: Callable[[], object], within: float) -> bool:
    deadline, pause = time.monotonic() + within, 0.005
    while not done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return True


def expect(what: str, done: Callable[[], object], within: float = HANG_SECONDS) -> None:
    if not happens(done, within):
        raise Broken(f"waited {within:.0f} s for {what}")
