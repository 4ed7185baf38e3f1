"""A payment whose provider sends signed events early, twice and out of order, over real HTTP.

Needs the extra `web`, and httpx for the stand-in provider.
"""

import asyncio
import hmac
import json
import tempfile
import time
from pathlib import Path

import httpx

import tarry

SIGNING_KEY = b"shared with the provider"
STAGES = ["authorized", "captured", "settled"]

wf = tarry.Workflows()


def signature(timestamp: str, body: bytes) -> str:
    return hmac.new(SIGNING_KEY, timestamp.encode() + b"." + body, "sha256").hexdigest()


@wf.step
async def create_charge(order: str, callback_url: str) -> None:
    await provider.create_charge(callback_url)


@wf.step
async def is_genuine(request: tarry.WebhookRequest) -> bool:
    """A step, so that changing the key cannot change what a replay decides."""
    expected = signature(request.headers.get("X-Timestamp", ""), request.body)
    return hmac.compare_digest(expected.encode(), request.headers.get("X-Signature", "").encode())


@wf.step
async def book(order: str, stage: str) -> None:
    ledger.append(f"{order} {stage}")


@wf.workflow
async def checkout(order: str) -> str:
    seen: set[str] = set()
    forged = 0
    async with tarry.webhook() as hook, asyncio.timeout(7 * 86400):
        # The URL works before this step starts, and what comes meanwhile is kept.
        await create_charge(order, hook.url)
        for stage in STAGES:
            while stage not in seen:  # an event that is ahead of its turn waits in `seen`
                request = await hook
                if await is_genuine(request):
                    seen.add(request.json()["type"])
                else:
                    forged += 1
            await book(order, stage)
    return f"{order} is paid; forged events ignored: {forged}"


class Provider:
    """Stands in for a payment provider, on a bad day."""

    def __init__(self) -> None:
        self.callback_url = ""
        self.charged = asyncio.Event()

    async def create_charge(self, callback_url: str) -> None:
        self.callback_url = callback_url
        await self.send("evt_2", "captured", "before the charge call has returned")
        self.charged.set()

    async def send(self, event_id: str, stage: str, remark: str, forged: bool = False) -> None:
        body, timestamp = json.dumps({"id": event_id, "type": stage}).encode(), str(time.time_ns())
        headers = {
            "Idempotency-Key": event_id,
            "X-Timestamp": timestamp,
            "X-Signature": "guess" if forged else signature(timestamp, body),
        }
        async with httpx.AsyncClient(trust_env=False) as http:
            response = await http.post(self.callback_url, content=body, headers=headers)
        print(f"{response.status_code} {stage}, {remark}")


provider = Provider()
ledger: list[str] = []


async def main() -> None:
    listening = asyncio.Event()
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"), asyncio.TaskGroup() as tasks:
            serving = tarry.web.serve_webhooks("127.0.0.1", 0, lambda port: listening.set())
            server = tasks.create_task(serving)
            await listening.wait()

            run = await tarry.start(checkout, "order-7")
            await provider.charged.wait()
            await provider.send("evt_2", "captured", "again, signed anew")
            await provider.send("evt_9", "settled", "forged", forged=True)
            await provider.send("evt_1", "authorized", "late")
            await provider.send("evt_3", "settled", "on time")
            print(await run.return_value())
            await provider.send("evt_3", "settled", "again, after the run has ended")
            print("ledger:", ", ".join(ledger))
            server.cancel()


if __name__ == "__main__":
    asyncio.run(main())
