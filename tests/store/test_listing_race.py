import tarry
from tests.support.waiting import result


async def test_a_run_that_changes_status_during_a_listing_is_listed(wf, store):
    @wf.workflow
    async def flow() -> None: ...

    async with tarry.connect(store) as client:
        run, read = await tarry.start(flow), client.store.backend.read

        async def finish_the_run_first(query, parameters):
            if query == "runs_listed":
                async with tarry.Worker(wf, store):
                    await result(run)
            return await read(query, parameters)

        client.store.backend.read = finish_the_run_first
        listed = [(info.run_id, info.status) async for info in tarry.list_runs()]
    assert listed == [(run.run_id, "completed")]
