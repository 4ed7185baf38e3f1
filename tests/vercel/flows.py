"""Workflows that run on tarry and, with the import changed, on vercel-workflow."""

import asyncio
import enum
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pydantic

import tarry as workflow

wf = workflow.Workflows()
CANCELLED_STEPS = []


@dataclass
class Note(workflow.BaseHook):
    text: str


class Vote(pydantic.BaseModel, workflow.BaseHook):
    voter: str
    stars: int


@dataclass
class Line:
    sku: str
    count: int


class Order(pydantic.BaseModel):
    lines: list[Line]
    total: Decimal


class Colour(enum.StrEnum):
    RED = "red"


@workflow.serializable
class Point:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def _workflow_serialize(self):
        return {"x": self.x, "y": self.y}

    @classmethod
    def _workflow_deserialize(cls, data):
        return cls(data["x"], data["y"])


@wf.step
async def add(a: int, b: int = 1) -> int:
    return a + b


@wf.step
async def echo(value):
    return value


@wf.workflow
async def in_a_row(n: int) -> list[int]:
    return [await add(n), await add(n, 10), await add(b=100, a=n)]


@wf.workflow
async def side_by_side() -> list[int]:
    first = await asyncio.gather(*(add(n) for n in range(3)))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(add(n, n)) for n in first]
    return [task.result() for task in tasks]


@wf.step
async def second_time_lucky() -> list:
    info = workflow.get_step_metadata()
    if info.attempt == 1:
        raise workflow.RetryableError("not yet", retry_after="10ms")
    return [info.attempt, info.run_id, info.step_started_at.tzinfo is not None]


@wf.workflow
async def retried() -> list:
    return await second_time_lucky()


@wf.step(max_retries=1)
async def hopeless() -> None:
    attempt = workflow.get_step_metadata().attempt
    raise workflow.RetryableError(f"attempt {attempt}", retry_after="10ms")


@wf.step(max_retries=0)
async def broken() -> None:
    raise ValueError("no good")


@wf.step
async def fatal() -> None:
    raise workflow.FatalError(f"attempt {workflow.get_step_metadata().attempt}")


@wf.workflow
async def catches(name: str) -> list[str]:
    try:
        await {"hopeless": hopeless, "broken": broken, "fatal": fatal}[name]()
    except workflow.FatalError as error:
        return [str(error), type(error.__cause__).__name__]
    return []


@wf.workflow
async def raises() -> None:
    raise ValueError("bad order")


@wf.workflow
async def lets_a_step_fail() -> None:
    await fatal()


@wf.workflow
async def some_fail() -> list[str]:
    outcomes = await asyncio.gather(add(1), fatal(), return_exceptions=True)
    return [type(outcome).__name__ for outcome in outcomes]


@wf.workflow
async def naps() -> bool:
    began = workflow.now()
    await workflow.sleep("20ms")
    await workflow.sleep(timedelta(milliseconds=20))
    await workflow.sleep(0.02)
    await workflow.sleep(workflow.now() + timedelta(milliseconds=20))
    await asyncio.sleep(0.02)
    return workflow.now() - began >= timedelta(milliseconds=90)


@wf.workflow
async def chance() -> list[bool]:
    drawn, moment = workflow.random().random(), workflow.time_ns()
    back = await echo([drawn, str(moment)])
    return [back == [drawn, str(moment)], drawn != workflow.random().random()]


@wf.workflow
async def about_itself() -> list:
    info = workflow.get_workflow_metadata()
    return [info.run_id, info.workflow_name.endswith("about_itself")]


@wf.workflow
async def one_note(token: str) -> str:
    return (await Note.wait(token=token, metadata={"for": "alice"})).text


@wf.workflow
async def until_done(token: str) -> list[str]:
    texts = []
    async with Note.wait(token=token) as hook:
        async for note in hook:
            if note.text == "done":
                break
            texts.append(await echo(note.text))
    return texts


@wf.workflow
async def ballot(token: str) -> Vote:
    return await Vote.wait(token=token)


@wf.workflow
async def generated_token() -> str:
    hook = Note.wait()
    await hook.get_conflict()
    await workflow.set_attributes(token=hook.token)
    return (await hook).text


@wf.workflow
async def contender(token: str) -> list:
    hook = Note.wait(token=token)
    owner = await hook.get_conflict()
    try:
        await hook
    except workflow.HookConflictError as error:
        return [owner.run_id, error.conflicting_run_id, error.token]
    return []


