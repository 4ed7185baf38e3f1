import asyncio
import logging
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
import uvicorn
from fastapi import FastAPI

import tarry
from tarry.model import limits
from tarry.model.ids import short_hash
from tarry.store import store as store_module
from tarry.store.failures import UnavailableError
from tarry.web import webhook_app
from tests.support.http import caller, head, listening, raw_caller, status_line
from tests.support.waiting import result, types, until, until_logged


@dataclass
class Note(tarry.BaseHook):
    text: str = ""


@pytest.fixture
def serving(wf, store):
    """A worker and its webhook server."""

    @asynccontextmanager
    async def serve():
        async with (
            tarry.Worker(wf, store, grace=0) as worker,
            listening(tarry.web.serve_webhooks) as http,
        ):
            http.worker = worker
            yield http

    return serve


def collector(wf, count=1, **settings):
    @wf.workflow
    async def collect() -> list[tarry.WebhookRequest]:
        async with tarry.webhook(**settings) as hook:
            return [await hook for _ in range(count)]

    return collect


async def started(flow):
    run = await tarry.start(flow)
    return run, (await until_logged(run, "hook_created"))[0].token


async def test_a_step_hands_out_the_url_and_the_request_arrives_byte_for_byte(wf, worker):
    body, statuses = bytes(range(256)) * 1000 + b"\r\n", []

    @wf.step
    async def call(url: str) -> None:
        headers = [("X-Signature", "a"), ("X-Signature", "b"), (b"x-odd", b"\xe9")]
        response = await http.put(f"{url}?a=1&b=%C3%A9+x&a=2&c", content=body, headers=headers)
        statuses.append(response.status_code)

    @wf.workflow
    async def flow() -> tarry.WebhookRequest:
        async with tarry.webhook() as hook:
            await call(hook.url)
            return await hook

    async with listening(tarry.web.serve_webhooks) as http, worker():
        request = await result(await tarry.start(flow))
    assert statuses == [202]
    assert (request.method, request.body) == ("PUT", body)
    assert (request.headers["X-SIGNATURE"], request.headers["x-odd"]) == ("a, b", "é")
    assert request.query == {"a": "2", "b": "é x", "c": ""}
    assert request.query_string == "a=1&b=%C3%A9+x&a=2&c"


async def test_a_request_is_durable_with_no_worker_and_no_workflow_code(wf, store, worker):
    flow = collector(wf)
    async with worker():
        run, token = await started(flow)
    async with tarry.connect(store), listening(tarry.web.serve_webhooks) as http:
        assert (await http.post(f"/{token}", json={"n": 1})).status_code == 202
    async with worker():
        assert [request.json() for request in await result(run)] == [{"n": 1}]


async def test_unknown_plain_and_ended_tokens_get_the_same_404(wf, serving):
    @wf.workflow
    async def plain() -> None:
        await asyncio.gather(Note.wait(), Note.wait("named"), tarry.WebhookRequest.wait())

    flow = collector(wf)
    async with serving() as http:
        ended_run, ended = await started(flow)
        await http.post(f"/{ended}")
        await result(ended_run)
        run = await tarry.start(plain)
        tokens = [event.token for event in await until_logged(run, "hook_created", 3)]
        tokens += [ended, "t" + "x" * 32, "", "%00", "%ff", "x" * 2000]
        answers = set()
        for token in tokens:
            for method, headers in [("POST", {}), ("GET", {}), ("POST", {"Idempotency-Key": "k"})]:
                response = await http.request(method, f"/{token}", headers=headers, json={})
                del response.headers["date"]
                answers.add((response.status_code, response.text, str(response.headers)))
        assert [answer[0] for answer in answers] == [404]
        assert await types(run, "hook_received") == []


async def test_a_plain_hook_that_takes_over_the_token_is_out_of_reach(wf, serving):
    flow = collector(wf)

    @wf.workflow
    async def successor(token: str) -> str:
        return (await tarry.WebhookRequest.wait(token)).method

    async with serving() as http:
        first, token = await started(flow)
        await http.post(f"/{token}")
        await result(first)
        second = await tarry.start(successor, token)
        await until_logged(second, "hook_created")
        assert [(await http.post(f"/{token}")).status_code for _ in range(2)] == [404, 404]
        await tarry.WebhookRequest("DIRECT").resume(token)
        assert await result(second) == "DIRECT"


