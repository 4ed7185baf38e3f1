"""The store as the rest of tarry sees it: one ordered queue of requests, committed in groups."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from contextvars import Context
from functools import partial
from itertools import starmap
from operator import itemgetter
from typing import Any, TypeVar

import anyio

from tarry import logs, metrics, telemetry
from tarry.errors import StoreError
from tarry.model import bounds, ids
from tarry.model.charter import Charter
from tarry.model.events import FORMAT
from tarry.store import formats
from tarry.store.backend import PATIENCE_SECONDS, Backend, Result
from tarry.store.failures import DroppedError, RefusedError, UnavailableError
from tarry.store.lanes import MAIN, SEARCHING, Batch, Callback, HeavyLane, Lane
from tarry.store.reads import Reads
from tarry.store.rows import Row, RunRow, Values
from tarry.store.secrecy.cipher import private_places
from tarry.store.secrecy.keys import MARK, NO_KEYS, Keys, key_id_in
from tarry.store.tx.own_rows import OwnRows
from tarry.store.tx.request import Request
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.tx.unlocked import Heavy
from tarry.store.tx.view import OnFailure
from tarry.store.tx.warden import Amend, Edition, Warden
from tarry.store.waking.notices import Notice, RunAlert
from tarry.store.waking.switchboard import Switchboard

T = TypeVar("T")
R = TypeVar("R", bound=Row)
_REQUEST = itemgetter(0)


def pause_after(failures: int) -> float:
    """Seconds to back off for."""
    return min(0.01 * 2.0 ** min(failures, 10), 1.0)


class Store:
    """One process's way to the database. It is used from one event loop only.

    Requests are decided in the order submitted, and whatever arrives during one commit shares the
    next. After a commit, answers and notices are delivered in the order that the rules made them,
    before the next batch is formed. On a distant store a slow request steps aside, and is overtaken
    by those that share no run or token with it.

    A request that the database refuses fails alone. If the store cannot be reached, all that are
    queued fail together, so none overtakes one that will be repeated.
    """

    def __init__(self, backend: Backend, keys: Keys = NO_KEYS, *, is_mover: bool = False) -> None:
        self.backend = backend
        self.clock = backend.clock
        self.id = ids.new_id(self.clock.now())
        self.warden = Warden(backend.name, keys, self.id, is_mover=is_mover)
        self.on_failure: OnFailure | None = None
        self.loop = asyncio.get_running_loop()
        self.switchboard = Switchboard(backend.doorbell)
        self.telemetry, self.metrics = telemetry.if_set_up(), metrics.if_set_up()
        self.commits = 0
        self.closed = False
        self.halves_bursts = backend.is_distant  # unless the work stays in this process
        self._main, self._heavy = Lane(MAIN), HeavyLane()
        self._searching = Lane(SEARCHING) if backend.is_distant else self._main
        self._own_rows = OwnRows(self.id)
        self._reader = Reads(backend)
        self._is_grouping = False
        self._follow_ups: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._reads = 0
        self._last_created = 0
        self._emptied: asyncio.Future[None] | None = None
        self._context = Context()  # so that no caller's variables are kept alive by a batch

    async def open(
        self, *, create: bool = True, if_older: formats.IfOlder = formats.refuse
    ) -> None:
        try:
            self.warden.adopt(await self.backend.open(create=create))
            self.warden.check_may_open()
            await self.backend.doorbell.open(self.id, self._heard)
            if self.backend.format < FORMAT:
                await if_older(self.backend)
        except BaseException:
            await asyncio.shield(self.close())
            raise

    async def close(self) -> None:
        """Finishes what was submitted, and refuses the rest."""
        self.closed = True
        self.switchboard.close()
        try:
            if self._is_committing:
                self._emptied = self.loop.create_future()
                await self._emptied
        finally:
            await self._reader.close()
            await self.backend.doorbell.close()
            await self.backend.close()

    @property
    def is_idle(self) -> bool:
        return not self._is_committing and not self._reads

    @property
    def _is_committing(self) -> bool:
        return self._main.is_busy or self._searching.is_busy or self._heavy.is_busy

    def _heard(self, notice: Notice) -> None:
        if type(notice) is RunAlert:  # another process has written the run's row
            self._own_rows.forget(RunRow, [notice.run_id])
        self.switchboard.notify(notice)

    def soon(self, callback: Callable[..., None], *arguments: Any) -> None:
        """What a large batch's answers schedule runs together, after the tasks that they woke.

        Python gets through a batch much faster one kind of work at a time.
        """
        if self._is_grouping:
            self._follow_ups.append((callback, arguments))
        else:
            self.loop.call_soon(callback, *arguments, context=self._context)

    def _follow_up(self) -> None:
        callbacks = self._follow_ups
        try:
            while callbacks:
                callback, arguments = callbacks.popleft()
                callback(*arguments)
        finally:
            if callbacks:  # one has raised
                self.soon(self._follow_up)

    def submit(self, request: Request[Any], callback: Callback) -> None:
        """The callback comes after the commit, and never from inside this call."""
        if self.closed:
            self.loop.call_soon(callback, StoreError("The client is closed."))
            return
        lane = self._searching if request.searches else self._main
        lane.queue.append((request, callback))
        if not lane.is_busy:
            lane.is_busy, lane.begins_a_burst = True, self.halves_bursts
            self.soon(self._gather, lane, 1)

    async def call(self, request: Request[T]) -> T:
        """Submits a request that is safe to repeat, and repeats it for a while if need be."""
        began, failures = self.loop.time(), 0
        while True:
            answered: asyncio.Future[Any] = self.loop.create_future()
            self.submit(request, partial(resolve, answered))
            answer = await answered
            if not isinstance(answer, Exception):
                return answer  # type: ignore[no-any-return]
            failures += 1
            if not self.may_repeat(answer, began):
                raise answer
            request.repeated = True
            await asyncio.sleep(pause_after(failures))

    def may_repeat(self, error: Exception, began: float) -> bool:
        patience = PATIENCE_SECONDS * (3 if isinstance(error, DroppedError) else 1)
        return isinstance(error, UnavailableError) and self.loop.time() < began + patience

    async def read(self, query: str, /, **parameters: Any) -> list[Values]:
        began, failures = self.loop.time(), 0
        self._reads += 1
        try:
            while not self.closed:
                try:
                    return await self._reader.ask(query, parameters, alone=bool(failures))
                except UnavailableError as error:
                    failures += 1
                    if not self.may_repeat(error, began):
                        raise
                await asyncio.sleep(pause_after(failures))
            raise StoreError("The client is closed.")
        finally:
            self._reads -= 1

    async def rows(self, table: type[R], query: str, /, **parameters: Any) -> list[R]:
        """For a query that gives whole rows."""
        return [*starmap(table, await self.decrypted(table, await self.read(query, **parameters)))]

    async def decrypted(
        self, table: type[Row], rows: list[Values], *, strictly: bool = False
    ) -> list[Values]:
        """Each begins as a row of the table does."""
        if self.backend.format < FORMAT:
            return rows
        cipher, places = self.warden.edition.cipher, private_places(table, table.__struct_fields__)
        values = [row[place] for place, _ in places for row in rows]
        key_ids = {key_id_in(each) for each in values if each and each.startswith(MARK)}
        if not key_ids and cipher.charter.has_clear:
            return rows
        if not key_ids <= cipher.charter.secrets.keys():
            cipher = (await self.read_charter()).cipher
        return cipher.decrypted(table, rows, None if strictly else table.if_spoilt)

    async def read_charter(self) -> Edition:
        return self.warden.adopt(await self.read("last_of_charter"))

    async def amend(self, change: Callable[[Charter], Charter]) -> None:
        """Returns once no commit under an earlier edition can still come."""
        while True:
            edition = await self.read_charter()
            if (charter := change(edition.charter)) == edition.charter:
                return await self.backend.outlast_commits()
            await self.call(Amend(edition.number, charter))

    def _gather(self, lane: Lane, expected: int) -> None:
        """Commits once those whom the last commit answered are back, or the queue stops growing."""
        if not lane.queue:
            lane.is_busy = False
            if self._emptied is not None and not self._is_committing:
                resolve(self._emptied, None)
            return
        if expected != len(lane.queue) < bounds.BATCH_REQUESTS:
            self.soon(self._gather, lane, len(lane.queue))
            return
        batch, size = lane.next_batch()
        if size > bounds.LIGHT_BATCH_BYTES or self._heavy.subjects:
            if lane is self._main and self.backend.is_distant:
                batch = self._without_heavy(batch)
            lane.keep_leases_light(batch)
        self._commit(lane, batch)

    def _without_heavy(self, batch: Batch, slow: Collection[str] = ()) -> Batch:
        heavy = self._heavy
        batch = heavy.take_from(self._main, batch, slow)
        if heavy.queue and not heavy.is_busy:
            heavy.is_busy = True
            self.soon(self._gather, heavy, len(heavy.queue))
        return batch

    def _commit(self, lane: Lane, batch: Batch, *, may_step_aside: bool = True) -> None:
        if not batch:
            return self.soon(self._gather, lane, len(lane.queue))
        requests = [*map(_REQUEST, batch)]
        own = self._own_rows, lane.name, self.warden, self.on_failure
        work = Transaction(requests, self.clock.now, self._last_created, *own)
        work.may_step_aside = may_step_aside and lane is self._main
        if lane.locked_batches:
            work.is_contended, lane.locked_batches = True, lane.locked_batches - 1
        self.backend.transact(work, partial(self._committed, lane, batch, work))

    def _committed(self, lane: Lane, batch: Batch, work: Transaction, outcome: Result) -> None:
        if isinstance(outcome, Outcome):
            if self.backend.is_distant and not work.is_contended:
                lane.note_try(was_outrun=work.was_outrun)
            if lane is self._heavy:
                self._heavy.release(batch)
            self._is_grouping = len(batch) > bounds.SMALL_BATCH_REQUESTS
            try:
                self._deliver(batch, outcome)
            finally:
                self._is_grouping = False
                if self._follow_ups:
                    self.soon(self._follow_up)
        elif isinstance(outcome, Heavy):
            lane.put_back(lane.take_halves())
            left = self._without_heavy(batch, outcome.subjects)
            return self._commit(lane, left, may_step_aside=len(left) < len(batch))
        elif isinstance(outcome, RefusedError) and len(batch) > 1:
            lane.split(batch)
        else:
            self._fail(lane, batch, outcome)
        if lane.halves:
            self._commit(lane, lane.halves.pop())
        else:
            self.soon(self._gather, lane, len(lane.queue) + len(batch))

    def _deliver(self, batch: Batch, outcome: Outcome) -> None:
        self._last_created = max(self._last_created, outcome.tx.last_created)
        self.commits += bool(outcome.writes)
        self._safely(self._report, outcome)
        notices, notify, delivered = outcome.tx.notices, self.switchboard.notify, 0
        for (_, callback), answer, upto in zip(batch, outcome.answers, outcome.notices_upto):  # noqa: B905
            while delivered < upto:
                self._safely(notify, notices[delivered])
                delivered += 1
            self._safely(callback, answer)
        if notices:
            for notice in notices[delivered:]:  # the backend's own
                self._safely(notify, notice)
            self._safely(self._notify_others, notices)

    def _fail(self, lane: Lane, batch: Batch, error: StoreError) -> None:
        followers: Batch = []
        if not isinstance(error, RefusedError):
            batch += [*lane.take_halves(), *lane.queue]
            lane.queue.clear()
            if lane is self._heavy:
                followers = self._heavy.followers_in(self._main)
        if lane is self._heavy:
            self._heavy.release(batch)
        batch += followers
        for _, callback in batch:
            self._safely(callback, type(error)(*error.args))

    def _safely(self, callback: Callback, value: Any) -> None:
        try:
            callback(value)
        except Exception as error:  # the others in the batch still get their answers
            self.loop.call_exception_handler({"message": "tarry callback", "exception": error})

    def _report(self, outcome: Outcome) -> None:
        logs.log_events(outcome.tx.logged)
        for event, fields in outcome.tx.warnings:
            logs.warn(event, **fields)
        if self.metrics is not None and outcome.writes:
            self.metrics.committed(len(outcome.answers), outcome.tx.logged)

    def _notify_others(self, notices: list[Notice]) -> None:
        if others := [each for each in notices if each.sent_fields and each.key != self.id]:
            self.backend.doorbell.send(others)


async def call_apart(usual: Store, request: Request[T]) -> T:
    """On a connection of its own, for when the usual one, or its loop, is held up."""
    store = Store(usual.backend.another(), usual.warden.keys)
    try:
        store.warden.adopt(await store.backend.open(create=False))
        return await store.call(request)
    finally:
        with anyio.CancelScope(shield=True):
            await store.close()


def resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)
