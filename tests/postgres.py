"""A real PostgreSQL server on loopback. Use it with `from postgres import postgres`."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres():
    """Yield a function that creates a database and returns its URL, including the password."""
    psycopg = pytest.importorskip("psycopg")
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not initdb_paths:
        pytest.skip("PostgreSQL is not installed (apt-get install postgresql)")
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    password, database_ids = secrets.token_hex(12), itertools.count()
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]

    # tmp_path is accessible only to its owner, and the server may run as another user.
    with tempfile.TemporaryDirectory(prefix="warplab-postgres-") as directory:

        def run_program(program, *arguments):
            command = [initdb_paths[-1].with_name(program), "--pgdata=data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        def create_database():
            name = f"test_{next(database_ids)}"
            with psycopg.connect(f"postgresql://{server}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"postgresql+psycopg://{server}/{name}"

        server = f"warplab:{password}@127.0.0.1:{port}"
        Path(directory, "password").write_text(password)
        if user:
            shutil.chown(directory, user)
        run_program(
            "initdb",
            *("--username=warplab", "--pwfile=password", "--auth=scram-sha-256"),
            *("--encoding=UTF8", "--no-locale", "--no-sync"),
        )
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")
        yield create_database
        run_program("pg_ctl", "stop", "--mode=immediate")