async def test_opening_the_link_resumes_nothing(wf, serving):
    flow = collector(wf)
    async with serving() as http:
        run, token = await started(flow)
        for method in ("GET", "HEAD", "OPTIONS"):
            response = await http.request(method, f"/{token}")
            assert response.status_code == 405
            assert response.headers["allow"] == "DELETE, PATCH, POST, PUT"
        await http.post(f"/{token}/")
        assert [request.method for request in await result(run)] == ["POST"]


async def test_only_the_named_methods_resume(wf, serving):
    flow = collector(wf, 2, methods=["get"])
    async with serving() as http:
        run, token = await started(flow)
        methods = ["GET", "HEAD", "POST", "GET"]
        statuses = [(await http.request(method, f"/{token}")).status_code for method in methods]
        assert statuses == [202, 405, 405, 202]
        assert [request.method for request in await result(run)] == ["GET", "GET"]


@pytest.mark.parametrize("kept", [[], ["Authorization"], ["cookie"]], ids=str)
async def test_credentials_are_stored_only_when_asked_for(wf, serving, kept):
    sent = {name: f"secret of {name}!" for name in ("authorization", "cookie")}
    flow = collector(wf, keep_headers=kept)
    async with serving() as http:
        run, token = await started(flow)
        await http.post(f"/{token}", headers=sent | {"Proxy-Authorization": "secret"})
        (request,) = await result(run)
        (event,) = await until_logged(run, "hook_received")
    assert event.payload.count(b"secret") == len(kept)
    assert [request.headers[name] for name in kept] == [sent[name.lower()] for name in kept]


async def test_a_body_past_the_limit_is_refused_before_it_is_read(wf, serving):
    flow = collector(wf, max_body_bytes=100)
    async with serving() as http:
        run, token = await started(flow)
        async with raw_caller(http, head(token, f"content-length: {2**40}")) as (reader, _):
            assert await status_line(reader) == 413
        unfinished = head(token, "transfer-encoding: chunked") + b"65\r\n" + b"x" * 101 + b"\r\n"
        async with raw_caller(http, unfinished) as (reader, _):
            assert await status_line(reader) == 413
        response = await http.post(f"/{token}", content=b"x" * 101)
        assert (response.status_code, response.text) == (
            413,
            "The body may have up to 100 bytes.\n",
        )
        assert (await http.post(f"/{token}", content=b"y" * 100)).status_code == 202
        assert [request.body for request in await result(run)] == [b"y" * 100]


async def test_slow_and_vanished_callers_hold_up_nobody_and_deliver_nothing(wf, serving):
    flow = collector(wf, 2)
    async with serving() as http:
        run, token = await started(flow)
        half = head(token, "content-length: 8", "expect: 100-continue") + b"half"
        async with raw_caller(http, half) as (reader, _):
            assert await status_line(reader) == 100  # so the app is reading its body
            assert (await http.post(f"/{token}", content=b"first")).status_code == 202
        await until(lambda: not requests_under_way())
        await http.post(f"/{token}", content=b"second")
        assert [request.body for request in await result(run)] == [b"first", b"second"]


def requests_under_way():
    return [task for task in asyncio.all_tasks() if "run_asgi" in task.get_coro().__qualname__]


async def test_a_body_that_never_ends_gets_408_and_a_closed_connection(wf, serving, monkeypatch):
    monkeypatch.setattr(webhook_app, "_BODY_SECONDS", 0.01)
    flow = collector(wf)
    async with serving() as http:
        run, token = await started(flow)
        async with raw_caller(http, head(token, "content-length: 8") + b"half") as (reader, _):
            assert await status_line(reader) == 408
            assert b"connection: close" in await asyncio.wait_for(reader.read(), 20)
        assert await types(run, "hook_received") == []


