"""A PostgreSQL server on loopback, in a temporary directory, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "never-to-be-shown"
WHY_MISSING = "PostgreSQL's initdb is neither on the PATH nor in /usr/lib/postgresql/*/bin"


def find_programs():
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return initdb and Path(initdb).resolve().parent


class Postgres:
    def __init__(self, directory, settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._directory = Path(directory)
        self._used = set()
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(directory, self._user)
        self._run("initdb", "--username=wow", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8")
        with (self._directory / "data/postgresql.conf").open("a") as file:
            print(f"port = {self.port}\nlisten_addresses = '127.0.0.1'", file=file)
            print("unix_socket_directories = ''", *settings, sep="\n", file=file)

    def url(self, schema=None, *, user="wow", port=None, **parameters):
        parameters |= {"schema": schema} if schema else {}
        query = "&".join(f"{name}={value}" for name, value in parameters.items())
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{port or self.port}/postgres?{query}"

    def execute(self, statement, *arguments):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement, arguments or None)
            return cursor.fetchall() if cursor.description else None

    def emptied(self, schema):
        """A URL with nothing stored under it. This is far quicker than making tables anew."""
        if schema in self._used:
            tables = "records", "rows", "receipts", "nodes", "members", "leases", "messages"
            deletes = "".join(f"DELETE FROM {schema}.{table}; " for table in tables)
            with suppress(psycopg.errors.UndefinedTable):
                self.execute(f"{deletes} UPDATE {schema}.counter SET position = 0")
        self._used.add(schema)
        return self.url(schema)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self._directory / "log")

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run(self, program, *arguments):
        subprocess.run(
            [find_programs() / program, *arguments, "-D", self._directory / "data"],
            user=self._user,
            cwd=self._directory,
            stdout=subprocess.DEVNULL,
            check=True,
        )


@contextmanager
def running_postgres(*settings):
    with tempfile.TemporaryDirectory(prefix="wow-postgres-") as directory:
        server = Postgres(directory, settings)
        server.start()
        try:
            yield server
        finally:
            server.crash()
