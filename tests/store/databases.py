"""A temporary PostgreSQL server on a private Unix socket."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


class PostgresServer:
    def __init__(self, binary_directory, directory):
        self._binary_directory, self._directory = binary_directory, directory
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
        if self._user:
            shutil.chown(directory, self._user)
        self._run_program("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")

    def start_server(self):
        options = f"-k {self._directory} -c listen_addresses='' -c shared_buffers=16MB"
        self._run_program("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "-t", "300", "start")

    def stop_server(self):
        self._run_program("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def create_database(self):
        import psycopg

        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(host=self._directory, user="test", dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"postgresql://test@/postgres?host={self._directory}&options=-csearch_path%3D{name}"

    def _run_program(self, program, *arguments):
        command = [self._binary_directory / program, *arguments]
        subprocess.run(command, cwd=self._directory, user=self._user, check=True, stdout=subprocess.DEVNULL)


def require_program(is_installed, name):
    """Skip the test if the program is missing, or fail it in CI."""
    if not is_installed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


@contextmanager
def run_postgres_server():
    initdb_paths = [*filter(None, [shutil.which("initdb")]), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    require_program(initdb_paths, "PostgreSQL")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # Unix socket paths have a length limit
        server = PostgresServer(Path(initdb_paths[0]).resolve().parent, directory)
        server.start_server()
        try:
            yield server
        finally:
            server.stop_server()
