"""PgBouncer in front of the tests' PostgreSQL server."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import pytest

from tests.support import postgres
from tests.support.waiting import until


@pytest.fixture
async def pgbouncer(blank_postgres):
    """The URL of a store behind a pool in transaction mode, with fewer servers than clients."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        pytest.skip("PgBouncer is not installed.")
    direct, port = urlsplit(blank_postgres), postgres.free_port()
    url = f"postgresql://postgres@127.0.0.1:{port}/pooled"

    async def answers():
        with suppress(OSError, asyncpg.PostgresError):
            await (await asyncpg.connect(url)).close()
            return True

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        settings = Path(folder, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\npooled = host=127.0.0.1 port={direct.port} "
            f"dbname={direct.path[1:]} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\nserver_login_retry = 0.1\n"
        )
        settings.chmod(0o644)
        with subprocess.Popen([program, "-q", settings], **postgres.UNPRIVILEGED) as pooler:
            try:
                await until(answers)
                yield url
            finally:
                pooler.kill()
