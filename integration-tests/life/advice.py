"""Does what an error's message says, as a user would who knows nothing else about rowferry."""

import re
import shlex
from collections.abc import Callable
from functools import partial

import yaml
from catalog import Table
from common_events import commit_all
from engine import LOADER
from findings import Fault, Finding
from flows import Job, Stop
from sessions import Refused
from templates import Blanks
from world import World

VERBS = "ALTER|CREATE|DELETE FROM|DROP|GRANT|SET GLOBAL|TRUNCATE|UPDATE|XA"
# A statement stands in backticks, or after "run" and up to the end of its clause.
STATEMENT = re.compile(
    rf"`((?:{VERBS}) [^`]+)`|\brun ((?:{VERBS}) .+?)(?=,? (?:and|or|on the|for it)\b|; |\. |\n|$)"
)
RESET = re.compile(r"`(rowferry reset\b[^`]*)`")
LOAD_KEY = re.compile(r"`((?:columns|key|drift|allow_empty): [^`]+)`")
LEAVE_OUT = re.compile(r'add "!\w+\.(\w+)" to `tables`')
GRANT = re.compile(r"\bgrant (it|SELECT|LOCK TABLES)\b")
RETYPE = re.compile(r"column `(\w+)`.*change the target's column")
SEE_FOREIGN_KEYS = "GRANT REFERENCES ON *.*"
RUN_AGAIN = re.compile(r"\b(run|try) (it )?again\b")

# Advice in words that leave no choice, with the statement that they describe. See `templates` for the blanks.
DESCRIBED = {
    "user BYPASSRLS": "ALTER ROLE {user} BYPASSRLS",
    "deferrable.*make it an ordinary one": (
        "ALTER TABLE {table} DROP CONSTRAINT {key_name}, ADD PRIMARY KEY ({key})"
    ),
    "give the source's table REPLICA IDENTITY FULL": "ALTER TABLE {table} REPLICA IDENTITY FULL",
    "drop the target('s)? table": "DROP TABLE {target}",
    "empty the target('s)? table": "DELETE FROM {target}",
}


class Adviser:
    """Follows the advice of one stop."""

    def __init__(self, world: World, job: Job, stop: Stop, meanwhile: Callable[[float], None]) -> None:
        self._world = world
        self._job = job
        self._stop = stop
        self._meanwhile = meanwhile

    def follow(self) -> None:
        """A reset comes last, since the other remedies prepare for the run that follows it."""
        message = self._stop.message.replace(SEE_FOREIGN_KEYS, f"{SEE_FOREIGN_KEYS} TO {LOADER}")
        actions: list[Callable[[], None]] = []
        for match in STATEMENT.finditer(message):
            actions.append(partial(self._run_statement, match[1] or match[2], self._stop.is_load))
        if misfit := RETYPE.search(message):
            # The message offers a reset too, which could not help while the source has the value.
            for action in actions or [partial(self._retype, misfit[1])]:
                action()
            return
        if not actions:
            for words, template in DESCRIBED.items():
                if re.search(words, message):
                    actions.append(partial(self._run_described, template))
        for match in LOAD_KEY.finditer(message):
            actions.append(partial(self._set_load_key, match[1]))
        if "set `allow_empty`" in message:
            actions.append(partial(self._set_load_key, "allow_empty: true"))
        if GRANT.search(message) and not self._stop.is_load:
            actions.append(self._grant)
        # A source that has lost its key and holds an id twice has no key that could be chosen.
        has_no_key = "choose a `key` that is unique" in message and not self._named_table().key
        if has_no_key or 'leave the table out with "!NAME"' in message:
            actions.append(self._give_up)
        if commands := RESET.findall(message):
            actions.append(partial(self._reset, self._stop.command or commands[0]))
        elif gone := LEAVE_OUT.search(message):
            actions.append(partial(self._leave_out, gone[1]))
        if not actions and not RUN_AGAIN.search(message):
            raise Finding(Fault.NO_ADVICE, message)
        for action in actions:
            action()

    def _run_described(self, template: str) -> None:
        table = self._named_table()
        target = self._world.engine.qualified(self._stop.flow.target_schema, table.name)
        has_target = any(
            (other.schema, other.name) == (self._stop.flow.target_schema, table.name)
            for other in self._world.engine.tables(self._world.target)
        )
        if "{target}" in template and not has_target:
            return
        statement = Blanks(self._world, table).fill(template.replace("{target}", target))
        self._run_statement(statement, on_target="{target}" in template)

    def _retype(self, name: str) -> None:
        table = self._named_table()
        target = self._world.engine.qualified(self._stop.flow.target_schema, table.name)
        columns = [column for column in table.columns if column.name == name]
        if not columns:
            raise Finding(Fault.BAD_ADVICE, f"the source has no such column: {self._stop.message}")
        self._run_statement(self._world.engine.retype(target, columns[0]), on_target=True)

    def _run_statement(self, statement: str, on_target: bool) -> None:
        end = "target" if on_target else "source"
        server = self._world.target if on_target else self._world.source
        if not on_target:
            # The statement may have to wait for them.
            commit_all(self._world)
        try:
            self._world.engine.admin(server).run(statement)
        except Refused as refusal:
            detail = f"the {end} refuses `{statement}` ({refusal}), from: {self._stop.message}"
            raise Finding(Fault.BAD_ADVICE, detail) from refusal
        self._world.record(f"/* advice, on the {end} */ {statement};")

    def _set_load_key(self, text: str) -> None:
        self._world.record(f"-- advice: the load gets `{text}`")
        load = self._stop.flow.load
        for key, value in yaml.safe_load(text).items():
            known = load.get(key)
            load[key] = known | value if isinstance(known, dict) else value

    def _leave_out(self, name: str) -> None:
        self._world.record(f"-- advice: `tables` leaves out {name}, for as long as there is no such table")
        self._stop.flow.left_out.add(name)

    def _give_up(self) -> None:
        name = self._named_table().name
        self._world.record(f"-- advice: `tables` leaves out {name}")
        self._stop.flow.given_up.add(name)

    def _grant(self) -> None:
        self._world.record("-- advice: the users get the grants that the manual asks for")
        self._world.engine.grant(self._world.source)

    def _named_table(self) -> Table:
        tables = {table.name: table for table in self._world.tables if self._stop.flow.copies(table)}
        # A message starts with all the tables of its step, and then comes to the one at fault.
        names = re.findall(r"\.[`\"]?(\w+)", self._stop.message.split("; ")[0])
        for name in [*reversed(names), self._stop.flow.name]:
            if name in tables:
                return tables[name]
        raise Finding(Fault.NO_ADVICE, f"no table is named in: {self._stop.message}")

    def _reset(self, command: str) -> None:
        arguments = shlex.split(command)[1:]
        if self._job.file not in arguments:
            # The first release leaves the job's name to the user.
            arguments = ["reset", self._job.file]
        self._world.record(f"-- advice: rowferry {shlex.join(arguments)}")
        status, _, errors = self._job.command(arguments, self._meanwhile)
        if status != 0:
            raise Finding(Fault.BAD_ADVICE, f"`{command}` failed: {errors.strip()}")
