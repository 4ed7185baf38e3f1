"""A real reverse proxy."""

import asyncio
import shutil
from contextlib import asynccontextmanager, suppress

from tests.support.postgres import free_port
from tests.support.waiting import until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
_KINDS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@asynccontextmanager
async def proxy(folder, location, target):
    """Its port. On its defaults, it replaces `Host`, and the location with the target's path."""
    port, settings = free_port(), folder / "nginx.conf"
    paths = " ".join(f"{kind}_temp_path {folder};" for kind in _KINDS)
    settings.write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; {paths}
            server {{ listen 127.0.0.1:{port}; location {location} {{ proxy_pass {target}; }} }}
        }}
    """)

    async def is_up():
        with suppress(ConnectionError):
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
            return True

    child = await asyncio.create_subprocess_exec(NGINX, "-e", "stderr", "-c", settings)
    try:
        await until(is_up)
        yield port
    finally:
        child.kill()
        await child.wait()
