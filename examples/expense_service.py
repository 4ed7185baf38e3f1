"""An expense service on FastAPI: an emailed link, a confirmation page, reminders, a status page.

To serve it:        uvicorn --app-dir examples expense_service:app
For a quick tour:   python examples/expense_service.py    (needs httpx)

It has no login. In a real service, put the employee's routes behind yours.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from decimal import Decimal
from html import escape
from urllib.parse import quote

from fastapi import FastAPI, HTTPException
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

import tarry

DAY = 86400
REMINDERS = 2

wf = tarry.Workflows()
outbox: list[str] = []  # stands in for a mail server


class Expense(BaseModel):
    what: str
    amount: Decimal = Field(gt=0)


@wf.step
async def email_manager(subject: str, token: str) -> None:
    # Settings are read in steps, where a change cannot upset a replay.
    site = os.environ.get("SITE_URL", "http://localhost:8000")
    outbox.append(f"{site}/confirm/{token}")
    print(f"email: {subject}\n  {outbox[-1]}")


@wf.step
async def pay(expense: Expense) -> None:
    print(f"paying {expense.amount}")


def decision_in(request: tarry.WebhookRequest) -> str | None:
    with suppress(ValueError):  # anyone who has the link can post anything
        return request.form().get("decision")
    return None


async def next_decision(hook: tarry.Webhook) -> str:
    while (decision := decision_in(request := await hook)) not in ("yes", "no"):
        hook.reply(request, tarry.WebhookResponse("Choose yes or no.", 400))
    status_page = f"/expenses/{tarry.get_workflow_metadata().run_id}"
    hook.reply(request, tarry.WebhookResponse(status=303, headers={"Location": status_page}))
    return "approved" if decision == "yes" else "declined"


async def ask_manager(expense: Expense) -> str:
    question = f"{expense.amount} for {expense.what}"
    async with tarry.webhook(methods=["POST"], respond="manual", metadata=question) as hook:
        for reminders in range(1 + REMINDERS):
            await tarry.set_attributes(state=f"waiting, reminders sent: {reminders}")
            await email_manager("Reminder" if reminders else "Please decide", hook.token)
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * DAY):
                    return await next_decision(hook)
    return "expired"


@wf.workflow
async def reimburse(expense: Expense) -> str:
    outcome = await ask_manager(expense)
    await tarry.set_attributes(state=outcome)
    if outcome == "approved":
        await pay(expense)
        await tarry.set_attributes(state="paid")
    return outcome


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with tarry.Worker(wf):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/webhooks", tarry.web.webhooks())


@app.post("/expenses", status_code=202)
async def submit(expense: Expense) -> dict[str, str]:
    run = await tarry.start(reimburse, expense)
    return {"status_page": f"/expenses/{run.run_id}"}


@app.get("/confirm/{token}", response_class=HTMLResponse)
async def confirmation_page(token: str) -> str:
    """Mail scanners open links, so the link only shows a form, and the form decides."""
    try:
        hook = await tarry.get_hook_by_token(token)
    except (tarry.HookNotFoundError, tarry.LimitError):
        raise HTTPException(404, "This link has been used, or has expired.") from None
    return f"""<!doctype html><title>Expense</title>
<form method="post" action="/webhooks/{quote(token)}">
  <p>Approve {escape(hook.metadata)}?</p>
  <button name="decision" value="yes">Approve</button>
  <button name="decision" value="no">Decline</button>
</form>"""


@app.get("/expenses/{run_id}", response_class=HTMLResponse)
async def status_page(run_id: str) -> str:
    try:
        state = (await tarry.get_run(run_id).attributes()).get("state", "submitted")
    except (tarry.RunNotFoundError, tarry.LimitError):
        raise HTTPException(404, "There is no such expense.") from None
    return f"<!doctype html><title>Expense</title><p>{escape(state)}</p>"


async def tour() -> None:
    import httpx

    browser = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    # A throw-away store, and a clock that can skip days.
    async with tarry.testing.Environment(wf) as env, browser:
        submitted = await browser.post("/expenses", json={"what": "a taxi", "amount": "23.50"})
        status = submitted.json()["status_page"]
        await env.advance("3 days")
        print("status:", (await browser.get(status)).text)

        token = outbox[-1].rpartition("/")[2]
        print("the link is opened:", (await browser.get(f"/confirm/{token}")).status_code)
        await browser.post(f"/webhooks/{token}", data={"decision": "yes"})
        await env.settle()
        print("status:", (await browser.get(status)).text)
        print("the link is opened again:", (await browser.get(f"/confirm/{token}")).status_code)


if __name__ == "__main__":
    asyncio.run(tour())
