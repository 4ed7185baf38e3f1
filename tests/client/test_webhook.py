from dataclasses import dataclass

import pydantic
import pytest

import tarry
from tests.support.waiting import result, types, until_logged


@pytest.fixture(autouse=True)
def no_base(monkeypatch):
    monkeypatch.delenv("TARRY_WEBHOOK_URL", raising=False)
    yield
    tarry.set_webhook_url(None)


@pytest.fixture
def two_links(wf):
    @wf.step
    async def mail(url: str) -> str:
        return url

    @wf.workflow
    async def two_links() -> list[str]:
        bases = []
        for _ in range(2):
            async with tarry.webhook() as hook:
                await mail(hook.url)
                await hook
                bases.append(hook.url.removesuffix(hook.token))
        return bases

    return two_links


async def mailed(run, count):
    await until_logged(run, "step_completed", count)
    return (await until_logged(run, "hook_created", count))[-1].token


@pytest.mark.parametrize("last", ["https://c.example", "", "no url"])
async def test_changing_the_base_moves_new_urls_and_no_waiting_run(
    worker, two_links, monkeypatch, last
):
    monkeypatch.setenv("TARRY_WEBHOOK_URL", "https://a.example/hooks/")
    async with worker():
        run = await tarry.start(two_links)
        token = await mailed(run, 1)
    tarry.set_webhook_url("https://b.example")
    async with worker():
        await tarry.WebhookRequest().resume(token)
        token = await mailed(run, 2)
    tarry.set_webhook_url(None)
    monkeypatch.setenv("TARRY_WEBHOOK_URL", last)
    async with worker():
        await tarry.WebhookRequest().resume(token)
        assert await result(run) == ["https://a.example/hooks/", "https://b.example/"]


async def test_a_run_that_failed_for_want_of_a_base_is_mended_for_good(worker, two_links):
    async with worker():
        run = await tarry.start(two_links)
        with pytest.raises(tarry.WorkflowRunFailedError, match="TARRY_WEBHOOK_URL"):
            await result(run)
        tarry.set_webhook_url("https://a.example")
        await run.retry()
        token = await mailed(run, 1)
    tarry.set_webhook_url("https://b.example")
    async with worker():
        await tarry.WebhookRequest().resume(token)
        await tarry.WebhookRequest().resume(await mailed(run, 2))
        assert await result(run) == ["https://a.example/", "https://b.example/"]


async def test_a_base_that_is_first_set_while_the_run_waits_is_pinned_too(wf, worker):
    @wf.step
    async def mail(url: str) -> str:
        return url

    @wf.workflow
    async def flow() -> str:
        async with tarry.webhook() as hook:
            await hook
            url = await mail(hook.url)
            await hook
            return url

    async with worker():
        run = await tarry.start(flow)
        token = (await until_logged(run, "hook_created"))[0].token
    for base in ("https://a.example", "https://b.example"):
        tarry.set_webhook_url(base)
        async with worker():
            await tarry.WebhookRequest().resume(token)
            await until_logged(run, "step_completed")
            if base == "https://b.example":
                assert await result(run) == f"https://a.example/{token}"


@pytest.mark.parametrize(
    "url", ["", "a.example", "ftp://a", "https://", "http://a?b", "http://a\n"]
)
def test_a_base_that_is_no_url_is_refused(url):
    with pytest.raises(tarry.UsageError, match="must start with http"):
        tarry.set_webhook_url(url)


async def test_bad_settings_are_refused_and_register_nothing(wf, sqlite_store):
    causes = {
        "'auto' or 'manual'": {"respond": "later"},
        "at least one method": {"methods": []},
        "'GET POST' is not one": {"methods": "GET POST"},
        "None is not one": {"keep_headers": None},
        "whole number": {"max_body_bytes": "1MB"},
        "the limit is 33,554,432": {"max_body_bytes": 2**30},
        "no duration": {"reply_timeout": "soon"},
    }

    @wf.workflow
    async def flow(cause: str) -> None:
        tarry.webhook(**causes[cause])

    async with tarry.Worker(wf, sqlite_store):
        for cause in causes:
            run = await tarry.start(flow, cause)
            with pytest.raises(tarry.WorkflowRunFailedError, match=cause):
                await result(run)
            assert await types(run, "hook") == []


async def test_replying_needs_a_manual_webhook(wf, sqlite_store):
    @wf.workflow
    async def flow() -> None:
        tarry.webhook().reply(tarry.WebhookRequest(), "lost")

    async with tarry.Worker(wf, sqlite_store):
        with pytest.raises(tarry.WorkflowRunFailedError, match='respond="manual"'):
            await result(await tarry.start(flow))


def test_a_webhook_is_made_only_in_a_workflow():
    with pytest.raises(tarry.ContextError, match=r"tarry.webhook\(\) works only in"):
        tarry.webhook()


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 1_000_000], ids=len)
def test_a_body_that_is_no_json_is_a_value_error(body):
    with pytest.raises(ValueError):
        tarry.WebhookRequest(body=body).json()


@pytest.mark.parametrize(
    "arguments",
    [
        {"headers": {"x": "a\r\nb: c"}},
        {"headers": {"x": "a\n"}},
        {"headers": {"x": "a\0"}},
        {"headers": {"x": "a\u010d\u010ab: c"}},
        {"headers": {"x": 1}},
        {"headers": {"x\r\nb": "c"}},
        {"headers": {"": "c"}},
        {"headers": {"Content-Length": "0"}},
        {"headers": {"Transfer-Encoding": "chunked"}},
        {"status": 101},
        {"status": "200 OK\r\nb: c"},
        {"status": 204, "body": "text"},
    ],
    ids=ascii,
)
def test_a_response_that_would_break_the_framing_is_refused(arguments):
    with pytest.raises(tarry.UsageError):
        tarry.WebhookResponse(**arguments)


def test_dataclasses_and_models_are_sent_as_json_and_other_objects_refused():
    @dataclass
    class Plain:
        n: int

    class Model(pydantic.BaseModel):
        n: int

    assert tarry.WebhookResponse([Plain(1), Model(n=2)]).body == b'[{"n":1},{"n":2}]'
    with pytest.raises(tarry.SerializationError, match="object has no JSON form"):
        tarry.WebhookResponse(object())
