"""An expense service on FastAPI and SQLAlchemy, with an emailed link, reminders and a status page.

A claim and its run commit together, and a claim is paid once.

To serve it:        uvicorn --app-dir examples expense_service:app
For a quick tour:   python examples/expense_service.py    (needs httpx)

It has no login. In a real service, put the employee's routes behind yours.
"""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from decimal import Decimal
from hashlib import sha256
from html import escape
from urllib.parse import quote

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field
from sqlalchemy import ForeignKey, NullPool
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import tarry

DAY = 86400
REMINDERS = 2
USED = "This link has been used, or has expired."

wf = tarry.Workflows()
emails: list[str] = []  # stands in for a mail server
sessions = async_sessionmaker()


class Table(DeclarativeBase):
    pass


class Claim(Table):
    __tablename__ = "claims"

    run_id: Mapped[str] = mapped_column(primary_key=True)
    what: Mapped[str]
    cents: Mapped[int]


class Payout(Table):
    __tablename__ = "payouts"

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey(Claim.run_id))


class Expense(BaseModel):
    what: str
    amount: Decimal = Field(gt=0, max_digits=9, decimal_places=2)


@wf.step
async def email_manager(subject: str, token: str) -> None:
    # Settings are read in steps, where a change cannot upset a replay.
    site = os.environ.get("SITE_URL", "http://localhost:8000")
    emails.append(f"{site}/confirm/{token}")
    print(f"email: {subject}\n  {emails[-1]}")


@wf.step
async def pay(expense: Expense) -> None:
    payout = Payout(run_id=tarry.get_step_metadata().run_id)
    async with sessions.begin() as session:
        await tarry.once(session, "payout", lambda: session.add(payout))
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


async def open_database(url: str) -> None:
    engine = create_async_engine(url, poolclass=NullPool)
    async with engine.begin() as connection:
        await connection.run_sync(Table.metadata.create_all)
    sessions.configure(bind=engine)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    url = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///expenses.db")
    await open_database(url)
    async with tarry.Worker(wf, outboxes=[url]):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/webhooks", tarry.web.webhooks())


def page(body: str, refreshes: bool = False) -> str:
    refresh = '<meta http-equiv="refresh" content="2">' if refreshes else ""
    return f"<!doctype html>{refresh}<title>Expense</title>{body}"


@app.exception_handler(HTTPException)
async def problem_page(request: Request, error: HTTPException) -> Response:
    return HTMLResponse(page(f"<p>{escape(error.detail)}</p>"), error.status_code)


@app.middleware("http")
async def for_browsers(request: Request, go_on: Callable[..., Awaitable[Response]]) -> Response:
    """A form cannot send an Idempotency-Key. With one, a double click gets one reply twice."""
    if not request.url.path.startswith("/webhooks/"):
        return await go_on(request)
    key = sha256(await request.body()).hexdigest()
    request.scope["headers"].append((b"idempotency-key", key.encode()))
    response = await go_on(request)
    return HTMLResponse(page(f"<p>{USED}</p>"), 404) if response.status_code == 404 else response


@app.post("/expenses", status_code=202)
async def submit(expense: Expense) -> dict[str, str]:
    async with sessions.begin() as session:
        run_id = await tarry.outbox(session).start(reimburse, expense)
        session.add(Claim(run_id=run_id, what=expense.what, cents=int(expense.amount * 100)))
    return {"status_page": f"/expenses/{run_id}"}


@app.get("/confirm/{token}", response_class=HTMLResponse)
async def confirmation_page(token: str) -> str:
    """Mail scanners open links, so the link only shows a form, and the form decides."""
    try:
        hook = await tarry.get_hook_by_token(token)
    except (tarry.HookNotFoundError, tarry.LimitError):
        raise HTTPException(404, USED) from None
    return page(f"""<form method="post" action="/webhooks/{quote(token)}">
  <p>Approve {escape(hook.metadata)}?</p>
  <button name="decision" value="yes">Approve</button>
  <button name="decision" value="no">Decline</button>
</form>""")


@app.get("/expenses/{run_id}", response_class=HTMLResponse)
async def status_page(run_id: str) -> str:
    async with sessions() as session:
        if await session.get(Claim, run_id) is None:
            raise HTTPException(404, "There is no such expense.")
    state = "submitted"
    with suppress(tarry.RunNotFoundError):  # it is still in the outbox
        state = (await tarry.get_run(run_id).attributes()).get("state", state)
    return page(f"<p>{escape(state)}</p>", refreshes=state not in ("paid", "declined", "expired"))


async def tour(url: str) -> None:
    import httpx

    await open_database(url)
    browser = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    # A throw-away store, and a clock that can skip days.
    async with tarry.testing.Environment(wf, outboxes=[url]) as env, browser:
        submitted = await browser.post("/expenses", json={"what": "a taxi", "amount": "23.50"})
        status = submitted.json()["status_page"]
        await env.advance("3 days")
        print("status:", (await browser.get(status)).text)

        token = emails[-1].rpartition("/")[2]
        print("the link is opened:", (await browser.get(f"/confirm/{token}")).status_code)
        await browser.post(f"/webhooks/{token}", data={"decision": "yes"})
        await env.settle()
        print("status:", (await browser.get(status)).text)
        print("the link is opened again:", (await browser.get(f"/confirm/{token}")).status_code)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(tour(f"sqlite+aiosqlite:///{folder}/expenses.db"))
