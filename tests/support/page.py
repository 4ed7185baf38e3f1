"""Workflows for the web page to show, and a reader of its HTML."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from html.parser import HTMLParser

import httpx
from starlette.applications import Starlette
from starlette.routing import Mount

import tarry
from tarry.web import ui
from tests.support.waiting import until_logged

MARKUP = '"\'></pre></title><img src=x onerror="window.injected=1"><script>injected=1</script>&amp;'
wf = tarry.Workflows()


@dataclass
class Approval(tarry.BaseHook):
    approved: bool
    amount: int
    note: str = "none"


@wf.step
async def pay(amount: int) -> int:
    return amount


@wf.workflow
async def reimburse(token: str) -> str:
    async with Approval.wait(token=token, metadata={"for": token}) as hook:
        decision = await hook
    return (
        f"paid {await pay(decision.amount)}: {decision.note}" if decision.approved else "declined"
    )


@wf.step(max_retries=0)
async def crash(message: str) -> None:
    raise ValueError(message)


@wf.workflow
async def doomed(message: str) -> None:
    await crash(message)


async def waiting_run(token="expense:1", **attributes):
    run = await tarry.start(reimburse.with_options(attributes=attributes), token)
    await until_logged(run, "hook_created")
    return run


async def failed_run(message="no funds"):
    run = await tarry.start(doomed, message)
    await until_logged(run, "run_failed")
    return run


def mounted(**settings):
    """A client of the page under /ops, which calls the app directly."""
    site = Starlette(routes=[Mount("/ops", ui.app(**settings))])
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(site),
        base_url="http://localhost/ops",
        headers={"Origin": "http://localhost"},
    )


@asynccontextmanager
async def served():
    """The link to the page, on a free port."""
    link = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(ui.serve(port=0, on_link=link.set_result))
    try:
        yield await asyncio.wait_for(link, 20)
    finally:
        serving.cancel()
        await asyncio.wait([serving])


class Html(HTMLParser):
    def __init__(self, response, status=200):
        assert response.status_code == status, response.text
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name, **matching):
        """That attribute, of each tag that has it and the `matching` ones."""
        return [
            attributes[name]
            for _, attributes in self.tags
            if name in attributes and matching.items() <= attributes.items()
        ]

    def ids(self, prefix):
        return [each.removeprefix(prefix) for each in self.values("id") if each.startswith(prefix)]

    def hidden(self):
        names, values = self.values("name", type="hidden"), self.values("value", type="hidden")
        return dict(zip(names, values, strict=True))