async def test_a_retry_with_new_headers_is_the_same_request_also_after_the_end(wf, serving):
    flow = collector(wf, 2)

    async def post(http, key, body, stamp, query=""):
        headers = {"Idempotency-Key": key, "X-Timestamp": stamp}
        return (await http.post(f"/{token}{query}", content=body, headers=headers)).status_code

    async with serving() as http:
        run, token = await started(flow)
        assert await post(http, "a", b"one", "first") == 202
        repeats = [post(http, "a", b"one", f"again {n}") for n in range(5)]
        assert await asyncio.gather(*repeats) == [202] * 5
        assert await post(http, "a", b"other", "first") == 409
        assert await post(http, "a", b"one", "first", "?other") == 409
        assert await post(http, "", b"one", "first") == 400
        assert await post(http, "k" * 1025, b"one", "first") == 400
        assert await post(http, "b", b"one", "second") == 202
        assert [each.headers["x-timestamp"] for each in await result(run)] == ["first", "second"]
        assert [each.resume_id for each in await until_logged(run, "hook_received")] == ["a", "b"]
        assert await post(http, "a", b"one", "late") == 202
    async with serving() as http:  # a server that has never seen the hook live
        assert await post(http, "b", b"one", "later") == 202
        assert await post(http, "b", b"other", "later") == 409
        assert await post(http, "c", b"one", "later") == 404


@pytest.mark.parametrize("failing", ["read", "transact"])
async def test_an_unreachable_store_gives_503(wf, store, monkeypatch, failing):
    flow = collector(wf)

    async def read(query, parameters):
        raise UnavailableError("down")

    def transact(work, done):
        asyncio.get_running_loop().call_soon(done, UnavailableError("down"))

    async with tarry.Worker(wf, store, grace=0):
        run, token = await started(flow)
        async with tarry.connect(store) as client, listening(tarry.web.serve_webhooks) as http:
            with monkeypatch.context() as patch:
                patch.setattr(store_module, "PATIENCE_SECONDS", 0.02)
                patch.setattr(client.store.backend, failing, locals()[failing])
                response = await http.post(f"/{token}", content=b"refused")
            assert (response.status_code, response.headers["retry-after"]) == (503, "5")
            assert (await http.post(f"/{token}", content=b"taken")).status_code == 202
        assert [request.body for request in await result(run)] == [b"taken"]


async def test_with_no_client_open_callers_get_503_and_the_log_says_why(caplog):
    async with listening(tarry.web.serve_webhooks) as http:
        assert (await http.post("/t" + "x" * 32)).status_code == 503
    assert "No tarry client is open" in caplog.text


async def test_a_full_inbox_gives_429(wf, store, monkeypatch):
    flow = collector(wf)
    async with tarry.Worker(wf, store, grace=0):
        _, token = await started(flow)
    monkeypatch.setattr(limits, "UNTAKEN_PAYLOADS", 2)
    async with tarry.connect(store), listening(tarry.web.serve_webhooks) as http:
        assert [(await http.post(f"/{token}")).status_code for _ in range(3)] == [202, 202, 429]


async def test_each_caller_gets_its_own_reply_and_a_repeat_the_same_one(wf, worker):
    @wf.workflow
    async def counter() -> None:
        async with tarry.webhook(respond="manual") as hook:
            for count in range(10):
                request = await hook
                body = {"echo": request.json(), "count": count}
                hook.reply(request, tarry.WebhookResponse(body, 201, {"X-Count": str(count)}))

    def post(n):
        return http.post(f"/{token}", json=n, headers={"Idempotency-Key": str(n)})

    async with worker(), listening(tarry.web.serve_webhooks) as http:
        run, token = await started(counter)
        responses = await asyncio.gather(*map(post, range(10)))
        await result(run)
        again = await post(3)
    assert [(each.status_code, each.json()["echo"]) for each in responses] == [
        (201, n) for n in range(10)
    ]
    assert sorted(int(each.headers["x-count"]) for each in responses) == list(range(10))
    assert (again.status_code, again.content) == (201, responses[3].content)
    assert again.headers["content-type"] == "application/json"


async def test_replied_text_stays_text_and_a_reply_cannot_inject_a_header(wf, serving):
    @wf.workflow
    async def echo() -> None:
        async with tarry.webhook(respond="manual") as hook:
            hook.reply(request := await hook, request.form()["say"])
            hook.reply(await hook, tarry.WebhookResponse(status=204))
            request = await hook
            hook.reply(request, tarry.WebhookResponse(None, 303, {"Location": request.query["to"]}))

    async with serving() as http:
        run, token = await started(echo)
        text = await http.post(f"/{token}", data={"say": "<b>é</b>"})
        empty = await http.post(f"/{token}")
        injected = await http.post(f"/{token}", params={"to": "/x\r\nSet-Cookie: a=b"})
        with pytest.raises(tarry.WorkflowRunFailedError, match="one line of printable ASCII"):
            await result(run)
    assert (text.text, text.headers["content-type"]) == ("<b>é</b>", "text/plain; charset=utf-8")
    assert text.headers["x-content-type-options"] == "nosniff"
    assert empty.status_code == 204
    assert injected.status_code == 502
    assert "set-cookie" not in injected.headers


