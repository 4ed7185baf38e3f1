"""The job that delivers one outbox's entries. See store/rules/outboxes.py.

Any worker may take a turn. To spare the others the effort, they leave it to the one that took the
last, unless that has left, or lets an entry wait.
"""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from tarry import logs
from tarry.actors.token import TokenActors
from tarry.errors import StoreError
from tarry.model import bounds, ids
from tarry.store.failures import UnavailableError
from tarry.store.outbox.database import LockedError, Outbox
from tarry.store.outbox.entries import Entry
from tarry.store.rows import OutboxRow
from tarry.store.rules.outboxes import Deliver, reason_for
from tarry.store.rules.sending import Send
from tarry.store.rules.starting import Start
from tarry.store.secrecy.keys import MissingKeyError
from tarry.store.store import resolve
from tarry.store.waking.notices import EVERYONE, StoreInDoubt, WorkersChanged
from tarry.worker.jobs import unpacking
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.outfitter import Outfitter
from tarry.worker.peers import Peers

_STAND_BY_SECONDS = 1.0
Verdicts = dict[str, str | None]


class Courier:
    def __init__(
        self,
        outbox: Outbox,
        tokens: TokenActors,
        workflows: unpacking.Known,
        lease: Lease,
        peers: Peers,
        outfitter: Outfitter,
    ) -> None:
        self.outbox, self._tokens, self._workflows = outbox, tokens, workflows
        self._lease, self._peers, self._outfitter = lease, peers, outfitter
        self._store = store = tokens.store
        self._row: OutboxRow | None = None  # as last seen
        self._unsettled: Verdicts = {}  # of that row
        self._most = bounds.OUTBOX_ENTRIES
        self._is_standing_by = False
        self.wakeup = Wakeup(store.clock)
        outbox.on_ring = lambda: None if self._is_standing_by else self.wakeup.now()
        for kind in StoreInDoubt, WorkersChanged:
            store.switchboard.listen(kind, EVERYONE, lambda _: self.wakeup.now())

    async def join(self) -> str:
        """Gives the outbox's id."""
        store = self._store
        charter, new_id = (await store.read_charter()).charter, ids.new_id(store.clock.now())
        await self._read(found := await self.outbox.join(charter, store.warden.keys, new_id))
        if self._row and not self._row.turn and self.outbox is not store.backend.outbox:
            await self._deliver({}, {})  # so that a rotation of keys knows that there is one
        return found

    async def _read(self, outbox_id: str) -> None:
        found = await self._store.rows(OutboxRow, "outbox", id=outbox_id)
        self._note(found[0] if found else OutboxRow(outbox_id))

    def _note(self, row: OutboxRow) -> None:
        self._row, self._unsettled = row, row.verdicts()

    async def serve(self) -> None:
        while not self._lease.is_draining:
            try:
                if self._row is None:
                    await self.join()
                await self._stand_by()
                while not self._lease.is_draining and await self._take_a_turn():
                    pass
            except LockedError:
                pass
            except StoreError:
                self._row = None  # its database may have been made anew
                raise
            await self.wakeup.wait(self.outbox.poll_seconds)

    def _is_anothers(self) -> bool:
        last = self._row and self._row.worker
        return any(peer.id == last and not peer.draining for peer in self._peers.rows)

    async def _stand_by(self) -> None:
        loop, first, since = self._store.loop, list[Entry](), 0.0
        while self._row is not None and self._is_anothers():
            self._is_standing_by, turn = True, self._row.turn
            await self.wakeup.wait(_STAND_BY_SECONDS)
            if waiting := await self.outbox.waiting(1):
                await self._read(self._row.id)
            if (waiting, turn) != (first, self._row.turn) or not waiting:
                first, since = waiting, loop.time()
            elif loop.time() >= since + _STAND_BY_SECONDS:
                break
        self._is_standing_by = False

    async def _take_a_turn(self) -> bool:
        """Whether to take the next one too."""
        assert self._row is not None
        with suppress(LockedError):
            await self._settle()
        if len(self._unsettled) >= bounds.OUTBOX_VERDICTS:
            return False
        if not (waiting := await self.outbox.waiting(self._most, but_for=self._unsettled)):
            return False
        try:
            await self._deliver(*self._unpack(waiting))
            self._most = min(2 * self._most, bounds.OUTBOX_ENTRIES)
        except (UnavailableError, MissingKeyError):
            raise
        except StoreError as error:  # if it is no entry's fault, the refusal fails as well
            self._most = (len(waiting) + 1) // 2
            if len(waiting) == 1:
                await self._deliver({}, {waiting[0].name: self._reason(error)})
        return not self._is_anothers()

    async def _settle(self) -> None:
        if verdicts := self._unsettled:
            await self.outbox.settle(verdicts)
            self._unsettled = {}
            if any(verdicts.values()):  # or a later turn would undo an operator's retry
                await self._deliver({}, {})

    def _unpack(self, waiting: list[Entry]) -> tuple[dict[str, Start | Send], Verdicts]:
        store, placed = self._store, 0
        requests: dict[str, Start | Send] = {}
        refusals: Verdicts = {}
        keys, now = store.warden.keys, store.clock.now()
        for entry in waiting:
            try:
                request = unpacking.request_for(entry, keys, self._workflows, now)
            except Exception as error:
                refusals[entry.name] = self._reason(error)
                continue
            requests[entry.name] = request
            if start := request if isinstance(request, Start) else request.start:
                self._outfitter.place(start, placed)
                placed += start.owner is not None
        return requests, refusals

    def _reason(self, error: Exception) -> str:
        return reason_for(error, is_secret=bool(self._store.warden.keys))

    async def _deliver(self, requests: dict[str, Start | Send], refusals: Verdicts) -> None:
        assert self._row is not None
        store, row, known = self._store, self._row, self._unsettled
        request = Deliver(
            row.id, row.turn, store.id, known | refusals, requests, bool(store.warden.keys)
        )
        answered: asyncio.Future[Any] = store.loop.create_future()
        self._tokens.write(
            request, dict.fromkeys(request.tokens(), False), partial(resolve, answered)
        )
        if isinstance(answer := await answered, Exception):
            raise answer
        self._note(answer)
        for name, reason in self._unsettled.items() if answer.worker == store.id else ():
            if reason is not None and name not in known:
                entry, error = int(name.partition(" ")[0]), reason.partition(":")[0]
                logs.warn("outbox_entry_refused", outbox=self.outbox.name, entry=entry, error=error)

    async def finish(self) -> None:
        """So that a worker which stops leaves no delivered entry behind."""
        if self._row is not None and self._row.worker == self._store.id:
            with suppress(StoreError):
                await self._settle()
