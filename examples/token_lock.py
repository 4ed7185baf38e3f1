"""A token as a lock: only one hook can claim it, so only one deploy of a service runs at a time."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tarry

wf = tarry.Workflows()


@dataclass
class Verified(tarry.BaseHook):
    pass


@wf.step
async def roll_out(service: str, version: str) -> None:
    print(f"rolling out {service} {version}")


@wf.workflow
async def deploy(service: str, version: str) -> str:
    # The lock is freed when the block is left, however that happens. A crash does not free it.
    async with Verified.wait(token=f"deploy:{service}", metadata=version) as lock:
        if await lock.get_conflict():
            return f"{version} refused: another deploy holds the lock"
        await roll_out(service, version)
        await lock
    return f"{version} deployed"


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"):
            first = await tarry.start(deploy, "api", "v1")
            holder = await tarry.get_hook_by_token("deploy:api", wait="30s")

            second = await tarry.start(deploy, "api", "v2")
            refusal = await second.return_value()

            await Verified().resume(holder)
            print(await first.return_value())
            print(f"meanwhile {refusal}, for {holder.metadata}")

            again = await tarry.start(deploy, "api", "v2")
            await Verified().resume("deploy:api", wait="30s")
            print(await again.return_value())


if __name__ == "__main__":
    asyncio.run(main())
