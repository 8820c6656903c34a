"""The database servers of the fleet. They are the life campaign's, with room and passwords for many sites."""

from contextlib import ExitStack
from pathlib import Path

from servers import MariadbServer, PostgresServer, Server


class ManySitesPostgres(PostgresServer):
    SETTINGS = [
        *PostgresServer.SETTINGS,
        "max_connections=400",
        "max_replication_slots=100",
        "max_wal_senders=100",
        # A debug binary would spend most of its time on SCRAM, since it connects for each step.
        "password_encryption=md5",
    ]

    @classmethod
    def make_template(cls, folder: Path) -> None:
        super().make_template(folder)
        (folder / "pg_hba.conf").write_text(
            "host all app 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n"
        )


KINDS: dict[str, type[Server]] = {"postgres": ManySitesPostgres, "mariadb": MariadbServer}


class Servers:
    """Starts each server when it is first asked for."""

    def __init__(self, folder: Path, ending: ExitStack) -> None:
        self._folder = folder
        self._ending = ending
        self._started: dict[tuple[str, str], Server] = {}

    def get(self, engine: str, owner: str) -> Server:
        if (engine, owner) not in self._started:
            template = self._folder / f"template-{engine}"
            if not template.exists():
                KINDS[engine].make_template(template)
            server = KINDS[engine](template, self._folder / f"{engine}-of-{owner}")
            self._ending.callback(server.close)
            self._started[engine, owner] = server
        return self._started[engine, owner]
