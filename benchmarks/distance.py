"""Puts far_away.c in front of a PostgreSQL server on this machine."""

import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

SOURCE = Path(__file__).with_name("far_away.c")
ROUND_TRIP_MICROSECONDS = 1000


@dataclass
class Distant:
    url: str
    proxy: subprocess.Popen

    def round_trips(self) -> int:
        self.proxy.send_signal(signal.SIGUSR1)
        return int(self.proxy.stdout.readline())


@contextmanager
def far_away(url: str) -> Iterator[Distant]:
    server = urlsplit(url)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    user, at, _ = server.netloc.rpartition("@")
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "far_away")
        subprocess.run(["cc", "-O2", "-pthread", "-o", program, SOURCE], check=True)
        words = [program, *map(str, (port, server.port or 5432, ROUND_TRIP_MICROSECONDS))]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as proxy:
            try:
                proxy.stdout.readline()  # it is listening
                yield Distant(server._replace(netloc=f"{user}{at}127.0.0.1:{port}").geturl(), proxy)
            finally:
                proxy.kill()
