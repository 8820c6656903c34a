"""A throwaway target database of each engine, behind one face."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import servers


@dataclass
class Engine:
    name: str
    url: str
    # Runs statements, and gives the last one's rows on lines, with bars between their columns.
    sql: Callable[[str], str]
    # The server's process, unless that is the benchmark's PostgreSQL or there is none.
    server: servers.Process | None = None


def postgres(database: servers.Postgres) -> Engine:
    database.sql("postgres", "CREATE DATABASE target")
    return Engine("PostgreSQL", database.url("target"), lambda text: database.sql("target", text))


@contextmanager
def sqlite() -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "target.db")

        def sql(text: str) -> str:
            with closing(sqlite3.connect(path)) as database, database:
                rows = [database.execute(statement).fetchall() for statement in text.split(";")][-1]
            return "\n".join("|".join(map(str, row)) for row in rows)

        yield Engine("SQLite", f"sqlite://{path}", sql)


def mysql_program(name: str) -> str:
    found = shutil.which(name, path=os.environ["ROWFERRY_MYSQL_PATH"])
    if found is None:
        raise SystemExit(f"{name} is not in ROWFERRY_MYSQL_PATH")
    return found


@contextmanager
def mysql() -> Iterator[Engine]:
    """MariaDB with default settings, or MySQL if ROWFERRY_TEST_MYSQL is set."""
    is_mariadb = not os.environ.get("ROWFERRY_TEST_MYSQL")
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), servers.free_port()
        common = [
            "--no-defaults",
            f"--datadir={folder}/data",
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]
        if is_mariadb:
            install = [mysql_program("mariadb-install-db"), *common, "--skip-test-db"]
            serve = [mysql_program("mariadbd"), *common]
        else:
            install = [mysql_program("mysqld"), *common, "--initialize-insecure"]
            serve = [mysql_program("mysqld"), *common, "--mysqlx=off"]
        subprocess.run(install, check=True, capture_output=True)
        (folder / "init.sql").write_text(
            "CREATE DATABASE target;\nCREATE USER bench;\nGRANT ALL ON *.* TO bench;\n"
        )
        serve += [f"--socket={folder}/socket", f"--init-file={folder}/init.sql", "--skip-name-resolve"]
        serve += ["--bind-address=127.0.0.1", f"--port={port}"]
        client = [
            mysql_program("mysql"),
            "--no-defaults",
            "-NB",
            "-h127.0.0.1",
            f"-P{port}",
            "-ubench",
            "target",
        ]

        def sql(text: str) -> str:
            return subprocess.check_output([*client, "-e", text], text=True).strip().replace("\t", "|")

        with (folder / "log").open("w") as log, subprocess.Popen(serve, stdout=log, stderr=log) as process:
            try:
                is_up = [*client, "-e", "DO 1"]
                servers.wait_until(
                    "MySQL", lambda: subprocess.run(is_up, capture_output=True).returncode == 0
                )
                url = f"mysql://bench@127.0.0.1:{port}/target?sslmode=disable"
                yield Engine("MariaDB" if is_mariadb else "MySQL", url, sql, servers.Process(process.pid))
            finally:
                process.kill()
