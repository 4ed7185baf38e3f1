import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tarry.model import limits
from tests.codec.samples import ANNOTATED, PLAIN, Line, exactly
from tests.codec.test_wire import nested
from tests.support.waiting import result, types


async def test_values_cross_every_boundary_unchanged(wf, worker, recwarn):
    everything = tuple[(list, *(annotation for annotation, _ in ANNOTATED))]
    sent, seen = (PLAIN, *(value for _, value in ANNOTATED)), []

    @dataclass
    class Parcel(tarry.BaseHook):
        content: everything

    @wf.step
    async def echo(value: everything) -> everything:
        seen.append(exactly(value))
        return value

    @wf.workflow
    async def flow(value: everything) -> everything:
        seen.append(exactly(value))
        seen.append(exactly(await echo(value)))
        return (await Parcel.wait("parcel")).content

    async with worker():
        run = await tarry.start(flow, sent)
        await Parcel(sent).resume("parcel", wait=10)
        seen.append(exactly(await result(run)))
        seen.append(exactly(await result(tarry.get_run(run.run_id, type=everything))))
    assert len(seen) >= 5 and all(each == exactly(sent) for each in seen)
    assert [str(each.message) for each in recwarn if issubclass(each.category, UserWarning)] == []


async def test_an_exception_is_a_value(wf, worker):
    @wf.step(max_retries=0)
    async def fails():
        raise KeyError("k")

    @wf.step
    async def report(error: Exception) -> str:
        return repr(error.__cause__)

    @wf.workflow
    async def flow():
        errors = await asyncio.gather(fails(), return_exceptions=True)
        return await report(errors[0]), errors

    async with worker():
        cause, (error,) = await result(await tarry.start(flow))
    assert (cause, type(error)) == ("KeyError('k')", tarry.RetriesExhaustedError)


async def test_a_value_is_copied_at_the_call(wf, worker):
    kept = [1]

    @wf.step
    async def grow(items: list) -> list:
        items.append("by the step")
        return kept

    @wf.workflow
    async def flow(items: list):
        (await grow(items)).append("by the body")
        call = length(items)
        items.append("after the call")
        return [items, await call]

    @wf.step
    async def length(items: list):
        return len(items)

    async with worker():
        assert await result(await tarry.start(flow, kept)) == [[1, "after the call"], 1]
    assert kept == [1]


async def test_a_bad_argument_is_refused_by_start_and_nothing_is_written(wf, worker):
    @wf.workflow
    async def flow(count: int = 0, anything=None):
        pass

    async with worker():
        for arguments, error, cause in [
            ({"count": "many"}, tarry.TypeValidationError, "argument count"),
            ({"cuont": 1}, tarry.TypeValidationError, "cuont"),
            ({"anything": {"k": [object()]}}, tarry.SerializationError, r"anything\['k'\]\[0\]"),
            ({"anything": Line("a")}, tarry.SerializationError, "Line"),
            ({"anything": nested(lambda inner: [inner], 101)}, tarry.LimitError, "100"),
        ]:
            with pytest.raises(error, match=cause):
                await tarry.start(flow, **arguments)
        assert [info async for info in tarry.list_runs()] == []


async def test_a_bad_value_in_a_run_is_an_error_that_is_not_retried(wf, worker, monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", 2**20)
    bad = {"type": "many", "class": object(), "size": bytes(2**20)}

    @wf.step
    async def takes(value: int | bytes):
        pass

    @wf.step
    async def gives(kind: str) -> int | list:
        return bad[kind]

    @wf.workflow
    async def flow(kind: str) -> int | list:
        errors = await asyncio.gather(gives(kind), return_exceptions=True)
        try:
            await takes([] if kind == "type" else bad[kind])
        except tarry.FatalError as error:
            errors.append(error)
        await tarry.set_attributes(errors=" ".join(type(each).__name__ for each in errors))
        return bad[kind]

    async with worker():
        for kind, error in [
            ("type", tarry.TypeValidationError),
            ("class", tarry.SerializationError),
            ("size", tarry.LimitError),
        ]:
            run = await tarry.start(flow, kind)
            with pytest.raises(tarry.WorkflowRunFailedError) as failed:
                await result(run)
            assert type(failed.value.error) is error
            assert (await run.attributes())["errors"].split() == [error.__name__] * 2
            assert await types(run, "step") == ["step_started", "step_failed"]


async def test_the_deepest_value_is_stored_and_replayed(wf, worker):
    deepest = nested(lambda inner: (inner,), 100)

    @wf.step
    async def echo(value):
        return value

    @wf.workflow
    async def flow(value):
        return await echo(value)

    async with worker():
        assert await result(await tarry.start(flow, deepest)) == deepest


async def test_the_largest_value_is_stored(wf, store):
    size = limits.VALUE_BYTES - 5

    @wf.step
    async def make() -> bytes:
        return bytes(size)

    @wf.workflow
    async def flow() -> int:
        made = await make()
        await tarry.sleep(0)
        return len(made)

    async with tarry.Worker(wf, store, max_resident=0, lease=100):
        assert await result(await tarry.start(flow), 100) == size


@pytest.mark.parametrize("count", [19, 20])
async def test_a_log_fills_to_its_limit_and_no_further(wf, worker, monkeypatch, caplog, count):
    monkeypatch.setattr(limits, "LOG_EVENTS", 40)
    monkeypatch.setattr(limits, "LOG_EVENTS_WARNING", 10)

    @wf.step
    async def tick():
        pass

    @wf.workflow
    async def flow():
        for done in range(count):
            try:
                await tick()
            except tarry.LimitError as error:
                return [done, str(error)]

    async with worker():
        run = await tarry.start(flow)
        outcome = await result(run)
        assert len(await run.events()) == 40 + 1  # the closing event is exempt
    if count == 19:
        assert outcome is None
    else:
        assert outcome[0] == 19 and "42 events; the limit is 40" in outcome[1]
    (warning,) = caplog.messages
    assert "log_is_long" in warning and "continue_as_new" in warning
