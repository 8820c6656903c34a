"""What must be gone when a run has succeeded, and when its job is deleted."""

from ends import Source, Target
from lab import Lab
from promises import Broken, happens


def find(lab: Lab, source: Source, target: Target, is_deleted: bool) -> list[str]:
    files = [*lab.site.files("spool"), *lab.site.files("spill"), *lab.hub.files("spill")]
    work, marks = lab.hub.files("work"), lab.hub.data / "work/_marks"
    # A cursor keeps what it knows of the rows at its position, under the one run that read them.
    keepers = {file.relative_to(marks).parts[0] for file in work if file.is_relative_to(marks)}
    files += [file for file in work if is_deleted or len(keepers) > 1 or not file.is_relative_to(marks)]
    server = source.server
    on_source = server.sql(f"{server.TRANSIENT}; {server.LASTING}" if is_deleted else server.TRANSIENT)
    return [
        *(str(file.relative_to(lab.folder)) for file in files),
        *(f"{thing} on the source" for thing in on_source),
        *(f"{thing} in the target" for thing in target.leftovers()),
    ]


def check(lab: Lab, source: Source, target: Target, is_deleted: bool, patience: float = 40) -> None:
    """The patience is for an agent that has to dial again before it learns that its lease is over."""
    if not happens(lambda: not find(lab, source, target, is_deleted), patience):
        raise Broken(f"left behind: {', '.join(find(lab, source, target, is_deleted)[:6])}")
