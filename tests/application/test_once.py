"""The writes of a function under `tarry.once` commit once for each step and name."""

import asyncio
import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pytest

import tarry
from tarry.store.secrecy.keys import new_key
from tests.application.drivers import DRIVERS, sql, transaction
from tests.application.shop import bill
from tests.support.composing import failure
from tests.support.waiting import result, until


@dataclass
class Receipt:
    attempt: int


@pytest.fixture
def run_step(wf, sqlite_store):
    """Runs a function as a step, and gives its result."""

    async def run(database, function, **options):
        step = wf.step(backoff=0, **options)(function)

        @wf.workflow
        async def flow():
            return await step()

        await sql(database, "CREATE TABLE charges (attempt INTEGER)")
        async with tarry.Worker(wf, sqlite_store, outboxes=[database], encryption_keys=[new_key()]):
            return await result(await tarry.start(flow))

    return run


def charge(it, name="charge", then=lambda: None):
    """Its function is of the same kind as the connection."""
    attempt = tarry.get_step_metadata().attempt

    def finish():
        then()
        return Receipt(attempt)

    async def finish_async(writing):
        await writing
        return finish()

    def function():
        writing = it.execute_here(f"INSERT INTO charges VALUES ({attempt})")
        return finish_async(writing) if inspect.iscoroutine(writing) else finish()

    return it.call(tarry.once, it.connection, name, function, type=Receipt)


def fail():
    raise LookupError


@pytest.mark.parametrize(("driver", "kind"), DRIVERS)
async def test_only_the_first_attempt_that_commits_writes(request, run_step, driver, kind):
    database = request.getfixturevalue(kind)

    async def step() -> int:
        attempt = tarry.get_step_metadata().attempt
        async with transaction(database, driver) as it:
            receipt = await charge(it)
            if attempt == 1:
                raise OSError("before the commit")
        if attempt == 2:
            raise OSError("after the commit")
        async with transaction(database, driver, autocommit=True) as it:
            with pytest.raises(tarry.UsageError, match="autocommits"):
                await charge(it, "another")
        return receipt.attempt

    assert await run_step(database, step, max_retries=2) == 2
    assert await sql(database, "SELECT * FROM charges") == [(2,)]


@pytest.mark.parametrize("first_commits", [True, False])
async def test_an_attempt_that_overlaps_waits_for_the_other(run_step, database, first_commits):
    is_inside, second_began, strays = asyncio.Event(), asyncio.Event(), []

    async def linger():
        async with transaction(database) as it:
            await charge(it)
            is_inside.set()
            await second_began.wait()
            if database.startswith("postgres"):
                await until(partial(sql, database, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            if not first_commits:
                raise LookupError

    async def step() -> int:
        if tarry.get_step_metadata().attempt == 1:
            strays.append(asyncio.create_task(linger()))
            await is_inside.wait()
            raise TimeoutError
        async with transaction(database) as it:
            second_began.set()
            return (await charge(it)).attempt

    winner = 1 if first_commits else 2
    assert await run_step(database, step, max_retries=1) == winner
    assert await sql(database, "SELECT * FROM charges") == [(winner,)]
    await asyncio.gather(*strays, return_exceptions=True)


async def test_a_name_is_used_once_in_an_attempt_unless_its_function_raised(run_step, database):
    async def step() -> None:
        async with transaction(database) as it:
            with suppress(LookupError):
                await it.call(tarry.once, it.connection, "charge", fail)
            await charge(it)
            await charge(it, "fee")
            with pytest.raises(tarry.UsageError, match="already used"):
                await charge(it)

    await run_step(database, step, max_retries=0)
    assert len(await sql(database, "SELECT * FROM charges")) == 2


async def test_function_that_commits_and_then_fails_is_not_run_again(run_step, other_sqlite):
    async def step() -> None:
        async with transaction(other_sqlite) as it:
            await charge(it, then=lambda: it.connection.commit() or fail())

    with pytest.raises(tarry.WorkflowRunFailedError, match="committed in an earlier attempt"):
        await run_step(other_sqlite, step)
    assert await sql(other_sqlite, "SELECT * FROM charges") == [(1,)]


async def test_it_needs_a_step_and_one_that_is_called_plainly_keeps_no_record(wf, database):
    @wf.step
    async def step() -> Receipt:
        async with transaction(database) as it:
            return await charge(it)

    await sql(database, "CREATE TABLE charges (attempt INTEGER)")
    assert await step() == Receipt(1)
    with pytest.raises(tarry.ContextError, match="only in a step"):
        tarry.once(None, "name", fail)


async def test_records_go_with_their_runs(wf, store, database, cli):
    @wf.step
    async def step() -> None:
        async with transaction(database) as it:
            await charge(it)

    @wf.workflow
    async def flow(then: str) -> None:
        await step()
        await (tarry.sleep("1 day") if then == "wait" else asyncio.sleep(0))
        if then == "fail":
            raise LookupError

    async def recorded():
        return {run_id for (run_id,) in await sql(database, "SELECT run_id FROM tarry.once")}

    async def are_only(*runs):
        return await recorded() == {run.run_id for run in runs}

    await sql(database, "CREATE TABLE charges (attempt INTEGER)")
    async with tarry.Worker(wf, store, outboxes=[database]):
        runs = waits, fails, deleted = [
            await tarry.start(flow, each) for each in ("wait", "fail", "")
        ]
        await until(partial(are_only, *runs))
        await failure(fails)
        await result(deleted)
        await deleted.delete()
        assert await are_only(waits, fails)
    await cli("prune", "--older-than", "0", "--outbox", database)
    assert await are_only(waits)
    async with tarry.Worker(wf, store, outboxes=[database], prune_after=0):
        await waits.terminate()
        await until(are_only)


async def test_function_that_rolls_back_and_goes_on_is_refused(run_step, other_sqlite):
    async def step() -> None:
        async with transaction(other_sqlite) as it:

            def roll_back_and_write():
                it.connection.rollback()
                it.connection.execute("INSERT INTO charges VALUES (0)")

            it.connection.text_factory = bytes
            await charge(it, then=roll_back_and_write)

    with pytest.raises(tarry.WorkflowRunFailedError, match="use a savepoint"):
        await run_step(other_sqlite, step)
    assert await sql(other_sqlite, "SELECT * FROM charges") == []


async def test_pipeline_that_gives_no_counts_changes_nothing(run_step, other_postgres):
    async def step() -> int:
        async with transaction(other_postgres, "psycopg_async") as it, it.connection.pipeline():
            with pytest.raises(tarry.StoreError, match="has no key"):
                await tarry.outbox(it.connection, encryption_keys=[]).start(bill, 1)
            receipt = await charge(it)
        if tarry.get_step_metadata().attempt == 1:
            raise OSError("after the commit")
        return receipt.attempt

    assert await run_step(other_postgres, step) == 1
