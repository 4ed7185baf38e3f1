"""Reads what the store's rules need for a retry or a rewind, as they never look inside a value."""

from msgspec import msgpack

from tarry.codec import decoding
from tarry.errors import HookConflictError, UsageError
from tarry.model import events
from tarry.model.failure import Failure
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.rules.retry import Retry
from tarry.store.rules.rewind import Rewind
from tarry.store.rules.starting import Start
from tarry.store.store import Store


async def retry(store: Store, run: RunRow, *, force: bool) -> None:
    """Does nothing if the run has been revived since that row was read."""
    ending = await reading.ending(store, run.id)
    tokens = _in_conflict(ending.failure) if isinstance(ending, events.RunFailed) else set()
    await store.call(Retry(run.id, force, run.log, tokens, run.status == "stalled"))


def _in_conflict(failure: Failure) -> set[str]:
    """The tokens of each HookConflictError that is part of the failure."""
    related = [failure]
    for each in related:
        related += [*each.members, *([each.cause] if each.cause else [])]
    return {
        decoding.decode_leniently(each.attributes["token"])
        for each in related
        if (each.module, each.name) == (HookConflictError.__module__, HookConflictError.__name__)
    }


async def rewind(store: Store, run: RunRow, seq: int, *, force: bool) -> None:
    if type(seq) is not int or not 0 <= seq < run.length:
        raise UsageError(f"Run {run.id} has no event {seq!r:.40}. Its last is {run.length - 1}.")
    earlier, later = set[str](), dict[str, None]()
    async for page in reading.log(store, run):
        for event in page:
            if isinstance(event, events.CallMade) and event.name == Start.logged_as:
                child = msgpack.decode(event.answer)
                if event.seq < seq:
                    earlier.add(child)
                elif child is not None and child not in earlier:  # a key may give one twice
                    later[child] = None
    await store.call(Rewind(run.id, seq, force, run.log, run.length, [*later]))
