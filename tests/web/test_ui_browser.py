"""The page in Chromium."""

from contextlib import asynccontextmanager

from playwright.async_api import expect

import tarry
from tests.support import browsing
from tests.support.page import MARKUP, Approval, failed_run, served, waiting_run, wf
from tests.support.waiting import result

pytestmark, browser = browsing.MARKS, browsing.browser


@asynccontextmanager
async def opened(browser, store):
    """A tab on the overview. A script's error or a breach of the page's policy fails the test."""
    async with tarry.Worker(wf, store, grace=0), served() as link, await browser.new_context() as c:
        tab, problems = await c.new_page(), []
        tab.on("pageerror", problems.append)
        tab.on("console", lambda m: "Failed to load" in m.text or problems.append(m.text))
        tab.on("request", lambda r: r.url.startswith(link) or problems.append(r.url))
        await tab.clock.install()
        await tab.goto(link)
        yield tab
        assert problems == []


async def follow(tab, name):
    await tab.get_by_role("link", name=name, exact=True).first.click()


async def updated(tab, locator, text):
    """Brings the next live update forward, and waits for what it shows."""
    await tab.clock.run_for(2000)
    await expect(tab.locator(locator)).to_contain_text(text)


async def test_an_operator_finds_a_waiting_run_resumes_it_and_sees_it_finish(browser, sqlite_store):
    async with opened(browser, sqlite_store) as tab:
        run = await waiting_run("expense:1", team="design")
        await waiting_run("expense:2", team="sales")
        await follow(tab, "Runs")
        await tab.get_by_label("Status").select_option("running")
        await tab.get_by_label("Attribute").fill("team")
        await tab.get_by_label("Its value").fill("design")
        await tab.get_by_role("button", name="Find").click()
        await expect(tab.locator("tbody tr")).to_have_count(1)
        await follow(tab, run.run_id)
        await tab.get_by_label("Yes").check()
        await tab.get_by_label("amount").fill("forty")
        await tab.get_by_label("note").fill("für dich")
        await tab.get_by_role("button", name="Resume").click()
        await expect(tab.get_by_role("alert")).to_contain_text("amount takes a whole number")
        await tab.get_by_label("amount").fill("40")
        await tab.get_by_role("button", name="Resume").click()
        await expect(tab.locator("#done")).to_have_text("The payload was accepted.")
        assert await result(run) == "paid 40: für dich"
        await updated(tab, "#status", "completed")
        await expect(tab.locator("#timeline [title=pay]")).to_have_count(1)
        await expect(tab.locator("#waiting")).to_have_count(0)


async def test_live_updates_leave_a_half_filled_form_and_open_values_alone(browser, sqlite_store):
    async with opened(browser, sqlite_store) as tab:
        run = await waiting_run()
        await tab.goto(f"{tab.url}runs/{run.run_id}")
        await tab.locator("#event-0-0 summary").click()
        await expect(tab.locator("#event-0-0 pre")).to_contain_text("expense:1")
        note = tab.get_by_label("note")
        await note.fill("half a thou")
        await Approval(False, 0).resume("expense:1")  # someone else is quicker
        await result(run)
        await updated(tab, "#status", "completed")
        await expect(note).to_have_value("half a thou")
        await expect(note).to_be_focused()
        await expect(tab.locator("#waiting")).to_contain_class("outdated")
        await expect(tab.locator("#event-0-0 pre")).to_be_visible()


async def test_markup_in_an_attribute_a_token_or_an_error_stays_text(browser, sqlite_store):
    async def shows_it_as_text(locator):
        await expect(tab.locator(locator)).to_contain_text(MARKUP)
        assert await tab.locator("main img, main script").count() == 0
        assert await tab.evaluate("window.injected") is None
        assert await tab.evaluate("document.documentElement.scrollWidth") <= 380

    async with opened(browser, sqlite_store) as tab:
        await tab.set_viewport_size({"width": 380, "height": 800})
        sent = []
        tab.on("request", lambda request: sent.append(request.url.partition("#")[0]))
        waiting, _ = await waiting_run(MARKUP, note=MARKUP), await failed_run(MARKUP)
        await updated(tab, "#failures", "doomed")
        await shows_it_as_text("#failures")
        await follow(tab, "doomed")
        await tab.locator("#error-0 summary").click()
        await shows_it_as_text("#error-0 pre")
        await follow(tab, "Runs")
        await shows_it_as_text(".chips")
        await follow(tab, "Hooks")
        await tab.get_by_label("start with").fill(MARKUP[:20])
        await tab.get_by_role("button", name="Filter").click()
        await expect(tab.get_by_label("start with")).to_have_attribute("value", MARKUP[:20])
        await follow(tab, MARKUP)
        await shows_it_as_text("h1")
        await follow(tab, waiting.run_id)
        await shows_it_as_text("#timeline")
        await tab.get_by_text("Terminate", exact=True).click()
        await tab.locator("#terminate [name=reason]").fill(MARKUP)
        await tab.get_by_role("button", name="Terminate this run").click()
        await expect(tab.locator("#status")).to_have_text("terminated")
        await shows_it_as_text("#summary")
        assert [url for url in sent if "pre" in url.split("/", 4)[4]] == []
