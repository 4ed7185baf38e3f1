"""Imports for many tenants, where one tenant's large import holds up nobody else's."""

import asyncio
import tempfile
from pathlib import Path

import tarry

wf = tarry.Workflows()
crm = tarry.Limit("crm", concurrency=4)  # all tenants share the connections to the CRM
imported: list[str] = []


@wf.step(limit=crm)
async def import_row(tenant: str, row: int) -> None:
    await asyncio.sleep(0.02)
    imported.append(tenant)


@wf.workflow(concurrency=1, per="tenant")  # a tenant's next import waits for its last
async def import_file(tenant: str, rows: int) -> int:
    await asyncio.gather(*(import_row(tenant, row) for row in range(rows)))
    return rows


async def submit(tenant: str, rows: int, priority: int = 0) -> tarry.Run[int]:
    flow = import_file.with_options(group=tenant, priority=priority)
    return await tarry.start(flow, tenant, rows)


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"):
            large, again = await submit("megacorp", 1000), await submit("megacorp", 10)
            while not imported:
                await asyncio.sleep(0.01)

            small = [await submit(tenant, 5) for tenant in ("bakery", "florist")]
            urgent = await submit("clinic", 20, priority=1)
            for run in (urgent, *small):
                await run.return_value()
            print("the clinic, the bakery and the florist are done")
            print(f"megacorp's first import is {await large.status()}")
            print(f"its second is {await again.status()}")

            await crm.set(concurrency=100)  # the CRM has been given more room
            print(f"megacorp has {await large.return_value() + await again.return_value()} rows")


if __name__ == "__main__":
    asyncio.run(main())
