"""Requests as a worker or a client would make them, for tests that speak to the store itself."""

import asyncio
from collections.abc import Callable
from typing import Any

from tarry.codec import comparing, fitting, wire
from tarry.model import ids
from tarry.model.clock import SECOND
from tarry.model.commands import CreateHook, NewRun, StartKey
from tarry.store import reading
from tarry.store.custody import Fence
from tarry.store.rows import WorkerRow
from tarry.store.rules.flush import Flush
from tarry.store.rules.leases import Renew
from tarry.store.rules.ownership import Take
from tarry.store.rules.sending import Send
from tarry.store.rules.starting import Start
from tarry.store.tx.request import Request

HOUR = 3600 * SECOND


class Apply(Request[Any]):
    """Runs any function of the transaction as a rule."""

    rule: Callable[..., Any]

    def apply(self, tx):
        return self.rule(tx)


def start(owner=None, key=None, **options):
    key = key and StartKey(key, "", (b"", b""), lambda created: False)
    return Start(NewRun(ids.new_id(0), "flow", wire.pack({}), bytes(48), key, **options), owner)


def send(token, resume_id, value=0, **options):
    payload = wire.pack(value)
    return Send(
        token,
        resume_id,
        payload,
        comparing.digest(payload),
        0,
        "",
        fitting.check_stored,
        comparing.same,
        **options,
    )


def create(token, hook_id):
    return CreateHook(0, hook_id, token, None, "", None, None)


def flush(run, *commands, facts=(), **options):
    return Flush(
        fence=Fence.of(run),
        facts=[*facts],
        commands=[*commands],
        taken_upto=run.mail_taken,
        **options,
    )


def renewal(worker, lease=HOUR):
    row = WorkerRow(worker, "host", 1, 0, 0, "0", 1, '["flow"]', "[]", lease=lease)
    return Renew(row)


def take(worker, limit=100):
    return Take(worker, ("flow",), limit)


async def owned_run(store, worker="w", token=None):
    """A new run that `worker` has taken, with a live hook if there is a token."""
    await store.call(renewal(worker))
    run = await reading.run(store, await store.call(start(owner=worker)))
    if token is not None:
        await store.call(flush(run, create(token, f"{run.id}.hook")))
    return await reading.run(store, run.id)


async def logged(store, run_id):
    run = await reading.run(store, run_id)
    return [event async for page in reading.log(store, run) for event in page]


async def together(store, *batch):
    """The answers, or errors, of requests that share one transaction."""
    return await asyncio.gather(*map(store.call, batch), return_exceptions=True)
