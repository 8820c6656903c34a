"""The jobs that faults are thrown at: one transfer, perhaps a map, and one load."""

from dataclasses import asdict, dataclass

from client import Json

MODES = ["extract", "cursor", "journal", "diff"]
PAIRS = [
    *((mode, "insert") for mode in ["cursor", "journal", "extract"]),
    ("journal", "apply"),
    ("diff", "apply"),
    ("extract", "replace"),
    ("cursor", "scd"),
    ("extract", "upsert"),
    ("cursor", "update"),
    ("extract", "delete"),
    ("diff", "scd"),
    ("journal", "scd"),
    ("cursor", "upsert"),
    ("extract", "scd"),
    ("cursor", "delete"),
    ("extract", "update"),
    ("diff", "insert"),
    # Once more, since these show a doubled or a lost batch best.
    ("cursor", "insert"),
    ("journal", "insert"),
    ("journal", "apply"),
    ("diff", "apply"),
]


@dataclass(frozen=True)
class Limits:
    wait: str = "5m"
    timeout: str = "10m"


@dataclass(frozen=True)
class Job:
    # Also that of its source table and its target.
    name: str
    mode: str
    load: str
    source: str
    target: str
    loads_on_site: bool = False
    has_map: bool = False
    # Several segments, so that its load starts before the seal and its transfer has something to resume.
    is_large: bool = False
    resumes: bool = False
    # Its segment crosses the link in several pieces, however fast that is.
    has_long_rows: bool = False

    def sends_changes(self) -> bool:
        return self.mode in ("journal", "diff")

    def has_server_source(self) -> bool:
        return self.source != "sqlite"

    def has_server_target(self) -> bool:
        return self.target not in ("sqlite", "avro")

    def document(self, limits: Limits) -> Json:
        policy = {"retries": 6, **asdict(limits)}
        transfer: Json = {"transfer": "read", "agent": "site", "from": f"source-{self.source}"}
        transfer |= {"cursor": "stamp"} if self.mode == "cursor" else {}
        transfer |= {"mode": self.mode} if self.sends_changes() else {}
        transfer |= {"table": self.name} | ({"resume": "key"} if self.resumes else {})
        maps: list[Json] = [{"map": "shape", "set": {"cents": "cents + 1"}}] if self.has_map else []
        load: Json = {"load": "write", "to": f"target-{self.target}", "type": self.load}
        load |= {"file": f"{self.name}.avro"} if self.target == "avro" else {"table": self.name}
        load |= {"agent": "site"} if self.loads_on_site else {}
        if (self.mode, self.load) == ("extract", "scd"):
            load["scd"] = {"close_missing": True}
        return {"name": self.name, "steps": [step | policy for step in [transfer, *maps, load]]}

    def __str__(self) -> str:
        traits = [trait for trait, value in vars(self).items() if value is True]
        return ", ".join(
            [f"{self.name}: {self.mode} {self.load}", f"{self.source} to {self.target}", *traits]
        )
