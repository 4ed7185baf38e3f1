"""Workflows that put the page to the test."""

import asyncio
import enum
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal

import pydantic

import tarry
from tests.support.composing import Note

wf = tarry.Workflows()
outages = []


@dataclass
class Tip(tarry.BaseHook):
    cents: int = 0


class Priority(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    number: str


class Bank(pydantic.BaseModel):
    kind: Literal["bank"]
    account: int


class Claim(pydantic.BaseModel, tarry.BaseHook):
    amount: Decimal = pydantic.Field(gt=0)
    count: int = 1
    due: datetime | None = None
    priority: Priority = Priority.LOW
    pay_to: Card | Bank | None = None


class Code(pydantic.BaseModel, tarry.BaseHook):
    code: str
    due: datetime | None = None

    @pydantic.field_validator("code", mode="before")
    @classmethod
    def is_a_number(cls, code):
        if not code.isdigit():
            raise ValueError("a code has only digits")
        return code


@wf.step
async def endless() -> None:
    tarry.heartbeat({"page": 41})
    await asyncio.Event().wait()


@wf.step(concurrency=1)
async def limited() -> None:
    await asyncio.Event().wait()


@wf.step(queue="gpu")
async def render() -> None: ...


@wf.step
async def quick() -> None: ...


@wf.step(max_retries=0)
async def charge() -> str:
    if outages:
        raise OSError(outages.pop())
    return "charged"


@wf.step
async def refund() -> None: ...


@wf.workflow
async def busy(step: str = "endless") -> None:
    tarry.set_state({"phase": step})
    await {"endless": endless, "limited": limited, "render": render}[step]()


@wf.workflow
async def nap(seconds: float) -> None:
    await tarry.sleep(seconds)


@wf.workflow
async def listen(token: str) -> str:
    return (await Note.wait(token)).text


@wf.workflow
async def tips() -> list[int]:
    taken = []
    while -1 not in taken:
        async with Tip.wait("tips") as hook:
            taken.append((await hook).cents)
    return taken


@wf.workflow
async def claim() -> str:
    return repr(await Claim.wait("claim"))


@wf.workflow
async def coded() -> str:
    return (await Code.wait("code")).code


@wf.workflow
async def fails_on(token: str) -> None:
    raise ValueError((await Note.wait(token)).text)


@wf.workflow
async def saga() -> str:
    await quick()
    try:
        return await charge()
    except tarry.FatalError:
        await refund()
        raise


@wf.workflow
async def rounds(left: int) -> None:
    await quick()
    if left:
        await tarry.continue_as_new(left - 1)


@wf.workflow
async def timed() -> None:
    for step in [*[quick] * 25, endless]:
        async with asyncio.timeout(3600):
            await step()


@wf.workflow
async def grouped() -> None:
    raise ExceptionGroup("both", [ValueError("first"), ExceptionGroup("", [KeyError("second")])])


@wf.workflow
async def family(count: int) -> None:
    for _ in range(count):
        await tarry.start(nap.with_options(detached=True), 0)


@wf.workflow
async def chatty(token: str) -> None:
    async for _ in Note.wait(token):
        pass


@wf.workflow
async def enrol(code: Code) -> str:
    return code.code


@wf.workflow
async def counter() -> None:
    async for note in Note.wait("counter"):
        tarry.set_state({"last": note.text})


@wf.workflow
async def order(amount: Decimal, priority: Priority, note: str = "a default") -> str:
    return f"{amount} {priority.name} {note}"