async def test_the_server_checks_a_reply_that_was_changed_after_it_was_made(wf, serving):
    @wf.workflow
    async def flow() -> None:
        async with tarry.webhook(respond="manual") as hook:
            response = tarry.WebhookResponse()
            response.headers["location"] = "/x\r\nset-cookie: a=b"
            hook.reply(await hook, response)

    async with serving() as http:
        _, token = await started(flow)
        response = await http.post(f"/{token}")
    assert response.status_code == 500
    assert "set-cookie" not in response.headers


def late_replier(wf, **settings):
    @wf.workflow
    async def late() -> bytes:
        async with tarry.webhook(respond="manual", **settings) as hook:
            request = await hook
            await Note.wait("go")
            hook.reply(request, "at last")
            return request.body

    return late


async def test_a_late_reply_gives_504_and_is_kept_for_the_retry(wf, serving):
    flow = late_replier(wf, reply_timeout="200ms")

    async def replied():
        response = await http.post(f"/{token}", headers={"Idempotency-Key": "k"})
        return response.status_code != 504 and response.text

    async with serving() as http:
        run, token = await started(flow)
        assert not await replied()
        await Note().resume("go", wait=20)
        assert await until(replied) == "at last"
        assert len(await types(run, "hook_received")) == 2  # the request, and "go"


async def test_a_caller_that_leaves_while_it_waits_for_a_reply_holds_nothing(wf, serving):
    flow = late_replier(wf, reply_timeout="1h")
    async with serving() as http:
        run, token = await started(flow)
        listeners = http.worker.store.switchboard._listeners
        before = set(listeners)
        async with raw_caller(http, head(token, "content-length: 2") + b"hi"):
            await until_logged(run, "hook_received")
            assert requests_under_way()
            assert set(listeners) != before
        await until(lambda: not requests_under_way() and set(listeners) == before)
        await Note().resume("go", wait=20)
        assert await result(run) == b"hi"


async def test_a_caller_that_leaves_is_no_error_in_a_hosts_middleware(wf, sqlite_store):
    async def leave():
        return {"type": "http.disconnect"}

    async def send(message):
        statuses.append(message.get("status"))

    api, statuses = FastAPI(), []
    api.mount("/hooks", tarry.web.webhooks())
    api.middleware("http")(lambda request, go_on: go_on(request))
    flow = collector(wf)
    async with tarry.Worker(wf, sqlite_store):
        _, token = await started(flow)
        scope = {"type": "http", "method": "POST", "headers": [], "query_string": b""}
        await api(scope | {"path": f"/hooks/{token}"}, leave, send)
    assert statuses[0] == 499


@pytest.mark.parametrize("copies_scope", [False, True])
async def test_no_token_reaches_the_access_log_of_a_host_app(
    wf, sqlite_store, caplog, copies_scope
):
    flow, api, seen_by_middleware = collector(wf), FastAPI(), []
    api.mount("/hooks", tarry.web.webhooks())

    async def app(scope, receive, send):
        scope = dict(scope) if copies_scope else scope
        await api(scope, receive, send)
        seen_by_middleware.append(f"{scope['path']} {scope['raw_path']} {scope['query_string']}")

    caplog.set_level(logging.INFO, "uvicorn.access")
    host = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with tarry.Worker(wf, sqlite_store), caller(listener.getsockname()[1]) as http:
            hosting = asyncio.create_task(host.serve([listener]))
            run, token = await started(flow)
            await http.get(f"/hooks/{token}")
            await http.post(f"/hooks/{token}?code=private")
            await result(run)
            await http.post(f"/hooks/{token}")
            await http.get(f"/mistyped/{token}")
            await http.get("/login", params={"next": f"/hooks/{token}"})
            host.should_exit = True
            await hosting
    lines = [record.getMessage() for record in caplog.records if record.name == "uvicorn.access"]
    assert [line.split()[-1] for line in lines] == ["405", "202", "404", "404", "404"]
    assert all(short_hash(token) in line for line in lines)
    for line in lines + seen_by_middleware[:3]:
        assert token not in line and "private" not in line
