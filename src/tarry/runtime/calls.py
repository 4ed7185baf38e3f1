"""A body's calls to the store, such as starting a child, and what their events do."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from tarry.codec import comparing, failures
from tarry.codec.signature import describe_call
from tarry.model import events
from tarry.model.commands import Call, MakeCall
from tarry.runtime import endings
from tarry.runtime.divergence import Mismatch, Words
from tarry.runtime.journal import Journal
from tarry.runtime.loop.futures import Future

IsSame = Callable[[bytes], bool]  # of recorded arguments that differ from today's


class StoreCall:
    __slots__ = ("arguments", "call", "future", "is_same", "site")

    def __init__(
        self, call: Call, arguments: bytes, is_same: IsSame | None, future: Future, site: str
    ) -> None:
        self.is_same = is_same
        self.call = call
        self.arguments = arguments
        self.future = future
        self.site = site

    @property
    def does(self) -> Words:
        name = self.call.logged_as
        return Words(f"makes {describe_call(name, self.arguments)}", f"makes {name}(…)")


class StoreCalls:
    __slots__ = ("_journal", "awaited")

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.awaited = 0

    async def make(self, call: Call, arguments: bytes, is_same: IsSame | None = None) -> Any:
        """Has the store carry out a client's call, exactly once. Replay compares `arguments`."""
        journal = self._journal
        op = journal.next_op()
        waiting = StoreCall(call, arguments, is_same, journal.loop.new_future(), journal.site())
        journal.open(op, waiting)
        journal.owe(op, MakeCall(op, arguments, call))
        self.awaited += 1
        try:
            return await waiting.future
        except asyncio.CancelledError:
            if journal.cancel is not None:
                journal.no_longer_owe(op)  # it stays an operation, in case the log has it
            raise
        finally:
            self.awaited -= 1

    def waits_for(self, ended: events.AwaitedRunEnded) -> bool:
        """False for an ending that was meant for an earlier log, or that has come twice."""
        waiting = self._journal.operation(ended.op)
        return isinstance(waiting, StoreCall) and waiting.call.awaited_run == ended.run_id

    def on_made(self, event: events.CallMade) -> None:
        journal = self._journal
        waiting = journal.expect(event.op, StoreCall)
        if waiting.call.logged_as != event.name or not (
            comparing.same(event.arguments, waiting.arguments)
            or (waiting.is_same is not None and waiting.is_same(event.arguments))
        ):
            raise Mismatch(waiting.does, waiting.site)
        if event.failure is None and waiting.call.awaited_run is not None:
            return journal.no_longer_owe(event.op)
        journal.close(event.op)
        if not journal.is_awaited(waiting.future):
            return
        if event.failure is not None:
            journal.raise_in(waiting.future, failures.restore(event.failure))
        else:
            waiting.future.set_result(msgpack.decode(event.answer, type=waiting.call.answer_type))

    def on_run_ended(self, event: events.AwaitedRunEnded) -> None:
        journal = self._journal
        waiting = journal.expect(event.op, StoreCall)
        journal.close(event.op)
        if not journal.is_awaited(waiting.future):
            return
        if isinstance(event.ending, events.RunCompleted):
            waiting.future.set_result(event.ending.result)
        else:
            journal.raise_in(waiting.future, endings.error_of(event.run_id, event.ending))
