"""Logs built by hand: some lack a hook's events, and some record a disposal ahead of the body."""

import pytest

import tarry
from tarry.codec import encoding, shapes
from tarry.model import bounds, events
from tarry.model.commands import CreateHook, DisposeHook
from tarry.store import reading
from tarry.store.custody import Fence
from tarry.store.rules.flush import Flush
from tests.hooks.support import Note, life, outcome, owner, started
from tests.support.waiting import result, until_logged


class Log:
    """Writes to a new run's log while no worker is up."""

    def __init__(self, client, run):
        self._store, self.run = client.store, run

    async def add(self, *facts, commands=()):
        run = await reading.run(self._store, self.run.run_id)
        flush = Flush(
            fence=Fence.of(run), facts=[*facts], commands=[*commands], taken_upto=run.mail_taken
        )
        flush.applied = run.length + len(facts)
        await self._store.call(flush)

    async def create(self, op, token):
        shape = shapes.shape_of(Note)
        await self.add(commands=[CreateHook(op, self._id(op), token, None, shape, None, None)])

    async def dispose(self, op, token):
        await self.add(commands=[DisposeHook(self._id(op), token, 0, None)])

    async def timer(self, op):
        now = self._store.clock.now()
        await self.add(events.WaitCreated(0, now, op, now), events.WaitCompleted(0, now, op))

    async def step(self, op, step):
        now = self._store.clock.now()
        await self.add(
            events.StepStarted(0, now, op, step.name, 1, step.signature.encode((), {})),
            events.StepCompleted(0, now, op, step.name, encoding.encode(None)),
        )

    def _id(self, op):
        return f"{self.run.run_id}.0.{op}"


async def begin(client, flow):
    log = Log(client, await tarry.start(flow))
    await log.add(events.RunStarted(0, client.store.clock.now()))
    return log


@pytest.fixture
def work(wf):
    @wf.step(max_retries=0)
    async def work() -> None:
        raise AssertionError("its result is recorded")

    return work


@pytest.mark.parametrize("is_taken", [False, True], ids=["free", "taken since"])
async def test_missing_hook_events_are_decided_against_todays_claims(
    wf, worker, store, collect, work, is_taken
):
    @wf.workflow
    async def flow() -> str | None:
        Note.wait("a").dispose()
        hook = Note.wait("a")
        await work()
        await tarry.sleep("1h")
        return (rival := await hook.get_conflict()) and rival.run_id

    rival = None
    if is_taken:
        async with worker():
            rival = (await started(collect, "a")).run_id
    async with tarry.connect(store) as client:
        log = await begin(client, flow)
        await log.step(2, work)
        await log.timer(3)
        before = await log.run.events()
    async with worker():
        assert await result(log.run) == rival
        assert (await log.run.events())[: len(before)] == before
        decided = ["conflict a"] * 2 if is_taken else ["created a", "disposed a", "created a"]
        assert await life(log.run) == [*decided, "completed"]
        assert await owner("a") == (rival or "ended")


@pytest.mark.parametrize("recorded", [0, 1, 2, 3])
async def test_only_what_a_chains_log_lacks_is_written(wf, worker, store, work, recorded):
    @wf.workflow
    async def flow() -> str:
        Note.wait("a").dispose()
        hook = Note.wait("a")
        await work()
        return (await hook).text

    async with tarry.connect(store) as client:
        log = await begin(client, flow)
        for write, op in [(log.create, 0), (log.dispose, 0), (log.create, 1)][:recorded]:
            await write(op, "a")
        await log.step(2, work)
    async with worker():
        await until_logged(log.run, "hook_created", 2)
        await Note("x").resume("a")
        assert await result(log.run) == "x"
        chain = ["created a", "disposed a", "created a"]
        assert await life(log.run) == [*chain, "received a", "completed"]


async def test_nothing_is_flushed_before_the_whole_log_is_checked(
    wf, worker, store, work, monkeypatch
):
    monkeypatch.setattr(bounds, "LOG_PAGE_EVENTS", 8)

    @wf.workflow
    async def flow() -> None:
        Note.wait("a")
        for _ in range(41):
            await tarry.sleep("1h")

    async with tarry.connect(store) as client:
        log = await begin(client, flow)
        for op in range(1, 41):
            await log.timer(op)
        await log.step(41, work)
    async with worker():
        assert isinstance(await outcome(log.run), tarry.ReplayDivergenceError)
        assert (await life(log.run), await owner("a")) == (["failed"], "unknown")


@pytest.mark.parametrize("body_disposes", [False, True])
async def test_payloads_outlive_a_recorded_disposal_until_the_body_disposes(
    wf, worker, store, body_disposes
):
    @wf.workflow
    async def flow() -> list[str]:
        hook = Note.wait("a")
        await tarry.sleep("1h")
        seen = [(await hook).text]
        if body_disposes:
            hook.dispose()
        seen += [note.text async for note in hook]
        try:
            await hook
        except tarry.HookDisposedError:
            seen.append("disposed")
        return seen

    async with tarry.connect(store) as client:
        log = await begin(client, flow)
        await log.create(0, "a")
        for text in "xyz":
            await Note(text).resume("a")
        await log.dispose(0, "a")
        await log.timer(1)
        with pytest.raises(tarry.HookNotFoundError):
            await Note("new").resume("a")
    async with worker():
        assert await result(log.run) == [*("x" if body_disposes else "xyz"), "disposed"]
        assert await life(log.run) == ["created a", *["received a"] * 3, "disposed a", "completed"]
