"""Small pieces that tests of deploys share."""

import tarry
from tests.support.composing import Note
from tests.support.databases import query
from tests.support.waiting import until


def release(body, **options):
    """Workflows whose one workflow, "flow", has that body."""
    wf = tarry.Workflows()
    wf.workflow(name="flow", **options)(body)
    return wf


async def parked(deploy, wf, *args, token="t", build="v1"):
    """A run that has claimed the token, on a worker that has since stopped."""
    async with deploy(wf, build):
        run = await tarry.start(wf.workflows["flow"], *args)
        await tarry.get_hook_by_token(token, wait=20)
    return run


async def texts(count, token="t"):
    async with Note.wait(token) as hook:
        return [(await hook).text for _ in range(count)]


async def row(store, run, column):
    found = await query(store, f"SELECT {column} FROM tarry.runs WHERE id = '{run.run_id}'")
    return found[0][0]


async def until_unowned(store, run):
    async def is_free():
        return await row(store, run, "owner") is None

    await until(is_free)


async def seq_of(run, event_type, nth=0):
    return [event.seq for event in await run.events() if event.type == event_type][nth]
