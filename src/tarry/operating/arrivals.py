"""What became of a payload."""

from typing import Literal

import anyio
from msgspec import Struct

from tarry.model import limits
from tarry.operating import workers
from tarry.store import reading
from tarry.store.rules.sending import FindPayload
from tarry.store.store import Store

VERDICT_SECONDS = 2.0


class Arrival(Struct):
    accepted: bool
    run_id: str | None  # None while the payload is held
    state: Literal["unknown", "held", "waiting", "received", "skipped"]  # waiting: for its run
    log: int | None = None
    seq: int | None = None  # of its event
    problems: dict[str, str] = {}  # why it was skipped, by field

    @property
    def reason(self) -> str:
        found = [f"{field}: {text}" if field else text for field, text in self.problems.items()]
        return "; ".join(found) or "it does not fit the hook's class"


async def of(store: Store, token: str, resume_id: str) -> Arrival:
    names = limits.check_name("token", token), limits.check_name("resume id", resume_id)
    found = await store.call(FindPayload(*names))
    if found is None:
        return Arrival(False, None, "unknown")
    if (event := found.event) is None:
        return Arrival(True, found.run_id, "waiting" if found.run_id else "held")
    if event.skipped:
        return Arrival(True, found.run_id, "skipped", found.log, event.seq, event.problems or {})
    return Arrival(True, found.run_id, "received", found.log, event.seq)


async def verdict(store: Store, token: str, resume_id: str) -> Arrival:
    """Only the run has the payload's class, so this waits a moment if a worker can ask it."""
    arrival, pause = await of(store, token, resume_id), 0.005
    if arrival.state == "waiting":
        run = await reading.run(store, arrival.run_id or "")
        if not run.is_held and (await workers.roll(store)).able(run.workflow):
            with anyio.move_on_after(VERDICT_SECONDS):
                while arrival.state == "waiting":
                    await anyio.sleep(pause := min(2 * pause, 0.25))
                    arrival = await of(store, token, resume_id)
    return arrival
