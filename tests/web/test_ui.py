"""The page over HTTP, mounted under a prefix, on each store."""

import asyncio
import re
from urllib.parse import parse_qsl, urlsplit

import pydantic
import pytest

import tarry
from tarry.model.clock import to_micros
from tarry.web.ui import routes, throughput
from tarry.web.ui.pages import one_run, runs
from tests.support import page
from tests.support.page import MARKUP, Approval, Html, failed_run, mounted, waiting_run
from tests.support.waiting import result, types, until_logged

APPROVED = {'["approved"]': "true", '["amount"]': "40"}


@pytest.fixture
async def opened(store, wf):
    async with tarry.Worker([page.wf, wf], store, grace=0) as worker:
        yield worker


@pytest.fixture
async def http(opened):
    async with mounted() as client:
        yield client


async def form_of(http, run):
    return Html(await http.get(f"/runs/{run.run_id}")).hidden()


async def test_the_form_resumes_a_run_once_however_often_it_is_sent(http):
    run = await waiting_run("line\r\nbreak %41")
    filled = await form_of(http, run) | APPROVED
    first = await http.post("/resume", data=filled)
    assert (first.status_code, first.headers["location"]) == (
        303,
        f"/ops/runs/{run.run_id}?done=resumed",
    )
    assert await result(run) == "paid 40: none"
    assert (await http.post("/resume", data=filled)).status_code == 303
    assert await types(run, "hook_received") == ["hook_received"]
    assert "paid 40: none" in Html(await http.get(f"/runs/{run.run_id[:20].lower()}")).text


async def test_a_form_never_reaches_the_tokens_next_owner(http):
    first = await waiting_run()
    filled = await form_of(http, first) | APPROVED
    await first.terminate()
    second = await waiting_run()
    assert "has ended" in Html(await http.post("/resume", data=filled), 404).text
    await Approval(False, 0).resume("expense:1")
    assert await result(second) == "declined"


async def test_a_payload_that_does_not_fit_is_refused_with_its_cause(http):
    run = await waiting_run()
    hidden = await form_of(http, run)
    for filled, cause in [
        ({'["amount"]': "4"}, "approved needs a value"),
        (APPROVED | {'["amount"]': "1,5"}, "amount takes a whole number"),
        (APPROVED | {'["amount"]': "1.5"}, "amount is not a valid integer"),
        ({"json": '{"approved": true'}, "The JSON is broken"),
        ({"json": '{"approved": true, "amount": 1, "nte": ""}'}, "has no field 'nte'"),
        (APPROVED | {"hook_id": ""}, "hook id is empty"),
        (APPROVED | {"shape": "other"}, "Give it as JSON"),
    ]:
        assert cause in Html(await http.post("/resume", data=hidden | filled), 400).text
    await http.post("/resume", data=hidden | {"json": '{"approved": true, "amount": 7}'})
    assert await result(run) == "paid 7: none"


async def test_cancel_and_terminate_end_a_run_with_the_reason(http):
    for action in ("cancel", "terminate"):
        run = await waiting_run()
        await http.post(f"/runs/{run.run_id}/{action}", data={"reason": "sent twice"})
        (ending,) = await until_logged(run, "run_cancelled")
        assert (ending.reason, ending.terminated) == ("sent twice", action == "terminate")
        assert "sent twice" in Html(await http.get(f"/runs/{run.run_id}")).text
    refused = await http.post(f"/runs/{run.run_id}/retry")
    assert "only a failed or stalled run is retried" in Html(refused, 409).text


async def test_retry_needs_force_if_steps_ran_after_the_failure(wf, store):
    outcomes = [tarry.FatalError("down"), None]

    @wf.step
    async def charge() -> None:
        if error := outcomes.pop(0):
            raise error

    @wf.step
    async def release() -> None: ...

    @wf.workflow
    async def order() -> str:
        try:
            await charge()
        finally:
            await release()
        return "charged"

    async with tarry.Worker(wf, store), mounted() as http:
        run = await tarry.start(order)
        await until_logged(run, "run_failed")
        assert "with force" in Html(await http.post(f"/runs/{run.run_id}/retry"), 409).text
        await http.post(f"/runs/{run.run_id}/retry", data={"force": "on"})
        assert await result(run) == "charged"
        assert "run_retried" in Html(await http.get(f"/runs/{run.run_id}")).text


