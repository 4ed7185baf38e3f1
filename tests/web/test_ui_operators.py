"""The page in Chromium as an operator uses it: on SQLite, and on PostgreSQL behind nginx."""

import asyncio
import os
import runpy
import socket
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
import uvicorn
from playwright.async_api import expect

import tarry
from tarry.web import ui
from tarry.web.ui.pages import one_run, runs, tokens
from tests.support import browsing, nginx
from tests.support.commands import Tarry, process
from tests.support.composing import Note, cancellation, failure, listed
from tests.support.databases import is_sqlite, query
from tests.support.page import MARKUP, served
from tests.support.waiting import result, until, until_logged, until_status
from tests.web import scenes
from tests.web.test_webhook_examples import EXAMPLES, hosted, submit

pytestmark, browser = browsing.MARKS, browsing.browser


@asynccontextmanager
async def behind_nginx(folder):
    settings = {"root_path": "/ops", "log_config": None, "lifespan": "off"}
    host = uvicorn.Server(uvicorn.Config(ui.app(), **settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hosting = asyncio.create_task(host.serve([listener]))
        try:
            target = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            async with nginx.proxy(folder, "/ops/", target) as port:
                yield f"http://localhost:{port}/ops/"
        finally:
            host.should_exit = host.force_exit = True
            await hosting


class Operator:
    def __init__(self, tab, link):
        self.tab, self.link = tab, link

    async def visit(self, place):
        await self.tab.goto(
            self.link + (place if isinstance(place, str) else f"runs/{place.run_id}")
        )

    async def follow(self, name):
        await self.tab.get_by_role("link", name=name).first.click()

    async def press(self, name):
        await self.tab.get_by_role("button", name=name, exact=True).first.click()

    async def fill(self, **texts):
        for label, text in texts.items():
            await self.tab.get_by_label(label.replace("__", " ")).first.fill(text)

    async def open(self, id):
        await self.tab.locator(f"#{id} > summary").click()

    async def sees(self, place, text):
        await expect(self.tab.locator(place).first).to_contain_text(text)

    async def text(self, place):
        return await self.tab.locator(place).first.inner_text()


@pytest.fixture
def page(browser, store, tmp_path):
    """`async with page() as operator`, with a worker unless `has_worker` is false."""
    if not (is_sqlite(store) or nginx.NGINX or os.environ.get("CI")):
        pytest.skip("nginx is not installed")

    @asynccontextmanager
    async def opened(has_worker=True):
        client = tarry.Worker(scenes.wf, store, grace=0) if has_worker else tarry.connect(store)
        serving = served() if is_sqlite(store) else behind_nginx(tmp_path)
        async with client, serving as link, await browser.new_context() as context:
            tab, problems = await context.new_page(), []
            tab.on("pageerror", problems.append)
            tab.on("console", lambda m: "Failed to load" in m.text or problems.append(m.text))
            yield Operator(tab, link)
            assert problems == []

    return opened


async def started(flow, *args, until="hook_created", count=1):
    run = await tarry.start(flow, *args)
    await until_logged(run, until, count)
    return run


async def test_the_runs_of_a_killed_worker_are_due_and_say_so(page, store, monkeypatch):
    command = "worker", "tests.web.scenes:wf", "--store", store, "--lease", "1h"
    async with page(has_worker=False) as operator:
        async with process(*command, cwd=Path(__file__).parents[2]):
            in_a_step = await started(scenes.busy, until="step_started")
            in_a_queued_step = await started(scenes.busy, "limited", until="step_started")
            resumed = await started(scenes.listen, "t")
            asleep = await started(scenes.nap, 3600, until="wait_created")
            overdue = await started(scenes.nap, 0.5, until="wait_created")
        await Note().resume("t")
        cli, every = Tarry(store, monkeypatch), (in_a_step, in_a_queued_step, resumed, asleep)
        for run in (*every, *([] if await overdue.status() == "completed" else [overdue])):
            await operator.visit(run)
            await operator.sees("#waiting", "A worker that has")
            assert "a worker that has" in (await cli("show", run.run_id)).stdout
        for run in every[:2]:
            await operator.visit(run)
            await operator.sees("#waiting", "whose worker has gone")
            await expect(operator.tab.locator("#timeline rect.open")).to_have_count(0)
        await operator.visit("")
        health = await cli.json("health", code=1)
        due, unfinished = (
            sum(e[name] for e in health["backlog"]) for name in ("due", "unfinished")
        )
        assert due == unfinished >= 4
        await operator.sees("#due", str(due))
        await operator.sees("#workers", "dead")
        await operator.sees("#live-workers", "0")


@pytest.mark.parametrize("is_slow", [False, True], ids=["at once", "on the next page"])
async def test_a_double_click_sends_one_payload(page, is_slow):
    async with page() as operator:
        await operator.visit(run := await started(scenes.tips))
        for count, text in enumerate(("3", "7"), 2):
            await expect(operator.tab.locator(".resume")).to_have_count(1)
            await operator.fill(cents=text)
            button = operator.tab.get_by_role("button", name="Resume")
            async with operator.tab.expect_navigation():
                await (button.click() if is_slow else button.dblclick())
            await until_logged(run, "hook_created", count)
            if is_slow:
                await operator.tab.evaluate("sessionStorage.setItem('sent', Date.now() + 9e4)")
                await button.click()
                await operator.sees(".resume [role=alert]", "double click")
        await scenes.Tip(-1).resume("tips")
        assert await result(run) == [3, 7, -1]


async def test_what_only_the_run_can_refuse_is_refused_with_its_reason(page):
    async with page() as operator:
        await operator.visit(run := await started(scenes.coded))
        await operator.fill(code="abc")
        await operator.press("Resume")
        await operator.sees(".mistake", "a code has only digits")
        await expect(operator.tab.get_by_label("code")).to_have_value("abc")
        await expect(operator.tab.locator("#done")).to_have_count(0)
        await operator.fill(code="12", due="20300131")
        await operator.press("Resume")
        await operator.sees(".mistake", "2030-01-31")
        await operator.fill(due="")
        await operator.press("Resume")
        await operator.sees("#done", "The payload was accepted.")
        assert await result(run) == "12"

        skipped, _ = await until_logged(run, "hook_received", 2)
        await operator.visit("token#token=code")
        for resume_id, says in {
            f" {skipped.resume_id} ": "only digits",
            "x": "not arrived",
        }.items():
            await operator.fill(resume__id=resume_id)
            await operator.press("Find")
            await operator.sees("#verdict", says)


async def test_each_wrong_field_has_its_message_and_the_first_the_focus(page):
    async with page() as operator:
        await operator.visit(run := await started(scenes.claim))
        await operator.fill(
            amount="-5", count="many", due="20300131", pay_to='{"kind": "bank", "account": "x"}'
        )
        await operator.press("Resume")
        await expect(operator.tab.locator(".mistake")).to_contain_text(
            [
                "must be more than 0",
                "takes a whole number",
                "2030-01-31",
                "pay_to.account is not a valid",
            ]
        )
        await expect(operator.tab.get_by_label("amount")).to_be_focused()
        await expect(operator.tab.get_by_label("amount")).to_have_value("-5")

        await operator.fill(amount=" 12.50 ", count="", due="2030-01-31", pay_to="")
        await operator.tab.get_by_label("priority").select_option(label="HIGH")
        await operator.press("Resume")
        said = await result(run)
    assert all(part in said for part in ("Decimal('12.50')", "(2030, 1, 31, 0, 0)", "HIGH"))


async def test_an_old_run_that_fails_now_is_the_newest_failure(page, store):
    async with page() as operator:
        old = await started(scenes.fails_on, "old")
        for n in range(8):
            await Note(f"young {n}").post(f"y{n}")
            await failure(await tarry.start(scenes.fails_on, f"y{n}"))
        await Note("the old one").resume("old")
        await failure(old)
        nine_days = f"created_at - {9 * 86400 * 10**6}"
        await query(
            store, f"UPDATE tarry.runs SET created_at = {nine_days} WHERE id = '{old.run_id}'"
        )
        await operator.visit("")
        await operator.sees("#failures .rows > div", "the old one")
        await operator.sees("#failed", "9")
        await operator.follow("All 9")
        await operator.sees("tbody tr", "the old one")


async def test_a_retry_keeps_the_history_and_leads_to_the_earlier_log(page):
    async with page() as operator:
        scenes.outages.append("no funds")
        await operator.visit(await started(scenes.saga, until="run_failed"))
        await operator.open("retry")
        await operator.tab.get_by_label("Even if steps ran").check()
        await operator.press("Retry this run")
        await operator.sees("#status", "completed")
        charge = operator.tab.locator("a.lane", has_text="charge").locator("rect > title")
        await expect(charge).to_contain_text(["RetriesExhaustedError", "completed"])
        await operator.sees("a.lane.undone", "refund")
        await operator.follow("The earlier log")
        await operator.sees("#logs", "This is an earlier log")
        await operator.tab.locator("details.event", has_text="step_failed").click()
        await operator.sees("#events pre", "no funds")

        await operator.visit(await started(scenes.rounds, 2, until="run_completed"))
        for left in (1, 2):
            await operator.follow("The earlier log")
            await operator.sees("#events .event", f'"left": {left}')
        await operator.sees("#events time", f"{datetime.now(UTC):%Y-%m-}")


async def test_a_slow_step_is_not_hidden_by_timers_that_were_met(page):
    async with page() as operator:
        await operator.visit(await started(scenes.timed, until="step_started", count=26))
        await expect(operator.tab.locator("#waiting .badge")).to_have_text(["step", "timer"])
        await operator.sees("#waiting .checkpoint", '{"page": 41}')


async def test_terminating_says_what_really_happened(page):
    async with page() as operator:
        for token in ("cancelled", "completed", "terminated"):
            await operator.visit(run := await started(scenes.listen, token))
            await operator.open("terminate")
            await operator.tab.keyboard.press("Escape")
            await expect(operator.tab.locator("#terminate form")).to_be_hidden()
            await operator.open("terminate")
            if token != "terminated":
                await (run.cancel() if token == "cancelled" else Note().resume(token))
                await until_status(run, token)
            await operator.press("Terminate this run")
            if token == "completed":
                await operator.sees("#terminate [role=alert]", "has already completed")
            else:
                await operator.sees("#done", "already been" if token == "cancelled" else "was term")
                await operator.sees("#status", token)
        await operator.visit("runs?status=cancelled")
        await expect(operator.tab.locator("tbody .badge")).to_have_text(["terminated", "cancelled"])


async def test_children_held_payloads_and_events_are_paged_and_opened(page, monkeypatch):
    monkeypatch.setattr(one_run, "CHILDREN", 2)
    monkeypatch.setattr(one_run, "EVENTS", 3)
    for module in (runs, tokens):
        monkeypatch.setattr(module, "ROWS", 3)
    async with page() as operator:
        await operator.visit(await started(scenes.family, 5, until="run_completed"))
        await operator.tab.locator("#paging-below").get_by_text("First").click()
        await operator.sees("#events .event", "run_created")
        await operator.follow("List them all")
        await operator.follow("Older")
        await expect(operator.tab.locator("tbody tr")).to_have_count(2)

        for n in range(5):
            await Note(f"{'x' * 300} end of {n}").post("nobody's")
        await operator.visit("token#token=+nobody%27s+")
        await operator.follow("More")
        await expect(operator.tab.locator("#held .wait")).to_have_count(2)
        await operator.tab.locator("#held summary").first.click()
        await operator.sees("#held pre", "end of 3")


async def test_an_update_leaves_what_is_being_read(page, monkeypatch):
    monkeypatch.setattr(one_run, "EVENTS", 4)
    async with page() as operator:
        await operator.visit(await started(scenes.chatty, "t"))
        await operator.open("event-0-0")
        await operator.tab.locator("#event-0-2 code").select_text()
        for n in range(6):
            await Note(f"note {n}").resume("t")
        await operator.sees("#events", "note 5")
        await operator.sees("#event-0-0 pre", '"token": "t"')
        assert await operator.tab.evaluate("String(getSelection())") == "hook_created"
        await expect(operator.tab.locator("#event-0-1")).to_have_count(0)


async def test_a_search_is_forgiving_and_a_group_shows_its_members(page):
    async with page() as operator:
        labelled = scenes.grouped.with_options(key="k1", attributes={"team": "red"})
        run, other = await started(labelled, until="run_failed"), await started(scenes.listen, "t")
        for typed in (
            {"Attribute": " team ", "Its__value": "red "},
            {"Attribute": "team = red"},
            {"Run__id": "team=red"},
            {"Start__key": " k1 "},
        ):
            await operator.visit("runs")
            await operator.fill(**typed)
            async with operator.tab.expect_navigation():
                await operator.press("Find")
            await expect(operator.tab.locator("tbody tr")).to_contain_text([run.run_id])
            await expect(operator.tab.locator("tbody tr")).to_have_count(1)
        await operator.sees("tbody", "ValueError: first; KeyError: 'second'")
        await operator.visit(f"runs?id=+{run.run_id[:3].lower()}")
        await expect(operator.tab.locator("tbody tr")).to_contain_text([run.run_id, other.run_id])
        await operator.visit(run)
        await operator.open("error-0")
        await operator.sees("#error-0", "member 2")


async def test_all_runs_of_a_filter_are_counted_and_then_acted_on(page, monkeypatch):
    monkeypatch.setattr(runs, "ROWS", 2)
    async with page() as operator:
        waiting = [await started(scenes.listen, f"t{n}") for n in range(5)]
        await Note().resume("t0")
        await result(waiting[0])
        other = await started(scenes.chatty, "other")
        await operator.visit("runs?workflow=listen")
        await operator.follow("Cancel…")
        late = await started(scenes.listen, "late")
        await Note().resume("t1")
        await result(waiting[1])
        await operator.fill(Reason="a clean-up")
        await operator.press("Cancel 4 runs")
        await operator.sees("[role=status].good", "3 runs: cancel requested")
        await operator.sees("#refused", "has already completed")
        assert {(await cancellation(run)).reason for run in waiting[2:]} == {"a clean-up"}
        assert [await run.status() for run in (other, late)] == ["running"] * 2

        await operator.follow("Back to the list")
        await operator.follow("Delete…")
        await operator.press("Delete 5 runs")
        await operator.sees("[role=status].good", "5 runs: deleted")
        assert len(await listed()) == 2


async def test_a_form_starts_one_run(page, store):
    async with page() as operator:
        await until(lambda: query(store, "SELECT 1 FROM tarry.signatures"))
        await operator.visit("runs")
        await operator.follow("Start a run")
        await operator.tab.get_by_label("Workflow").select_option("order")
        await operator.press("Choose")
        await operator.fill(amount="much")
        assert "a default" not in await operator.tab.content()
        await operator.press("Start")
        await expect(operator.tab.locator(".mistake")).to_contain_text(["number", "needs a value"])
        await operator.fill(amount="1.10")
        await operator.tab.get_by_label("HIGH").check()
        await operator.tab.get_by_role("button", name="Start").dblclick()
        await operator.sees("#result-0", "1.10 HIGH a default")
        assert len(await listed()) == 1


async def test_arguments_that_only_a_worker_can_refuse_leave_no_run(page, store):
    async with page() as operator:
        await until(lambda: query(store, "SELECT 1 FROM tarry.signatures"))
        await operator.visit("start?workflow=enrol")
        await operator.tab.get_by_text("Write it as JSON instead").click()
        await operator.tab.get_by_label("Start key").last.fill("once")
        await operator.fill(All__the__arguments='{"code": {"code": "abc"}}')
        await operator.press("Send JSON")
        await operator.sees("[role=alert]:not(:empty)", "a code has only digits")
        assert await listed() == []
        await operator.fill(All__the__arguments='{"code": {"code": "12"}}')
        await operator.press("Send JSON")
        await operator.sees("#result-0", "12")


async def test_an_action_whose_answer_is_lost_is_done_once(page):
    async def lose(route):
        own_site = {"sec-fetch-site": "same-origin"}
        await route.fetch(max_redirects=0, headers=route.request.headers | own_site)
        await route.abort()

    async def twice(action, button, meanwhile):
        await operator.open(action)
        await operator.tab.route(f"**/{action}", lose, times=1)
        await operator.press(button)
        await operator.sees(f"#{action} [role=alert]", "safe to send this again")
        await meanwhile()
        await operator.press(button)

    async def fails_again():
        await until_logged(run, "run_retried")
        await failure(run)

    async with page() as operator:
        await operator.visit(run := await started(scenes.grouped, until="run_failed"))
        await twice("retry", "Retry this run", fails_again)
        await operator.sees("#retry [role=alert]", "has been retried since")
        await operator.tab.keyboard.press("Escape")
        await expect(operator.tab.locator("#rewind [name=log]")).to_have_value("1")

        await operator.visit("act?verb=retry&status=failed")
        await operator.press("Retry 1 run")
        await operator.sees("[role=status].good", "1 run: revived")
        await failure(run)
        await operator.tab.reload()
        await operator.sees("#refused", "has been retried since")

        await tarry.schedule("daily", scenes.nap.bind(0), every="1d")
        await operator.visit("schedule?id=daily")
        await twice("trigger", "Start a run", listed)
        await operator.sees("#done", "The run was started")
        assert len(await listed(workflow="nap")) == 1


async def test_a_notice_and_an_opened_value_do_not_go_stale(page):
    async with page() as operator:
        await operator.visit(run := await started(scenes.counter))
        await operator.open("pause")
        await operator.press("Pause this run")
        await operator.sees("#done", "was paused")
        await run.unpause()
        await Note("one").resume("counter")
        await expect(operator.tab.locator("#done")).to_have_count(0)
        await operator.open("state-0")
        await operator.sees("#state-0 pre", "one")
        await Note("two").resume("counter")
        await operator.sees("#state-0 pre", "two")


async def test_a_scrolled_list_stays_where_it_is(page):
    async with page(has_worker=False) as operator:
        listed_runs = [await tarry.start(scenes.nap, 1) for _ in range(45)]
        await operator.visit("runs")
        row = operator.tab.locator("tr", has_text=listed_runs[20].run_id)
        await row.evaluate("row => row.scrollIntoView()")
        place = (await row.bounding_box())["y"]
        for _ in range(2):
            newest = [await tarry.start(scenes.nap, 1) for _ in range(2)][-1]
            await operator.sees("tbody", newest.run_id)
            assert (await row.bounding_box())["y"] == pytest.approx(place, abs=2)


async def test_queues_limits_and_schedules_are_shown_and_changed(page):
    async with page() as operator:
        await started(scenes.busy, "limited", until="step_started")
        unserved = await started(scenes.busy, "render", until="step_queued")
        await operator.visit(waiting := await started(scenes.busy, "limited", until="step_queued"))
        await operator.open("state-0")
        await operator.sees("#state-0 pre", '"phase": "limited"')
        await operator.follow("step/limited")
        await operator.open("set")
        await operator.fill(Concurrency="two")
        await operator.press("Set the limit")
        await operator.sees("#set [role=alert]", "no concurrency")
        await operator.fill(Concurrency="2")
        await operator.press("Set the limit")
        await until_logged(waiting, "step_started")
        await operator.sees("#whole", "set at run time")
        await operator.visit(unserved)
        await operator.follow("gpu")
        await operator.sees("#queue-gpu", "render")

        nightly = await tarry.schedule("nightly / ü", scenes.nap.bind(0), every="1h")
        await operator.follow("Schedules")
        await operator.follow("nightly")
        await operator.open("pause")
        await operator.press("Pause this schedule")
        await operator.sees("#summary", "paused")
        await operator.open("backfill")
        await operator.fill(Since="3h")
        await operator.press("Start those runs")
        await operator.sees("#done", "past ticks: 3")
        await operator.open("trigger")
        await operator.press("Start a run")
        await operator.sees("#summary", (await until(lambda: _fourth(nightly))).run_id)


async def _fourth(schedule):
    found = await listed(workflow="nap")
    return len(found) == 4 and found[0]


async def test_nothing_runs_off_a_phones_screen(page):
    long = "W" * 150
    async with page() as operator:
        await operator.tab.set_viewport_size({"width": 320, "height": 640})
        labelled = scenes.fails_on.with_options(key=long, attributes={long: long})
        await Note(long + MARKUP).post(long, resume_id=long)
        failed = await started(labelled, long, until="run_failed")
        await Note(long).post(long, resume_id=long + "2")
        await tarry.schedule(long, scenes.nap.bind(0), cron="0 9 * * 1", timezone="Asia/Kolkata")
        shown = [
            failed,
            await started(scenes.claim),
            await started(scenes.rounds, 1, until="run_completed"),
        ]
        for step in ("limited", "limited", "render"):
            shown.append(await started(scenes.busy, step, until="step_queued"))
        places = ["", "runs", "hooks", f"token#token={long}&id={long}", "queues", "schedules"]
        places += [f"schedule?id={long}", "limit?name=limited", "start?workflow=order", "outbox"]
        places += [f"act?verb=retry&key={long}", f"runs/{failed.run_id}/events/3", *shown]
        for place in places:
            await operator.visit(place)
            await expect(operator.tab.locator("h1")).to_be_visible()
            await expect(operator.tab.locator("#problem")).to_have_count(0)
            await operator.tab.evaluate("for (const d of document.all) d.open = true")
            beyond = await operator.tab.evaluate("""[...document.querySelectorAll('body *')]
                .filter((e) => !e.closest('pre, .clip') && e.checkVisibility())
                .map((e) => [e.outerHTML.slice(0, 80), e.getBoundingClientRect()])
                .filter(([, box]) => box.right > innerWidth + 1 || box.left < -1)""")
            assert [html for html, _ in beyond] == [], place


async def test_a_double_click_approves_an_expense(browser, sqlite_store, tmp_path, monkeypatch):
    monkeypatch.setenv("TARRY_STORE", sqlite_store)
    monkeypatch.setenv("DATABASE_URL", f"sqlite+aiosqlite:///{tmp_path}/expenses.db")
    service = runpy.run_path(str(EXAMPLES / "expense_service.py"))
    async with hosted(service, monkeypatch) as http, await browser.new_context() as context:
        status, *forms = [await context.new_page() for _ in range(4)]
        await status.goto(str(http.base_url.join(await submit(http, "a taxi"))))
        (link,) = await until(lambda: service["emails"])
        for tab in forms:
            await tab.goto(link)
        for tab, name in zip(forms, ("Approve", "Approve", "Decline"), strict=True):
            await tab.get_by_role("button", name=name).dblclick()
            await expect(tab.locator("p")).to_contain_text("paid" if name == "Approve" else "used")
        await expect(status.locator("p")).to_have_text("paid")
        await status.goto(link)
        await expect(status.locator("p")).to_have_text("This link has been used, or has expired.")