@wf.workflow
async def reclaims(token: str) -> list:
    async with Note.wait(token=token) as first:
        free_at_first = await first.get_conflict() is None
    async with Note.wait(token=token) as second:
        return [free_at_first, await second.get_conflict() is None]


@wf.workflow
async def after_disposal(token: str) -> list:
    hook = Note.wait(token=token)
    await hook.get_conflict()
    hook.dispose()
    rest = [note async for note in hook]
    try:
        await hook
    except workflow.HookDisposedError as error:
        return [rest, error.token]
    return []


@wf.workflow
async def impatient(token: str) -> str:
    try:
        return (await asyncio.wait_for(Note.wait(token=token), 0.05)).text
    except TimeoutError:
        return "too late"


@wf.workflow
async def passes_on(value):
    return await echo(value)


@wf.step
async def doubled(order: Order) -> Order:
    lines = [Line(line.sku, 2 * line.count) for line in order.lines]
    return Order(lines=lines, total=2 * order.total)


@wf.workflow
async def doubles(order: Order) -> Order:
    return await doubled(order)


@wf.workflow
async def paints(colour: Colour) -> Colour:
    return colour


@wf.workflow
async def mirrors(point: Point) -> Point:
    return await echo(Point(point.y, point.x))


@wf.step(max_retries=0)
async def wrong_type() -> int:
    return "many"


@wf.step(max_retries=0)
async def unstorable():
    return object()


@wf.workflow
async def bad_value(name: str) -> str:
    try:
        await {"wrong_type": wrong_type, "unstorable": unstorable}[name]()
    except workflow.TypeValidationError:
        return "TypeValidationError"
    except workflow.FatalError:
        return "FatalError"
    return "no error"


@wf.step
async def label() -> None:
    await workflow.set_attributes(by="step")


@wf.workflow
async def labelled() -> None:
    await workflow.set_attributes({"phase": "one", "gone": "soon"})
    await label()
    await workflow.set_attributes(phase="two")
    await workflow.remove_attributes("gone")


@wf.workflow
async def reserved_label() -> str:
    try:
        await workflow.set_attributes({"$own": "x"})
    except workflow.FatalError:
        return "refused"
    return "accepted"


@wf.step
async def speak() -> None:
    async with workflow.get_writable() as out:
        for chunk in ["one", {"two": 2}, [3]]:
            await out.write(chunk)


@wf.workflow
async def speaks() -> None:
    await speak()


@wf.step(max_retries=0)
async def break_off(namespace: str, reentrant: bool) -> None:
    async with workflow.get_writable(namespace=namespace, reentrant_ctx_on_err=reentrant) as out:
        await out.write("half")
        raise ValueError("cut off")


@wf.workflow
async def breaks_off(token: str) -> None:
    await asyncio.gather(break_off("open", True), break_off("shut", False), return_exceptions=True)
    await Note.wait(token=token)


@wf.step
async def write_bytes_to(out: workflow.WorkflowWritable, data: bytes, last: bool) -> None:
    await out.write(data)
    if last:
        await out.close()


@wf.workflow
async def hands_a_stream_on() -> str:
    out = workflow.get_writable(namespace="audio")
    await write_bytes_to(out, b"ab", False)
    await write_bytes_to(out, b"cd", True)
    return out.name


@wf.step
async def list_lines() -> None:
    async def lines():
        yield Line("a", 1)
        yield Line("b", 2)

    out = workflow.get_writable(type=Line)
    await out.write_from(lines())
    await out.close()


@wf.workflow
async def lists_lines() -> None:
    await list_lines()


@wf.step(cancellable=True)
async def endless(token: str) -> None:
    try:
        await Note("running").resume(token)
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        CANCELLED_STEPS.append(token)
        raise


@wf.workflow
async def cancels_a_step(token: str) -> str:
    hook = Note.wait(token=token)
    await hook.get_conflict()
    task = asyncio.ensure_future(endless(token))
    await hook
    task.cancel()
    try:
        await task
    except asyncio.CancelledError:
        await hook
        return "cancelled"
    return "finished"


@wf.step
async def start_another(n: int) -> str:
    return (await workflow.start(in_a_row, n)).run_id


@wf.workflow
async def starts_from_a_step() -> str:
    return await start_another(1)


VALUES = [
    None,
    True,
    -1.5,
    "zażółć",
    b"\x00\xff",
    [1, [2, {"three": None}]],
    {1, 2},
    datetime(2026, 5, 4, 3, 2, 1, 5000, UTC),
    timedelta(hours=1),
    Decimal("1.10"),
    UUID(int=7),
    Path("a/b"),
]
