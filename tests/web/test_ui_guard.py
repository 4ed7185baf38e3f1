"""What the page refuses."""

import asyncio

import httpx
import pytest

import tarry
from tarry.web import ui
from tests.support import page
from tests.support.page import Html, mounted, served, waiting_run
from tests.support.waiting import until


@pytest.fixture
async def worker(sqlite_store):
    async with tarry.Worker(page.wf, sqlite_store, grace=0) as opened:
        yield opened


async def test_the_printed_link_is_on_loopback_and_nothing_answers_without_its_secret(
    worker, capsys
):
    serving = asyncio.create_task(ui.serve(port=0))
    link = (await until(lambda: capsys.readouterr().out)).strip()
    root, secret = link.rstrip("/").rsplit("/", 1)
    assert root.startswith("http://127.0.0.1:") and len(secret) >= 32
    run = await waiting_run()
    async with httpx.AsyncClient(trust_env=False, headers={"Origin": root}) as http:
        assert "Overview" in Html(await http.get(link.rstrip("/"), follow_redirects=True)).text
        for wrong in ("", "/runs", "/static/page.js", f"/{secret[:-1]}/", f"/{secret}x/", "/é/"):
            refused = await http.get(root + wrong)
            assert refused.status_code == 403 and secret not in refused.text
        assert (await http.post(f"{root}/runs/{run.run_id}/terminate")).status_code == 403
        assert (await http.get(link, headers={"Host": "other.example"})).status_code == 403
    assert await run.status() == "running"
    async with served() as second:
        assert secret not in second
    serving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await serving


async def test_only_known_hosts_are_answered(worker):
    known = ["localhost:80", "127.0.0.1:9", "[::1]:9", "OPS.example", "ops.example:8443"]
    unknown = ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a@[::1]", ""]
    async with mounted(hosts=["ops.example"]) as http:
        for host in known + unknown:
            answer = await http.get("/hooks", headers={"Host": host})
            assert answer.status_code == (200 if host in known else 403), host


@pytest.mark.parametrize("name", ["*", "https://ops.example", "ops.example:80", ""])
def test_a_host_that_could_never_match_is_refused(name):
    with pytest.raises(ValueError, match="no scheme, port or wildcard"):
        ui.app(hosts=[name])


async def test_a_form_from_elsewhere_changes_nothing(worker):
    run = await waiting_run()
    path = f"/runs/{run.run_id}/terminate"
    async with mounted(hosts=["ops.example"]) as http:
        del http.headers["Origin"]
        for headers in [
            {},
            {"Origin": "null"},
            {"Origin": "http://other.example"},
            {"Origin": "http://localhost:81"},
            {"Origin": "https://ops.example:81"},
            {"Origin": "http://localhost", "Sec-Fetch-Site": "same-site"},
        ]:
            assert (await http.post(path, headers=headers)).status_code == 403, headers
        assert await run.status() == "running"
        await http.post(path, headers={"Origin": "https://ops.example"})  # as through a proxy
    assert await run.status() == "cancelled"


@pytest.mark.parametrize("method", ["GET", "HEAD"])
async def test_reading_changes_nothing(sqlite_store, method):
    async with tarry.Worker(page.wf, sqlite_store, grace=0):
        run = await waiting_run()
    async with tarry.connect(sqlite_store) as client, mounted() as http:
        shown = Html(await http.get(f"/runs/{run.run_id}"))
        filled = shown.hidden() | {"json": '{"approved": true, "amount": 1}'}
        addresses = set(shown.values("action"))
        assert len(addresses) == 4
        for address in addresses | {each for each in shown.values("href") if each[0] == "/"}:
            answer = await http.request(method, f"http://localhost{address}", params=filled)
            assert answer.status_code == (404 if address in addresses else 200)
        assert client.store.commits == 0


async def test_a_read_only_page_offers_and_takes_no_action(worker):
    run = await waiting_run()
    async with mounted(read_only=True) as http:
        assert Html(await http.get(f"/runs/{run.run_id}")).values("action") == []
        for path in ("/resume", f"/runs/{run.run_id}/terminate"):
            assert (await http.post(path)).status_code == 405
    assert await run.status() == "running"


async def test_every_answer_forbids_inline_code_framing_and_caching(worker):
    async with mounted() as http:
        for path in ("/", "/nowhere", "/static/page.js"):
            headers = (await http.get(path)).headers
            policy = headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
            assert headers["cache-control"] == "no-store"
            assert headers["referrer-policy"] == "same-origin"


async def test_with_no_client_open_the_error_says_how_to_open_one():
    async with mounted() as http:
        assert "tarry.connect(store)" in Html(await http.get("/"), 503).text
    with pytest.raises(RuntimeError, match="No tarry client is open"):
        await ui.serve(port=0)
