from dataclasses import dataclass

import tarry
from tarry.operating import health, hooks
from tests.support.waiting import result

wf = tarry.Workflows()


@dataclass
class Go(tarry.BaseHook):
    number: int = 0


@wf.workflow
async def once(token: str, retain: str | None = None):
    await Go.wait(token=token, retain=retain)


async def finished(token, retain=None):
    run = await tarry.start(once, token, retain)
    await Go().resume(token, wait=20)
    await result(run)
    return run


async def test_tokens_in_use_are_listed_with_their_states(store):
    async with tarry.Worker(wf, store):
        await finished("ended")
        await finished("lapsed", "1us")
        await finished("retained", "1h")
        await tarry.start(once, "live")
        await tarry.get_hook_by_token("live", wait=20)
    async with tarry.connect(store) as client:
        await Go().post("held")
        await Go().post("reserved", start=once.bind("reserved"))
        listed = await hooks.in_use(client.store)
    assert [(each.token, each.state) for each in listed] == [
        (name, name) for name in ("held", "live", "reserved", "retained")
    ]


async def test_a_prefix_is_plain_text_and_pages_join_up(store):
    tokens = ["a", "a%", "a%b", "a%\U0010ffff\U0010ffff", "a&", "aXb", "A%"]
    async with tarry.connect(store) as client:
        for token in tokens:
            await Go().post(token)
        first = await hooks.in_use(client.store, "a%", limit=1)
        rest = await hooks.in_use(client.store, "a%", after=first[-1].token)
    assert [each.token for each in first + rest] == tokens[1:4]


async def test_a_token_shows_its_owners_newest_first_and_its_held_payloads_in_order(store):
    async with tarry.Worker(wf, store) as worker:
        owners = [(await finished("t")).run_id for _ in range(3)]
        for number in (1, 2):
            await Go(number).post("t")
        view = await hooks.token(worker.store, "t")
        assert await hooks.token(worker.store, "other") is None
    assert [each.run_id for each in view.owners] == owners[::-1]
    assert [each.payload for each in view.held] == [{"number": 1}, {"number": 2}]


async def test_health_counts_up_to_a_limit_and_names_what_no_worker_has(store, monkeypatch):
    monkeypatch.setattr(health, "COUNT_LIMIT", 3)
    async with tarry.Worker(tarry.Workflows(), store) as worker:
        await tarry.start(once.with_options(delay="1h"), "later")
        await tarry.start(once, "now")
        report = await health.health(worker.store)
        assert (report.healthy, report.stranded) == (False, ["once"])
        assert [(each.unfinished, each.due, each.workers) for each in report.backlog] == [(2, 1, 0)]
        assert [(each.state, each.resume_version) for each in report.workers] == [("live", 1)]
        for token in "abc":
            await tarry.start(once, token)
        assert (await health.health(worker.store)).runs["pending"] == 3
        async with tarry.Worker(wf, store):
            assert (await health.health(worker.store)).healthy
