"""Why a run is stalled or paused, and what to do about it. No I/O."""

from datetime import datetime

from msgspec import Struct

from tarry.model import holds
from tarry.model.clock import to_datetime
from tarry.store.rows import RunRow


class StallView(Struct):
    run_id: str
    since: datetime
    fails_at: datetime | None  # not known while a worker has the run
    cause: str
    build: str  # that cannot go on with it
    builds: str
    seq: int | None  # the event at which it diverges
    advice: str


class PauseView(Struct):
    since: datetime
    reason: str | None


def stall_of(run: RunRow) -> StallView | None:
    if run.status != "stalled" or (stall := run.extras().stall) is None:
        return None
    return StallView(
        run.id,
        to_datetime(stall.since),
        None if run.offered_upto is None or run.wake_at is None else to_datetime(run.wake_at),
        stall.cause,
        stall.build.name,
        run.between_builds(stall.build),
        stall.seq,
        holds.advice(run.id, stall),
    )


def pause_of(run: RunRow) -> PauseView | None:
    pause = run.extras().pause
    return None if pause is None else PauseView(to_datetime(pause.since), pause.reason)
