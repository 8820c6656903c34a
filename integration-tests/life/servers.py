"""Throwaway servers on loopback, which can be restarted, backed up and restored."""

import os
import shutil
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from databases import USER, execute, make_folder, mariadb_program, postgres_program
from processes import Port, Process
from sessions import MysqlSession, PostgresSession, Session

START_SECONDS = 120


class Server(ABC):
    ORDERLY_END: signal.Signals

    def __init__(self, template: Path, folder: Path) -> None:
        execute(["cp", "-a", template, folder])
        self.folder = folder
        self._backup = folder.with_suffix(".backup")
        self._port = Port()
        self.port = self._port.number
        self._process = self._describe(folder.with_suffix(".log"))
        self._process.start()
        self._sessions: dict[str, Session] = {}

    @classmethod
    @abstractmethod
    def make_template(cls, folder: Path) -> None:
        """Makes a data folder with the superuser `app`. That is slow, so both ends start from one copy."""

    @abstractmethod
    def _describe(self, log: Path) -> Process: ...

    @abstractmethod
    def _connect(self) -> Session: ...

    def session(self, name: str, *settings: str) -> Session:
        """The superuser's connection of this name, which stays open until the server stops."""
        if name not in self._sessions:
            self._sessions[name] = self._connect_when_ready()
            self._sessions[name].run(*settings)
        return self._sessions[name]

    def _connect_when_ready(self) -> Session:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return self._connect()
            except ConnectionError as error:
                if self._process.has_ended_by_itself() or time.monotonic() > deadline:
                    log = "".join(line for _, line in self._process.lines[-10:])
                    raise ChildProcessError(f"the {self._process.name} is not running:\n{log}") from error
                time.sleep(0.05)

    def close_session(self, name: str) -> None:
        self._sessions.pop(name).close()

    def close_sessions(self) -> None:
        for name in list(self._sessions):
            self.close_session(name)

    @contextmanager
    def stopped(self, crashes: bool) -> Iterator[None]:
        self.close_sessions()
        if crashes:
            self._process.kill()
        else:
            self._process.signal(self.ORDERLY_END)
            self._process.reap()
        yield
        self._process.start()
        self._connect_when_ready().close()

    def restart(self, crashes: bool) -> None:
        with self.stopped(crashes):
            pass

    def back_up(self) -> None:
        with self.stopped(crashes=False):
            shutil.rmtree(self._backup, ignore_errors=True)
            execute(["cp", "-a", self.folder, self._backup])

    def restore(self) -> None:
        with self.stopped(crashes=True):
            shutil.rmtree(self.folder)
            execute(["cp", "-a", self._backup, self.folder])

    def close(self) -> None:
        self.close_sessions()
        self._process.kill()
        self._port.close()


class PostgresServer(Server):
    ORDERLY_END = signal.SIGINT
    # Only processes crash here, never the machine, so nothing needs a sync.
    SETTINGS = [
        "fsync=off",
        "full_page_writes=off",
        "wal_level=logical",
        "shared_buffers=32MB",
        "max_prepared_transactions=4",
        "jit=off",
    ]

    @classmethod
    def make_template(cls, folder: Path) -> None:
        make_folder(folder)
        options = ["-U", "app", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync", "--wal-segsize=1"]
        execute([postgres_program("initdb"), "-D", folder, *options], user=USER)
        alone: list[str | Path] = [postgres_program("postgres"), "--single", "-F", "-D", folder, "postgres"]
        execute(alone, "CREATE DATABASE life\n", USER)

    def _describe(self, log: Path) -> Process:
        address = ["-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        options = [*address, *(f"--{setting}" for setting in self.SETTINGS)]
        return Process([postgres_program("postgres"), "-D", self.folder, *options], log, USER, signal.SIGQUIT)

    def _connect(self) -> Session:
        return PostgresSession(self.port, "life")


class MariadbServer(Server):
    ORDERLY_END = signal.SIGTERM
    PROGRAM = "mariadbd"
    SMALL = ["--innodb-log-file-size=16M", "--innodb-buffer-pool-size=32M"]
    # A commit is written and not synced, which is enough where only the process crashes.
    SETTINGS = [
        "--bind-address=127.0.0.1",
        "--skip-name-resolve",
        "--socket=socket",
        "--log-bin=binlog",
        "--server-id=1",
        "--binlog-format=ROW",
        "--binlog-row-metadata=FULL",
        "--sync-binlog=0",
        "--innodb-flush-log-at-trx-commit=2",
        "--innodb-doublewrite=0",
        "--innodb-use-native-aio=0",
        "--secure-file-priv=",
    ]

    @classmethod
    def make_template(cls, folder: Path) -> None:
        make_folder(folder)
        execute([*cls._installer(), f"--datadir={folder}", *cls.SMALL], user=USER)
        # This runs at each start, and must leave nothing in the log.
        (folder / "init.sql").write_text(
            "SET sql_log_bin = 0;\n"
            "CREATE USER IF NOT EXISTS app;\n"
            "GRANT ALL ON *.* TO app WITH GRANT OPTION;\n"
        )

    @staticmethod
    def _installer() -> list[str]:
        return [mariadb_program("mariadb-install-db"), "--no-defaults", "--skip-test-db"]

    def _describe(self, log: Path) -> Process:
        places = [
            f"--datadir={self.folder}",
            f"--tmpdir={self.folder}",
            f"--init-file={self.folder}/init.sql",
        ]
        options = [*places, f"--port={self.port}", *self.SETTINGS, *self.SMALL]
        return Process([mariadb_program(self.PROGRAM), "--no-defaults", *options], log, USER)

    def _connect(self) -> Session:
        return MysqlSession(self.port)


class MysqlServer(MariadbServer):
    PROGRAM = "mysqld"
    SMALL = ["--innodb-redo-log-capacity=16M", "--innodb-buffer-pool-size=32M", "--performance-schema=off"]
    # The log's writer threads spin while they wait.
    SETTINGS = [*MariadbServer.SETTINGS, "--mysqlx=off", "--innodb-log-writer-threads=off"]

    @staticmethod
    def _installer() -> list[str]:
        return [mariadb_program("mysqld"), "--no-defaults", "--initialize-insecure"]


class Pgbouncer:
    """A pooler in transaction mode before one server. Consecutive transactions get different sessions."""

    def __init__(self, server: Server, users: list[str]) -> None:
        self._port = Port()
        self.port = self._port.number
        folder = server.folder.with_suffix(".pooler")
        make_folder(folder)
        (folder / "users").write_text("".join(f'"{user}" ""\n' for user in users))
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\nlife = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {folder}/users\n"
            "pool_mode = transaction\nmin_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 0\n"
            "log_connections = 0\nlog_disconnections = 0\n"
        )
        command: list[str | Path] = [os.environ["ROWFERRY_PGBOUNCER"], folder / "pgbouncer.ini"]
        self._process = Process(command, folder.with_suffix(".pooler-log"), USER)
        self._process.start()

    def restart(self) -> None:
        self._process.kill()
        self._process.start()
        deadline = time.monotonic() + START_SECONDS
        while not self._port.is_open():
            if self._process.has_ended_by_itself() or time.monotonic() > deadline:
                raise ChildProcessError("PgBouncer did not start")
            time.sleep(0.02)

    def close(self) -> None:
        self._process.kill()
        self._port.close()
