"""A run whose worker has died: whether its body is what kills them."""

import asyncio
import random

from tarry.errors import FatalError
from tarry.model import deaths
from tarry.store.rows import Extras
from tarry.store.rules.blame import NoteDeaths
from tarry.store.store import Store

_HANGS_BEFORE_FAILING = 3
_LONGEST_PAUSE_SECONDS = 0.1
_chance = random.SystemRandom()


def verdict(workflow: str, extras: Extras) -> FatalError | None:
    if extras.hangs >= _HANGS_BEFORE_FAILING:
        return FatalError(
            f"The workflow {workflow} hung {extras.hangs} workers without suspending."
        )
    if (count := extras.deaths.count) >= deaths.BODY_IS_GUILTY_AT:
        return FatalError(f"The workflow {workflow} killed {count} workers in a row as it ran.")
    return None


class Trial:
    """A body does the same each time, so one that gets through its replay and a turn is harmless.

    Suspects take turns, and the count of each is raised beforehand, in case nobody is left to.
    """

    def __init__(self, store: Store, turns: asyncio.Lock, run_id: str, count: int) -> None:
        self._store, self._turns, self._run_id, self._count = store, turns, run_id, count
        self.is_of_a_suspect = count >= deaths.BODY_IS_SUSPECT_AT
        self._has_turn = False

    async def begin(self) -> None:
        if self._count > deaths.BODY_IS_SUSPECT_AT:
            # Or another's crash that always comes at this moment would always fall on this body.
            await asyncio.sleep(_chance.uniform(0, _LONGEST_PAUSE_SECONDS))
        self._has_turn = await self._turns.acquire()
        await self._store.call(NoteDeaths(self._store.id, self._run_id, self._count + 1))

    def end(self) -> None:
        if self._has_turn or not self.is_of_a_suspect:
            self._store.submit(NoteDeaths(self._store.id, self._run_id, 0), lambda answer: None)
        if self._has_turn:
            self._turns.release()
