"""Open clients, and which of them a module-level call uses."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tarry.actors.token import TokenActors
from tarry.codec import wire
from tarry.errors import ContextError, FatalError, NondeterminismError
from tarry.runtime import sites
from tarry.runtime.calls import IsSame
from tarry.runtime.current import StepScope, body_or_none, step_scope
from tarry.store import formats
from tarry.store.backend import Backend
from tarry.store.locations import Location, backend_for
from tarry.store.outbox.database import Outbox
from tarry.store.rules.calls import CallRequest
from tarry.store.rules.starting import Start
from tarry.store.secrecy import keys
from tarry.store.secrecy.keys import Given
from tarry.store.store import Store
from tarry.worker.supervisor import Supervisor

P = ParamSpec("P")
T = TypeVar("T")

entered: ContextVar[tuple["Client", ...]] = ContextVar("tarry.clients", default=())
_open: list["Client"] = []
os.register_at_fork(after_in_child=_open.clear)


class Client:
    """An open store. While it is open, calls such as `tarry.start()` use it.

    It owns the process's queue of requests and its token actors, on the loop that opened it. Calls
    from other loops and threads are passed to that one.
    """

    # A test environment's worker. While there is one, every client that opens joins it.
    stand_in: "Client | None" = None
    # In a step's child process: what opens a client there, and why none may be opened just now.
    on_demand: "Callable[[], Client] | None" = None
    refusal: str | None = None

    def __init__(
        self, store: Location | None = None, *, create: bool = True, encryption_keys: Given = None
    ) -> None:
        self.keys = keys.read(encryption_keys)
        self._location = store
        self._create = create
        self._joined: Client | None = None
        self.store: Store
        self.tokens: TokenActors
        self.supervisor: Supervisor | None = None  # of a worker
        self.outbox_locations: list[Location] = []  # the same

    def _backend(self) -> Backend:
        return backend_for(self._location)

    async def _if_older(self, backend: Backend) -> None:
        await formats.refuse(backend)

    async def __aenter__(self) -> Self:
        if self in _open:
            raise ContextError("This client is already open.")
        if Client.refusal is not None:
            raise FatalError(Client.refusal)
        self._joined = Client.stand_in
        if self._joined is None:
            self.store = Store(self._backend(), self.keys)
            await self.store.open(create=self._create, if_older=self._if_older)
            self.tokens = TokenActors(self.store)
            _open.append(self)
            entered.set((*entered.get(), self))
        else:
            joined = self._joined
            self.store, self.tokens, self.supervisor = (
                joined.store,
                joined.tokens,
                joined.supervisor,
            )
        return self

    async def __aexit__(self, *error: object) -> None:
        if self in _open:
            _open.remove(self)
            entered.set(tuple(client for client in entered.get() if client is not self))
            await asyncio.shield(self.store.close())

    def run(self, work: Coroutine[Any, Any, T]) -> "Coroutine[Any, Any, T] | asyncio.Future[T]":
        """Runs `work` on the store's loop, which another thread's caller does not share."""
        if asyncio.get_running_loop() is self.store.loop:
            return work
        if self.store.loop.is_closed():
            work.close()
            raise ContextError("A tarry client was left open on an event loop that has ended.")
        if (scope := step_scope.get()) is not None:
            work = _lending_its_thread(scope, work)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.store.loop))

    def has_in_memory(self, run_id: str) -> bool:
        """Whether the run is right here, so that it cannot end or reply without a notice."""
        return self.supervisor is not None and run_id in self.supervisor.residents.by_id

    def outboxes(self) -> list[Outbox]:
        """Those that it can reach."""
        if self.supervisor is not None:
            return self.supervisor.outboxes
        return [*filter(None, [self.store.backend.outbox])]

    def place(self, start: Start) -> None:
        if self.supervisor is not None:
            self.supervisor.outfitter.place(start)

    async def expect_served(self, run_id: str) -> None:
        """A test environment raises if it lacks the run's workflow."""

    def waiting_for(self, run_id: str, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Marks a wait for a run, which may need time to pass. A test environment skips it."""
        return work


async def _lending_its_thread(scope: StepScope, work: Coroutine[Any, Any, T]) -> T:
    with scope.lend_thread():
        return await work


def connect(store: Location | None = None, *, encryption_keys: Given = None) -> Client:
    """A client, for a process that only starts and resumes. Use it in `async with`."""
    return Client(store, encryption_keys=encryption_keys)


def current() -> Client:
    if body := body_or_none():
        body.journal.loop.refuse_if_closed()
        raise NondeterminismError(
            f"The workflow reads the store at {sites.caller()}, which would not replay alike. "
            "Do that in a step."
        )
    if Client.stand_in is not None:
        return Client.stand_in
    for client in reversed(entered.get()):
        if client in _open:
            return client
    if not _open and Client.on_demand is not None:
        return Client.on_demand()
    if not _open:
        raise ContextError(
            "No tarry client is open. Use `async with tarry.connect(store):` or "
            "`async with tarry.Worker(wf, store):`, or tarry.connect_sync(store) in blocking code."
        )
    if len({client.store.backend.name for client in _open}) > 1:
        raise ContextError(
            "Clients of several stores are open, and this call is inside none of them. "
            "Make it within the `async with` of the one that you mean."
        )
    return _open[-1]


def keys_at_hand() -> keys.Keys:
    """For a call that needs no client: those of the open one, or else of the environment."""
    try:
        return current().keys
    except ContextError:
        return keys.read(None)


def now() -> int:
    return time.time_ns() // 1000 if body_or_none() else current().store.clock.now()


async def on_client(
    work: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    client = current()
    return await client.run(work(client, *args, **kwargs))


async def perform(call: CallRequest[T], is_same: IsSame | None = None, /, **compared: Any) -> T:
    """Makes a call: durably from a workflow, where replay checks `compared`, or else at once."""
    if body := body_or_none():
        return await body.calls.make(call, wire.pack(compared), is_same)  # type: ignore[no-any-return]
    client = current()
    return await client.run(client.store.call(call))
