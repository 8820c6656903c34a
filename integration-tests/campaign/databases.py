"""Throwaway database servers, read and written with their own clients and not through their relays."""

import os
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from processes import Port, Process
from promises import happens
from relay import Relay

# The servers refuse to run as root.
USER = 65534 if os.geteuid() == 0 else None


def postgres_program(name: str) -> Path:
    return Path(os.environ["ROWFERRY_PG_BIN"], name)


def mariadb_program(name: str) -> str:
    return shutil.which(name, path=os.environ["ROWFERRY_MYSQL_PATH"]) or name


def make_folder(folder: Path) -> None:
    folder.mkdir()
    if USER is not None:
        os.chown(folder, USER, -1)


def execute(command: list[str | Path], text: str = "", user: int | None = None) -> str:
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", user=user, cwd="/")
    if done.returncode != 0:
        raise ChildProcessError(f"{command[0]} failed: {done.stderr or done.stdout}")
    return done.stdout


class Server(ABC):
    """Making a data folder is slow, so each server starts from a copy of a template."""

    # Each query gives a line for each thing of rowferry's: that an ended run must not leave, and that a
    # deleted job must not.
    TRANSIENT: str
    LASTING: str
    TABLES: str
    ORDERLY_END: signal.Signals

    def __init__(self, template: Path, folder: Path, log: Path) -> None:
        execute(["cp", "-a", template, folder])
        self._port = Port()
        self.relay = Relay(self._port.number)
        self._process = self._describe(folder, log)
        self._process.start()

    @staticmethod
    @abstractmethod
    def make_template(folder: Path) -> None: ...

    @abstractmethod
    def _describe(self, folder: Path, log: Path) -> Process: ...

    @abstractmethod
    def _client(self) -> list[str | Path]: ...

    @staticmethod
    @abstractmethod
    def url(port: int) -> str: ...

    def sql(self, text: str) -> list[str]:
        """Rows on lines, columns between bars."""
        return execute(self._client(), text).replace("\t", "|").splitlines()

    def await_ready(self) -> None:
        def answers() -> bool:
            try:
                return self._port.is_open() and self.sql("SELECT 1") == ["1"]
            except ChildProcessError:
                return False

        if not happens(answers, 120):
            raise TimeoutError(f"{self._process.name} did not start")

    def restart(self, crashes: bool) -> None:
        if crashes:
            self._process.kill()
        else:
            self._process.signal(self.ORDERLY_END)
        # Or the relay would go on to deliver what it has buffered.
        self.relay.cut()
        if not crashes:
            self._process.reap()
        self._process.start()
        self.await_ready()

    def close(self) -> None:
        self._process.kill()
        self.relay.close()
        self._port.close()


class Postgres(Server):
    TRANSIENT = """
        SELECT 'a session that is ' || state FROM pg_stat_activity WHERE usename = 'rowferry' AND datid > 0;
        SELECT 'the prepared transaction ' || gid FROM pg_prepared_xacts;
        SELECT 'the temporary table ' || relname FROM pg_class WHERE relpersistence = 't';
        SELECT 'the temporary slot ' || slot_name FROM pg_replication_slots WHERE temporary"""
    LASTING = """
        SELECT 'the slot ' || slot_name FROM pg_replication_slots;
        SELECT 'the publication ' || pubname FROM pg_publication"""
    TABLES = "SELECT tablename FROM pg_tables WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
    ORDERLY_END = signal.SIGINT

    @staticmethod
    def make_template(folder: Path) -> None:
        make_folder(folder)
        options = ["-U", "campaign", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        execute([postgres_program("initdb"), "-D", folder, "--wal-segsize=1", *options], user=USER)
        alone: list[str | Path] = [postgres_program("postgres"), "--single", "-F", "-D", folder, "postgres"]
        execute(alone, "CREATE ROLE rowferry SUPERUSER LOGIN\n", USER)

    def _describe(self, folder: Path, log: Path) -> Process:
        # Only processes crash here, never the machine, so nothing needs a sync.
        settings = ["fsync=off", "wal_level=logical", "shared_buffers=16MB", "max_prepared_transactions=4"]
        address = ["-p", str(self._port.number), "-h", "127.0.0.1", "-k", ""]
        options = [*address, *(f"--{setting}" for setting in settings)]
        return Process([postgres_program("postgres"), "-D", folder, *options], log, USER, signal.SIGQUIT)

    def _client(self) -> list[str | Path]:
        options = ["-XqAt", "-v", "ON_ERROR_STOP=1", "-P", "null=NULL", "-d"]
        place = f"host=127.0.0.1 port={self._port.number} user=campaign dbname=postgres client_encoding=UTF8"
        return [postgres_program("psql"), *options, f"{place} sslmode=disable gssencmode=disable"]

    @staticmethod
    def url(port: int) -> str:
        return f"postgres://rowferry@127.0.0.1:{port}/postgres?sslmode=disable"


class Mariadb(Server):
    TRANSIENT = """
        SELECT concat('a session in ', command) FROM information_schema.processlist
            WHERE user = 'rowferry' AND command <> 'Binlog Dump';
        XA RECOVER"""
    LASTING = "DO 0"
    TABLES = "SHOW TABLES"
    ORDERLY_END = signal.SIGTERM
    SMALL = ["--innodb-log-file-size=16M", "--innodb-buffer-pool-size=32M"]

    @staticmethod
    def make_template(folder: Path) -> None:
        make_folder(folder)
        install = [mariadb_program("mariadb-install-db"), "--no-defaults", "--skip-test-db"]
        execute([*install, f"--datadir={folder}", *Mariadb.SMALL], user=USER)
        (folder / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS lab CHARACTER SET utf8mb4;\n"
            "CREATE USER IF NOT EXISTS campaign, rowferry;\n"
            "GRANT ALL ON *.* TO campaign, rowferry;\n"
        )

    def _describe(self, folder: Path, log: Path) -> Process:
        places = [f"--datadir={folder}", "--socket=socket", f"--init-file={folder}/init.sql"]
        address = ["--bind-address=127.0.0.1", f"--port={self._port.number}", "--skip-name-resolve"]
        journal = ["--log-bin=binlog", "--server-id=1", "--binlog-format=ROW", "--binlog-row-metadata=FULL"]
        options = [*places, f"--tmpdir={folder}", *address, *journal, "--sync-binlog=1", *self.SMALL]
        return Process([mariadb_program("mariadbd"), "--no-defaults", *options], log, USER)

    def _client(self) -> list[str | Path]:
        options = ["--no-defaults", "-NBr", "--default-character-set=utf8mb4", "-ucampaign", "-h127.0.0.1"]
        return [mariadb_program("mariadb"), *options, f"-P{self._port.number}", "lab"]

    @staticmethod
    def url(port: int) -> str:
        return f"mysql://rowferry@127.0.0.1:{port}/lab?ssl-mode=DISABLED"