async def test_runs_are_filtered_and_paged(http, monkeypatch):
    monkeypatch.setattr(runs, "ROWS", 2)
    a, b, c = [(await waiting_run(f"t{n}", team=f"x={n % 2}")).run_id for n in range(3)]
    failed = (await failed_run()).run_id

    async def listed(**filters):
        return Html(await http.get("/runs", params=filters)).ids("run-")

    assert await listed() == [failed, c]
    assert await listed(status="failed") == await listed(workflow="doomed") == [failed]
    assert await listed(attr="team", value="x=0") == [c, a]
    assert await listed(attr="team", value="x=0", status="failed") == []
    newest = Html(await http.get("/runs?status=running"))
    (older,) = newest.values("href", rel="next")
    oldest = Html(await http.get(f"http://localhost{older}"))
    assert (newest.ids("run-"), oldest.ids("run-")) == ([c, b], [a])
    assert oldest.values("href", rel="next") == []
    assert (await http.get("/runs", params={"id": b})).headers["location"] == f"/ops/runs/{b}"


async def test_a_long_log_is_shown_a_part_at_a_time(http, monkeypatch):
    monkeypatch.setattr(one_run, "EVENTS", 3)
    run = await waiting_run()
    await Approval(True, 1).resume("expense:1")
    await result(run)
    shown, address = [], [f"/ops/runs/{run.run_id}?from=0"]
    while address:
        part = Html(await http.get(f"http://localhost{address[0]}"))
        shown.append(part.ids("event-0-"))
        address = part.values("href", rel="next")
    assert shown == [["0", "1", "2"], ["3", "4", "5"], ["6", "7"]]
    assert Html(await http.get(f"/runs/{run.run_id}")).ids("event-0-") == ["5", "6", "7"]


async def test_tracebacks_and_long_values_come_on_demand(http):
    message = "x" * 5000 + "the end"
    run = await failed_run(message)
    shown = Html(await http.get(f"/runs/{run.run_id}")).text
    assert "ValueError: xxx" in shown and "Traceback" not in shown and "the end" not in shown
    assert message in Html(await http.get(f"/runs/{run.run_id}/events/0")).text
    (failure,) = await until_logged(run, "step_failed")
    in_full = Html(await http.get(f"/runs/{run.run_id}/events/{failure.seq}")).text
    assert "raise ValueError(message)" in in_full


async def test_a_token_shows_its_owners_and_held_payloads(http):
    owners = []
    for _ in range(2):
        owners.append(await waiting_run())
        await owners[-1].terminate()
    await Approval(True, 9, "early").post("expense:1", resume_id="event-5")
    shown = Html(await http.post("/token", data={"token": "expense:1"}))
    runs = [link.rpartition("/")[2] for link in shown.values("href") if "/runs/" in link]
    assert runs == [run.run_id for run in reversed(owners)]
    assert "event-5" in shown.text and '"note": "early"' in shown.text
    assert "No hook has claimed" in Html(await http.post("/token", data={"token": "b"}), 404).text


async def test_hooks_are_filtered_and_paged_with_no_token_in_a_url(http, monkeypatch):
    monkeypatch.setattr("tarry.web.ui.pages.tokens.ROWS", 2)
    runs = [await waiting_run(token) for token in ("other", "secret1", "secret2", "secret3")]

    def tokens(shown):
        return [link.partition("#token=")[2] for link in shown.values("href") if "#token" in link]

    first = Html(await http.post("/hooks", data={"prefix": "secret"}))
    (more,) = first.values("href", rel="next")
    second = Html(await http.post("/hooks", data=dict(parse_qsl(urlsplit(more).fragment))))
    assert (tokens(first), tokens(second)) == (["secret1", "secret2"], ["secret3"])
    run = f"/runs/{runs[1].run_id}"
    others = [Html(await http.get(path)) for path in ("/hooks", run, f"{run}/events/2")]
    for shown in (first, second, *others):
        assert "secret" in shown.text
        addresses = shown.values("href") + shown.values("action") + shown.values("src")
        assert [each for each in addresses if "secret" in each.partition("#")[0]] == []
        assert all(each.startswith(("/ops/", "#")) for each in addresses)


