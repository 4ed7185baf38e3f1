"""Bad deploys and their rollbacks, with real workers, under load."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest

import tarry
from tarry.web import webhooks
from tests.processes import app
from tests.processes.releases import Usage, release
from tests.support.composing import listed
from tests.support.waiting import result, until, until_logged, until_status

GOOD = release()
CUSTOMERS = [f"customer {number}" for number in range(4)]
LISTENERS = [f"listener {number}" for number in range(3)]


async def start(cluster, mistake=None):
    return await cluster.worker(partial(release, mistake), build=mistake or "good")


async def stop(worker):
    worker.terminate()
    assert await worker.exit_code() == 0


def post(customer, serial):
    return Usage(serial).post(customer, start=GOOD.workflows["subscription"].bind(customer))


class Load:
    """Posts to every customer and calls every webhook, round after round."""

    def __init__(self, http, tokens):
        self._http, self._tokens, self.rounds = http, tokens, 0

    async def send(self, serial):
        calls = [self._http.post(f"/{token}", json=serial) for token in self._tokens]
        assert {response.status_code for response in await asyncio.gather(*calls)} == {202}
        return await asyncio.gather(*(post(customer, serial) for customer in CUSTOMERS))

    async def more_rounds(self):
        enough = self.rounds + 5
        await until(lambda: self.rounds >= enough)

    @asynccontextmanager
    async def steady(self):
        async def keep_sending():
            while not is_over:
                await self.send(self.rounds)
                self.rounds += 1
                await asyncio.sleep(0.01)

        is_over = False
        async with asyncio.TaskGroup() as group:
            group.create_task(keep_sending())
            try:
                yield
            finally:
                is_over = True


@pytest.mark.parametrize(
    "mistake", ["inserted step", "renamed step", "typo", "required field", "removed workflow"]
)
async def test_after_a_rollback_every_run_ends_as_if_there_had_been_no_deploy(cluster, mistake):
    good = await start(cluster)
    listeners = [await tarry.start(GOOD.workflows["listener"], name) for name in LISTENERS]
    tokens = [(await until_logged(run, "hook_created"))[0].token for run in listeners]
    transport = httpx.ASGITransport(webhooks())
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
        load = Load(http, tokens)
        async with load.steady():
            await until(lambda: len({each["customer"] for each in app.recorded("bill")}) == 7)
            subscriptions = await listed(workflow="subscription")
            bad = await start(cluster, mistake)
            await load.more_rounds()
            await stop(good)
            for info in subscriptions if mistake != "removed workflow" else ():
                await until_status(tarry.get_run(info.run_id), "stalled")
            await load.more_rounds()
            await start(cluster)
            await load.more_rounds()
            await stop(bad)
            await load.more_rounds()
        runs = [*listeners, *await load.send(-1)]
    assert await asyncio.gather(*map(result, runs)) == [[*range(load.rounds)]] * len(runs)
    assert len(await listed()) == len(runs)
    everyone = CUSTOMERS + LISTENERS
    assert sorted(each["customer"] for each in app.recorded("fee")) == everyone
    billed = Counter((each["customer"], each["serial"]) for each in app.recorded("bill"))
    assert billed == Counter((name, serial) for name in everyone for serial in range(load.rounds))


@pytest.mark.parametrize("mistake", ["inserted step", "renamed step", "typo", "required field"])
async def test_runs_that_the_bad_build_began_are_rescued_with_their_payloads(cluster, mistake):
    bad = await start(cluster, mistake)
    run = await post("new", 0)
    await until_logged(run, "run_failed" if mistake == "typo" else "hook_received")
    await stop(bad)
    await start(cluster)
    if mistake == "typo":
        await run.retry()
    elif mistake == "required field":
        await run.pause()
        await run.rewind((await until_logged(run, "hook_created"))[0].seq)
    else:
        assert await post("new", 1) == run
        await until_status(run, "stalled")
        await run.rewind((await run.info()).error.seq, force=True)
    assert await post("new", -1) == run
    assert await result(run) == ([0, 1] if "step" in mistake else [0])
