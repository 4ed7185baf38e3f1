import asyncio
from dataclasses import dataclass
from datetime import date

import pytest

import tarry
from tarry.store.rules.streams import WriteStream
from tests.support.composing import Latch, Note, disturb, failure
from tests.support.waiting import result, until, until_logged


@dataclass
class Token:
    text: str
    index: int


async def read(chunks):
    async with asyncio.timeout(20):
        return [chunk async for chunk in chunks]


@pytest.fixture
def run_of(wf):
    @wf.workflow
    async def one_step(name: str, then_waits: bool) -> None:
        await wf.steps[name]()
        if then_waits:
            await Note.wait()

    return lambda step, then_waits=False: tarry.start(one_step, step.name, then_waits)


async def test_a_reader_on_another_client_is_woken_for_each_chunk_and_at_the_end(wf, store, worker):
    turns = asyncio.Queue()

    @wf.step
    async def talk() -> None:
        while text := await turns.get():
            await tarry.get_writable().write(text)

    @wf.workflow
    async def flow() -> None:
        await talk()

    async with worker(), tarry.connect(store) as reader, asyncio.timeout(20):
        reader.store.backend.doorbell.poll_seconds = 3600
        chunks = (await tarry.start(flow)).readable()
        for text in ("one", "two", None):
            reading = asyncio.ensure_future(anext(chunks, None))
            await until(lambda: reader.store.switchboard._polled_later and reader.store.is_idle)
            turns.put_nowait(text)
            assert await reading == text


async def test_values_come_back_in_order_from_any_index(wf, worker, run_of):
    values = [b"\xff", None, {"a": (1, 2)}, date(2030, 1, 1), *range(1500)]

    async def source():
        for value in values:
            yield value

    @wf.step
    async def write() -> None:
        async with tarry.get_writable() as out:
            await out.write_from(source())

    async with worker():
        run = await run_of(write, then_waits=True)
        assert await read(run.readable()) == values
        for index in (0, 3, 1504, 9999, -2, -9999):
            assert await read(run.readable(start_index=index)) == values[index:]
        info = await run.stream_info()
        assert (info.tail_index, info.done, await run.status()) == (1503, True, "running")


async def test_a_writable_keeps_its_type_and_stream_when_it_is_passed_on(wf, worker):
    @wf.step
    async def write(out: tarry.WorkflowWritable[Token], index: int) -> None:
        await out.write(Token("t", index))
        with pytest.raises(tarry.TypeValidationError):
            await out.write("no token")

    @wf.workflow
    async def child(out: tarry.WorkflowWritable) -> None:
        await write(out, 1)

    @wf.workflow
    async def flow() -> None:
        out = tarry.get_writable(type=Token, namespace="tokens")
        with pytest.raises(RuntimeError, match="Only a step can write"):
            await out.write(Token("t", -1))
        await write(out, 0)
        await (await tarry.start(child, out)).return_value()

    async with worker():
        run = await tarry.start(flow)
        await result(run)
        expected = [Token("t", 0), Token("t", 1)]
        assert await read(run.readable(type=Token, namespace="tokens")) == expected
        (name,) = await run.list_streams()
        assert await read(tarry.read_stream(run.run_id, name, type=Token)) == expected
        with pytest.raises(tarry.TypeValidationError):
            await read(run.readable(type=int, namespace="tokens"))


async def test_namespaces_are_independent_and_bytes_are_narrowed(wf, worker, run_of):
    @wf.step
    async def write() -> None:
        await tarry.get_writable().write(b"body")
        async with tarry.get_writable(namespace="logs") as logs:
            await logs.write("line")

    async with worker():
        run = await run_of(write, then_waits=True)
        assert await read(run.readable(namespace="logs")) == ["line"]
        assert await anext(run.readable_bytes()) == b"body"
        with pytest.raises(tarry.TypeValidationError, match="str, not bytes"):
            await read(run.readable_bytes(namespace="logs"))
        infos = [await run.stream_info(namespace=name) for name in (None, "logs", "unused")]
        assert [(i.tail_index, i.done) for i in infos] == [(0, False), (0, True), (-1, False)]
        assert await run.list_streams() == ["default", "logs"]
        await run.terminate()
        assert await read(run.readable(namespace="unused")) == []


