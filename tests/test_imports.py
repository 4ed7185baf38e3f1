"""What a program pays for by importing tarry."""

import subprocess
import sys

OPTIONAL = {
    *("asyncpg", "cryptography", "opentelemetry", "uvloop"),
    *("httptools", "jinja2", "prometheus_client", "starlette", "uvicorn", "watchfiles"),
    *("agents", "django", "psycopg", "pydantic_ai", "sqlalchemy"),
}
PROGRAM = """
import asyncio, sys, tarry
wf = tarry.Workflows()
@wf.workflow
async def flow() -> None: ...
async def main():
    async with tarry.Worker(wf):
        await (await tarry.start(flow)).return_value()
asyncio.run(main())
print(*sys.modules)
"""


def test_a_run_on_sqlite_loads_no_optional_package(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True)
    assert "tarry.worker" in printed.split()
    assert OPTIONAL & {*printed.split()} == set()
