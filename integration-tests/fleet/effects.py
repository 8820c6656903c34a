"""What a fault must do to one job at its site, as `rowferry status` and the webhook tell it."""

from dataclasses import dataclass
from enum import Enum

from client import Json
from comparison import Flow


class Alerts(Enum):
    """Whether the webhook hears that something has begun, and then that it has ended. It never does twice."""

    NEVER = "never"
    MAYBE = "at most once"
    ONCE = "once"


@dataclass(frozen=True)
class Effect:
    states: tuple[str, ...]
    # The error must have one of these codes, if there are any.
    codes: tuple[str, ...] = ()
    alerts: Alerts = Alerts.NEVER
    rows_arrive: bool = False
    least_backlog: int = 0

    def fits(self, status: Json) -> bool:
        code = (status["error"] or {}).get("code")
        has_code = not self.codes or code in self.codes
        return status["state"] in self.states and has_code and status["backlog"] >= self.least_backlog

    def __str__(self) -> str:
        text = " or ".join(self.states)
        if self.codes:
            text += f" with {' or '.join(self.codes)}"
        if self.least_backlog:
            text += f" with a backlog of at least {self.least_backlog}"
        return text


# On a busy machine a healthy site may be late. That its rows arrive is checked at the target.
HEALTHY = Effect(("ok", "late"), rows_arrive=True)
# The site's database is away for a moment, which the step's retries may or may not outlast.
INTERRUPTED = Effect(HEALTHY.states, alerts=Alerts.MAYBE, rows_arrive=True)
OFFLINE = Effect(("offline",))


def failing(*codes: str, least_backlog: int = 0) -> Effect:
    return Effect(("failing",), codes, Alerts.ONCE, least_backlog=least_backlog)


def stopped(code: str) -> Effect:
    return Effect(("stopped",), (code,), Alerts.ONCE)


def wrong_states(statuses: dict[Flow, Json], effects: dict[Flow, Effect]) -> list[str]:
    wrong = []
    for flow, effect in effects.items():
        status = statuses.get(flow)
        if status is None or not effect.fits(status):
            wrong.append(f"{flow} should be {effect}, but has {status}")
    return wrong


def wrong_site_alerts(alerts: list[Json], effects: dict[Flow, Effect], is_mended: bool) -> list[str]:
    wrong = []
    for flow, effect in effects.items():
        about_flow = [alert for alert in alerts if Flow(alert.get("job", ""), alert.get("agent", "")) == flow]
        if complaint := judge(about_flow, ["site_failed", "site_recovered"], effect.alerts, is_mended):
            wrong.append(f"{flow}: {complaint}")
    return wrong


def wrong_silence_alerts(alerts: list[Json], offline: set[str], is_mended: bool) -> list[str]:
    """Other agents are not judged, since they may be slow to return after a crash."""
    wrong = []
    for site in offline:
        about_site = [alert for alert in alerts if alert.get("agent") == site]
        if complaint := judge(about_site, ["agent_silent", "agent_back"], Alerts.ONCE, is_mended):
            wrong.append(f"{site}: {complaint}")
    return wrong


def judge(alerts: list[Json], pair: list[str], expected: Alerts, is_mended: bool) -> str | None:
    """Checks the alerts that have either event of `pair`, which are a trouble's beginning and its end."""
    heard = [alert for alert in alerts if alert["event"] in pair]
    events = [alert["event"] for alert in heard]
    so_far = pair if is_mended else pair[:1]
    allowed: dict[Alerts, list[list[str]]] = {
        Alerts.NEVER: [[]],
        Alerts.MAYBE: [[], so_far, pair],
        Alerts.ONCE: [so_far],
    }
    if events in allowed[expected]:
        return None
    return (
        f"the webhook should hear {so_far} {expected.value}, but heard {[alert['text'] for alert in heard]}"
    )
