"""Reads outside any transaction. Those of one query that wait together make one round trip."""

import asyncio
from collections import deque
from contextvars import Context
from typing import Any

from tarry.errors import StoreError
from tarry.model import bounds
from tarry.store.backend import Backend
from tarry.store.failures import UnavailableError
from tarry.store.rows import Values

_Read = tuple[dict[str, Any], "asyncio.Future[list[Values]]"]
_Kind = tuple[str, object]  # a query, and what sets a read apart that must go alone


class Reads:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[_Kind, deque[_Read]] = {}
        self._serving: asyncio.Task[None] | None = None

    def ask(
        self, query: str, parameters: dict[str, Any], *, alone: bool
    ) -> "asyncio.Future[list[Values]]":
        answer: asyncio.Future[list[Values]] = self._loop.create_future()
        self._queue((query, answer if alone else None), (parameters, answer))
        if self._serving is None:
            self._serving = self._loop.create_task(self._serve(), context=Context())
            self._serving.add_done_callback(self._served)
        return answer

    def _queue(self, kind: _Kind, read: _Read) -> None:
        if kind in self._waiting:
            self._waiting[kind].append(read)
        else:
            self._waiting[kind] = deque([read])

    async def _serve(self) -> None:
        while self._waiting:
            queue = self._waiting.pop(kind := next(iter(self._waiting)))
            most = bounds.PAGED_READS if "limit" in queue[0][0] else bounds.READS
            group = [queue.popleft() for _ in range(min(most, len(queue)))]
            if queue:  # behind the other queries
                self._waiting[kind] = queue
            await self._read(kind[0], [read for read in group if not read[1].done()])
        self._serving = None

    async def _read(self, query: str, group: list[_Read]) -> None:
        try:
            found = await self._backend.read(query, [each for each, _ in group]) if group else []
        except UnavailableError as error:  # or each in the queue would wait as long again
            _fail([*group, *self._take_all()], error)
        except Exception as error:
            if len(group) == 1:
                return _fail(group, error)
            for read in group:
                self._queue((query, read[1]), read)
        except asyncio.CancelledError:
            _fail(group, StoreError("The client is closed."))
            raise
        else:
            for (_, answer), rows in zip(group, found, strict=True):
                if not answer.done():
                    answer.set_result(rows)

    def _take_all(self) -> list[_Read]:
        waiting, self._waiting = self._waiting, {}
        return [read for queue in waiting.values() for read in queue]

    def _served(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._serving = None
            _fail(self._take_all(), StoreError("The client is closed."))

    async def close(self) -> None:
        if (serving := self._serving) is not None:
            serving.cancel()
            await asyncio.wait([serving])


def _fail(reads: list[_Read], error: Exception) -> None:
    for _, answer in reads:
        if not answer.done():
            answer.set_exception(error if len(reads) == 1 else type(error)(*error.args))
