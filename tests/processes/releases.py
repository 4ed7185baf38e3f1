"""A subscription service as it should be, and as five bad deploys have it."""

from dataclasses import dataclass

import tarry
from tests.processes import app


@dataclass
class Usage(tarry.BaseHook):
    serial: int


@dataclass
class UsageWithUnit(tarry.BaseHook):
    serial: int
    unit: str


def release(mistake=None):
    wf = tarry.Workflows()

    @wf.step
    async def audit() -> None: ...

    @wf.step(name="collect_fee" if mistake == "renamed step" else "charge_fee", max_retries=0)
    async def charge_fee(customer: str) -> None:
        app.record("fee", customer=customer)

    @wf.step(max_retries=0)
    async def bill(customer: str, serial: int) -> int:
        app.record("bill", customer=customer, serial=serial)
        return serial

    async def subscription(customer: str) -> list[int]:
        if mistake == "inserted step":
            await audit()
        await charge_fee(customer)
        billed = []
        async with (UsageWithUnit if mistake == "required field" else Usage).wait(customer) as hook:
            async for usage in hook:
                if (serial := usage.serail if mistake == "typo" else usage.serial) < 0:
                    return billed
                billed.append(await bill(customer, serial))

    async def listener(customer: str) -> list[int]:
        if mistake == "inserted step":
            await audit()
        await charge_fee(customer)
        billed = []
        async for request in tarry.webhook():
            if (serial := request.jsno() if mistake == "typo" else request.json()) < 0:
                return billed
            billed.append(await bill(customer, serial))

    if mistake != "removed workflow":
        wf.workflow(subscription)
        wf.workflow(listener)
    return wf
