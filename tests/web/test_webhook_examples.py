import asyncio
import os
import re
import runpy
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn

import tarry
from tests.hooks.test_examples import EXAMPLES, output_of
from tests.support.http import caller
from tests.support.waiting import until


def test_payment_events_are_booked_once_and_in_order(tmp_path):
    assert output_of("payment_events.py", tmp_path).splitlines() == [
        "202 captured, before the charge call has returned",
        "202 captured, again, signed anew",
        "202 settled, forged",
        "202 authorized, late",
        "202 settled, on time",
        "order-7 is paid; forged events ignored: 1",
        "202 settled, again, after the run has ended",
        "ledger: order-7 authorized, order-7 captured, order-7 settled",
    ]


def test_the_tour_of_the_expense_service(tmp_path):
    output = re.sub(
        r"<!doctype.*</title>|  http.*\n", "", output_of("expense_service.py", tmp_path)
    )
    assert output.splitlines() == [
        "email: Please decide",
        "email: Reminder",
        "status: <p>waiting, reminders sent: 1</p>",
        "the link is opened: 200",
        "paying 23.50",
        "status: <p>paid</p>",
        "the link is opened again: 404",
    ]


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"sqlite+aiosqlite:///{tmp_path}/expenses.db")
    return runpy.run_path(str(EXAMPLES / "expense_service.py"))


@asynccontextmanager
async def hosted(service, monkeypatch):
    """The app under uvicorn, lifespan and all."""
    host = uvicorn.Server(uvicorn.Config(service["app"], log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with caller(listener.getsockname()[1]) as http:
            monkeypatch.setenv("SITE_URL", str(http.base_url))
            hosting = asyncio.create_task(host.serve([listener]))
            try:
                yield http
            finally:
                host.should_exit = True
                await hosting


async def submit(http, what):
    return (await http.post("/expenses", json={"what": what, "amount": 5})).json()["status_page"]


async def test_a_manager_declines_from_the_emailed_link(service, store, monkeypatch, capsys):
    async def is_declined():
        return "declined" in (await http.get(status_page)).text

    monkeypatch.setenv("TARRY_STORE", store)
    async with hosted(service, monkeypatch) as http:
        status_page = await submit(http, "<script>lunch</script>")
        (link,) = await until(lambda: service["emails"])
        page = (await http.get(link)).text
        assert "5 for &lt;script&gt;lunch" in page
        action = re.search(r'action="(.*?)"', page)[1]
        assert (await http.post(action, data={"decision": "maybe"})).status_code == 400
        decided = await http.post(action, data={"decision": "no"})
        assert (decided.status_code, decided.headers["location"]) == (303, status_page)
        await until(is_declined)
        assert (await http.post(action, data={"decision": "yes"})).status_code == 404
        assert (await http.get("/expenses/unknown")).status_code == 404
    assert "paying" not in capsys.readouterr().out


async def test_an_ignored_expense_gets_two_reminders_and_expires(service, monkeypatch):
    async with (
        tarry.testing.Environment(service["wf"], outboxes=[os.environ["DATABASE_URL"]]) as env,
        hosted(service, monkeypatch) as http,
    ):
        status_page = await submit(http, "a taxi")
        await env.advance("30 days")
        assert "expired" in (await http.get(status_page)).text
        first, *reminders = service["emails"]
        assert reminders == [first, first]
        assert (await http.get(first)).status_code == 404