async def test_the_overview_counts_runs_and_names_what_no_worker_can_take(http):
    elsewhere = tarry.Workflows()

    @elsewhere.workflow
    async def unserved() -> None: ...

    await waiting_run()
    await failed_run("no funds")
    await tarry.start(unserved)
    response = await http.get("/?period=7d")
    figures = dict(re.findall(r'<strong id="([\w-]+)"[^>]*>(\d+)', response.text))
    assert figures == {"started": "3", "failed": "1", "due": "1", "live-workers": "1"}
    assert "No live worker has unserved." in Html(response).text
    assert "no funds" in Html(response).text


async def test_counting_stops_at_its_bound_and_says_from_when_it_is_exact(store, monkeypatch):
    monkeypatch.setattr(throughput, "MOST_COUNTED", 20)
    async with tarry.connect(store) as client, mounted() as http:
        await asyncio.gather(*(tarry.start(page.doomed, "") for _ in range(40)))
        await tarry.start(page.reimburse, "")
        counted = await throughput.read(client.store, throughput.PERIODS["1h"])
        times = [to_micros(run.created_at) async for run in tarry.list_runs()]
        assert 0 < counted.total() == sum(time >= counted.counted_from for time in times) <= 20
        assert "not counted" in Html(await http.get("/")).text


async def test_users_text_is_escaped_on_every_page(http):
    waiting = await waiting_run(MARKUP, **{MARKUP: MARKUP})
    failed = await failed_run(MARKUP)
    await Approval(True, 1, MARKUP).post(f"held {MARKUP}", resume_id=MARKUP)
    paths = [
        *("/", "/runs", "/hooks", f"/runs/{waiting.run_id}", f"/runs/{failed.run_id}"),
        *(f"/runs/{waiting.run_id}/events/2", f"/runs/{failed.run_id}/events/3"),
    ]
    responses = [await http.get(path) for path in paths]
    responses += [await http.post("/token", data={"token": t}) for t in (MARKUP, f"held {MARKUP}")]
    responses.append(await http.get("/runs", params={"workflow": MARKUP, "key": MARKUP}))
    for response in responses:
        shown = Html(response)
        assert MARKUP in shown.text, response.url
        assert shown.values("onerror") == []
        assert [tag for tag, _ in shown.tags].count("script") == 1


async def test_bad_input_gets_a_page_that_names_the_cause(http, monkeypatch):
    monkeypatch.setattr(routes, "FORM_BYTES", 100)
    run = f"/runs/{(await waiting_run()).run_id}"
    for path, status, cause in [
        ("/nowhere", 404, "no such page"),
        ("/static/other.css", 404, "no such page"),
        ("/runs/ZZZ", 404, "no run 'ZZZ'"),
        ("/runs/%00", 400, "NUL"),
        ("/runs?workflow=%00", 400, "NUL"),
        ("/runs?status=done", 400, "'done' is no status"),
        ("/runs?value=x", 400, "name the attribute"),
        ("/?period=1y", 400, "one of 1h"),
        (f"{run}?from=-1", 400, "whole number"),
        (f"{run}/events/{'9' * 5000}", 400, "whole number"),
        (f"{run}/events/99", 404, "no event 99"),
    ]:
        assert cause in Html(await http.get(path), status).text
    assert "UTF-8" in Html(await http.post("/token", content=b"token=%ff"), 400).text
    assert "limit of 100" in Html(await http.post("/token", content=b"x" * 101), 400).text


async def test_the_page_serves_from_another_loop_than_the_clients(http):
    run = await waiting_run()

    async def resume_from_elsewhere():
        async with mounted() as other:
            return await other.post("/resume", data=await form_of(other, run) | APPROVED)

    assert (await asyncio.to_thread(asyncio.run, resume_from_elsewhere())).status_code == 303
    assert await result(run) == "paid 40: none"


async def test_a_payload_that_only_the_class_can_refuse_is_shown_as_skipped(wf, sqlite_store):
    class Vote(pydantic.BaseModel, tarry.BaseHook):
        stars: int

        @pydantic.field_validator("stars")
        @classmethod
        def is_odd(cls, stars):
            assert stars % 2
            return stars

    @wf.workflow
    async def poll() -> None:
        await Vote.wait()

    async with tarry.Worker(wf, sqlite_store), mounted() as http:
        run = await tarry.start(poll)
        await until_logged(run, "hook_created")
        await http.post("/resume", data=await form_of(http, run) | {'["stars"]': "2"})
        await until_logged(run, "hook_received")
        assert "payload skipped" in Html(await http.get(f"/runs/{run.run_id}")).text