async def test_a_step_that_fails_leaves_the_stream_open_and_its_retry_writes_again(
    wf, worker, run_of
):
    @wf.step(backoff=0)
    async def write() -> None:
        async with tarry.get_writable() as out:
            await out.write(attempt := tarry.get_step_metadata().attempt)
            if attempt == 1:
                raise OSError

    async with worker():
        await until_logged(run := await run_of(write, then_waits=True), "step_completed")
        assert await read(run.readable(start_index=0)) == [2]


async def test_a_step_that_is_cut_off_after_closing_its_stream_can_finish(wf, worker, run_of):
    latch = Latch()

    @wf.step(backoff=0)
    async def write() -> None:
        async with tarry.get_writable() as out:
            await out.write("whole answer")
        await latch.hold()

    async with worker() as first:
        run = await run_of(write)
        await latch.reached()
        await first.supervisor.abort()
    latch.open()
    async with worker():
        await result(run)
        assert await read(run.readable()) == ["whole answer"]


async def test_a_closed_stream_refuses_other_steps_and_may_be_closed_again(wf, worker):
    @wf.step
    async def close() -> None:
        out = tarry.get_writable()
        await asyncio.gather(out.close(), out.close())
        with pytest.raises(tarry.EntityConflictError, match="closed"):
            await out.write("late")

    @wf.step(max_retries=0)
    async def write() -> None:
        await tarry.get_writable().write("late")

    @wf.workflow
    async def flow() -> None:
        await close()
        await close()
        await write()

    async with worker():
        run = await tarry.start(flow)
        assert "step write failed" in (error := str(await failure(run))) and "closed" in error
        assert await read(run.readable()) == []


@pytest.mark.parametrize("fate", ["fail", "lose"])
async def test_chunks_of_many_steps_are_written_once_through_a_failed_commit(wf, worker, fate):
    @wf.step(max_retries=0)
    async def write(n: int) -> None:
        await tarry.get_writable().write(n)

    @wf.workflow
    async def flow() -> None:
        await asyncio.gather(*map(write, range(100)))

    async with worker() as one:
        met = disturb(one, WriteStream, [fate])
        run = await tarry.start(flow)
        await result(run)
        assert sorted(await read(run.readable())) == list(range(100))
        assert met == [fate]


async def test_a_plain_def_step_writes_from_a_loop_of_its_own(wf, worker, run_of):
    @wf.step(max_retries=0)
    def write() -> None:
        for n in range(3):
            asyncio.run(tarry.get_writable().write(n))

    async with worker():
        run = await run_of(write)
        await result(run)
        assert await read(run.readable()) == [0, 1, 2]


async def test_a_step_cannot_write_once_its_run_has_ended(wf, worker, run_of):
    latch, refusals = Latch(), []

    @wf.step
    async def write() -> None:
        out = tarry.get_writable()
        await out.write("early")
        await out.drain()
        await latch.hold()
        await out.write("late")
        refusals.extend(await asyncio.gather(out.drain(), return_exceptions=True))

    async with worker():
        run = await run_of(write)
        await latch.reached()
        await run.terminate()
        latch.open()
        assert isinstance((await until(lambda: refusals))[0], tarry.EntityConflictError)
        assert await read(run.readable()) == ["early"]


async def test_bad_reads_are_refused(store):
    async with tarry.connect(store):
        run = tarry.get_run("nobody")
        for call in (read(run.readable()), run.stream_info(), run.list_streams()):
            with pytest.raises(tarry.RunNotFoundError):
                await call
        for index in ("3", 1.5, 2**70):
            with pytest.raises(ValueError, match="start_index"):
                await read(run.readable(start_index=index))
