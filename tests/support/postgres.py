"""A throw-away PostgreSQL server, from the installed binaries."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg

MISSING = "PostgreSQL's server binaries (initdb, pg_ctl) are not installed: its tests were skipped."
# PostgreSQL refuses to run as root.
UNPRIVILEGED = {"user": "nobody"} if os.geteuid() == 0 else {}
_CLEAR_UP = 'read line; "$0" -D "$1/data" -w -m immediate stop; rm -rf "$1"'


def binaries():
    on_path = shutil.which("initdb")
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(on_path or found[-1]).resolve().parent if on_path or found else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, *, durable=True):
        self.folder = Path(tempfile.mkdtemp(prefix="tarry-postgres-"))
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' "
            f"-c max_connections=300 -c fsync={'on' if durable else 'off'}"
        )
        if UNPRIVILEGED:
            shutil.chown(self.folder, **UNPRIVILEGED)
        # A process of its own clears up, so that a test run that is killed leaves no server.
        self._janitor = subprocess.Popen(
            ["sh", "-c", _CLEAR_UP, binaries() / "pg_ctl", self.folder],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            **UNPRIVILEGED,
        )
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()

    def _run(self, program, *arguments, check=True):
        command = [binaries() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(
            command, cwd=self.folder, check=check, stdout=subprocess.DEVNULL, **UNPRIVILEGED
        )

    def start(self):
        self._run("pg_ctl", "-w", "-l", self.folder / "log", "-o", self._options, "start")

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "-w", "-m", mode, "stop", check=False)

    def take_replica(self):
        backup = ["-D", self.folder / "replica", "-d", self.url, "--checkpoint=fast", "--no-sync"]
        subprocess.run([binaries() / "pg_basebackup", *backup], cwd="/", check=True, **UNPRIVILEGED)

    def fail_over(self):
        """The replica takes the server's place, without what has been committed since."""
        self.stop()
        shutil.rmtree(self.folder / "data")
        (self.folder / "replica").rename(self.folder / "data")
        self.start()

    def remove(self):
        self._janitor.communicate(b"\n")


def throw_away_server():
    if binaries() is not None:
        return Server(durable=False)
    if os.environ.get("TARRY_REQUIRE_POSTGRES"):
        raise SystemExit("TARRY_REQUIRE_POSTGRES is set, and PostgreSQL is not installed.")
    return None


def execute(url, statement):
    async def run():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(statement)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:  # the caller may have a loop running
        thread.submit(asyncio.run, run()).result()


def empty(url):
    """Deletes every row, which is much quicker than making the schema anew for each test."""
    execute(
        url,
        """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid();
        DO $$ DECLARE name text; BEGIN
            FOR name IN
                SELECT tablename FROM pg_tables WHERE schemaname = 'tarry' AND tablename <> 'format'
            LOOP EXECUTE 'DELETE FROM tarry.' || name; END LOOP;
        END $$
        """,
    )
