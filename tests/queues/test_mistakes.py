"""Each is told where it is written."""

import asyncio
from datetime import UTC, datetime

import pytest

import tarry
from tarry.testing import Environment
from tests.support.composing import failure
from tests.support.waiting import result

API = tarry.Limit("api", concurrency=1)


async def send(tenant: str, to: str = "") -> None: ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 1, "per": "tennant"}, "no parameter of send(tenant, to)"),
        ({"concurrency": 1, "per": 3}, "a parameter's name or a plain function"),
        ({"concurrency": 1, "per": send}, "a plain function"),
        ({"concurrency": 1, "per": lambda a, b, c: a}, "it takes (a, b, c)"),
        ({"per": "tenant"}, "no limit for it"),
        ({"concurrency": 0}, "from 1"),
        ({"concurrency": "3"}, "whole number"),
        ({"rate": "100"}, "no rate"),
    ],
)
@pytest.mark.parametrize("kind", ["step", "workflow"])
def test_a_bad_limit(wf, kind, options, message):
    with pytest.raises(tarry.UsageError) as refusal:
        getattr(wf, kind)(**options)(send)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda wf: wf.step(limit="api")(send), "tarry.Limit"),
        (lambda wf: wf.step(limit=API, rate="1/s")(send), "to that Limit"),
        (lambda wf: wf.step(queue="big gpu")(send), "no queue name"),
        (lambda wf: wf.step(queue="")(send), "no queue name"),
        (lambda wf: wf.workflow(cron="* * * * * *")(send), "6 fields"),
        (lambda wf: tarry.Worker(wf, queues=["gpu,cpu"]), "no queue name"),
        (lambda wf: tarry.Limit("a/b"), "'/'"),
        (lambda wf: tarry.Limit("api", rate="fast"), "no rate"),
        (lambda wf: wf.workflow(send).with_options(priority="high"), "whole number"),
        (lambda wf: wf.workflow(send).with_options(priority=2**40), "within"),
        (lambda wf: wf.workflow(send).with_options(group=["a"]), "text"),
        (lambda wf: wf.workflow(send).with_options(reuse="always"), "'never'"),
        (lambda wf: wf.workflow(send).with_options(reuse="ended").new_run(("a",), {}, 0), "key="),
    ],
)
def test_a_bad_option(wf, mistake, message):
    with pytest.raises(tarry.UsageError, match=message):
        mistake(wf)


def test_a_method_has_no_queue(wf):
    with pytest.raises(tarry.UsageError, match="needs its object"):

        class Model:
            @wf.step(queue="gpu")
            async def infer(self) -> None: ...


def test_a_steps_own_limit_goes_before_a_default_one():
    assert tarry.Workflows(step_defaults={"rate": "1/s"}).step(limit=API)(send).limit.name == "api"
    own = tarry.Workflows(step_defaults={"limit": API}).step(concurrency=2)(send)
    assert own.limit.name == "step/send"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either cron= or every="),
        ({"cron": "@daily", "every": 1}, "either"),
        ({"cron": "0 0 * * * *"}, "6 fields"),
        ({"cron": "61 * * * *"}, "no cron line"),
        ({"cron": "@daily", "timezone": "Paris"}, "no known time zone"),
        ({"every": "1h", "timezone": "UTC"}, "goes with cron="),
        ({"every": 0}, "at least"),
        ({"every": datetime(2030, 1, 1, tzinfo=UTC)}, "length of time"),
        ({"every": 1, "overlap": "queue"}, "'allow' or 'skip'"),
    ],
)
async def test_a_bad_schedule(wf, options, message):
    flow = wf.workflow(send)
    async with Environment(wf):
        with pytest.raises(tarry.UsageError, match=message):
            await tarry.schedule("s", flow.bind("a"), **options)
        assert [each async for each in tarry.list_schedules()] == []


def service(name, namespace=None, **options):
    wf = tarry.Workflows(namespace)
    step = wf.step(**options)(send)

    @wf.workflow(name=name)
    async def flow() -> None:
        await asyncio.gather(step("a"), step("b"))

    return wf


async def test_limited_steps_of_one_name_are_refused_on_one_worker_and_on_two(worker):
    mail, sms = service("mails", concurrency=50), service("texts", concurrency=1)
    with pytest.raises(tarry.UsageError, match="Two steps named send"):
        await worker([mail, sms]).__aenter__()
    async with worker(mail):
        with pytest.raises(tarry.UsageError, match="another step named send"):
            await worker(sms).__aenter__()
        apart = [service("texts", "sms", concurrency=1), service("calls")]
        async with worker([mail, *apart]):
            for wf in mail, *apart:
                await result(await tarry.start(*wf.workflows.values()))


async def test_a_step_from_a_set_that_the_worker_lacks_shares_no_limit_either(worker):
    own, library = service("mails", concurrency=50), tarry.Workflows()

    @library.step(name="send", concurrency=1)
    async def send_text() -> None: ...

    @own.workflow
    async def texts() -> None:
        await send_text()

    async with worker(own):
        assert "Two steps named send" in str(await failure(await tarry.start(texts)))


async def test_two_limits_of_one_name_must_agree(wf, worker):
    wf.step(name="a", limit=API)(send), wf.step(name="b", limit=tarry.Limit("api", 2))(send)
    with pytest.raises(tarry.UsageError, match="Two limits are named 'api'"):
        await worker().__aenter__()
