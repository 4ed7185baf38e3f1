"""What became of a payload."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, TypeVar

import anyio
from msgspec import Struct

from tarry.model import events, limits
from tarry.operating import workers
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.rules.sending import FindPayload
from tarry.store.store import Store

VERDICT_SECONDS = 2.0
T = TypeVar("T")


class Arrival(Struct):
    accepted: bool
    run_id: str | None  # None while the payload is held
    # waiting: for its run to look. untaken: its hook ended first. rewound: its hook is undone.
    state: Literal["unknown", "held", "waiting", "received", "skipped", "untaken", "rewound"]
    log: int | None = None
    seq: int | None = None  # of its event
    problems: dict[str, str] = {}  # why it was skipped, by field

    @property
    def reason(self) -> str:
        found = [f"{field}: {text}" if field else text for field, text in self.problems.items()]
        return "; ".join(found) or "it does not fit the hook's class"


async def of(store: Store, token: str, resume_id: str) -> Arrival:
    arrival = await _as_logged(store, token, resume_id)
    if arrival.state == "received":
        run = await reading.run(store, arrival.run_id or "")
        if run.log == arrival.log and arrival.seq in await _left_behind(store, run):
            arrival.state = "untaken"
    return arrival


async def _as_logged(store: Store, token: str, resume_id: str) -> Arrival:
    names = limits.check_name("token", token), limits.check_name("resume id", resume_id)
    found = await store.call(FindPayload(*names))
    if found is None:
        return Arrival(False, None, "unknown")
    if (event := found.event) is None:
        return Arrival(True, found.run_id, "waiting" if found.run_id else "held")
    if event.skipped:
        return Arrival(True, found.run_id, "skipped", found.log, event.seq, event.problems or {})
    state: Literal["received", "rewound"] = "received" if event.hook_id else "rewound"
    return Arrival(True, found.run_id, state, found.log, event.seq)


async def _left_behind(store: Store, run: RunRow) -> set[int]:
    """The payloads that the log shows were never taken. It has only counts, but a hook's payloads
    are taken in order. An ending's count does not say which of several hooks it is for."""
    live: defaultdict[str, dict[str, int]] = defaultdict(dict)
    left: set[int] = set()
    async for page in reading.log(store, run):
        for event in page:
            match event:
                case events.HookReceived(skipped=False):
                    live[event.hook_id][event.resume_id] = event.seq
                case events.HookReturned():
                    for resume_id in event.resume_ids:
                        live[event.hook_id].pop(resume_id, None)
                case events.HookDisposed():
                    left.update(_last(live.pop(event.hook_id, {}), event.untaken))
                case events.RunEnded():
                    spare = sum(map(len, live.values())) - event.untaken
                    for payloads in live.values():
                        left.update(_last(payloads, len(payloads) - spare))
    return left


def _last(payloads: dict[str, int], count: int) -> list[int]:
    return [*payloads.values()][-count:] if count > 0 else []


async def verdict(store: Store, token: str, resume_id: str) -> Arrival:
    """Only the run has the payload's class, so this waits a moment if a worker can ask it."""
    look = partial(_as_logged, store, token, resume_id)
    if (arrival := await look()).state != "waiting":
        return arrival
    return await for_a_moment(store, arrival.run_id or "", look, lambda it: it.state == "waiting")


async def for_a_moment(
    store: Store, run_id: str, look: Callable[[], Awaitable[T]], is_open: Callable[[T], bool]
) -> T:
    """Looks until the run has decided something, unless no worker will have it do so."""
    run, found, pause = await reading.run(store, run_id), await look(), 0.005
    if is_open(found) and not run.is_held and (await workers.roll(store)).able(run.workflow):
        with anyio.move_on_after(VERDICT_SECONDS):
            while is_open(found):
                await anyio.sleep(pause := min(2 * pause, 0.25))
                found = await look()
    return found
