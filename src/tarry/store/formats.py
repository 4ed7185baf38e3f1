"""What a process does when the store that it opens has an older format."""

import asyncio
from collections.abc import Awaitable, Callable

from tarry import logs
from tarry.errors import StoreError
from tarry.model.events import FORMAT
from tarry.store.backend import Backend, LiveWorker
from tarry.store.failures import UnavailableError

IfOlder = Callable[[Backend], Awaitable[None]]
_LOOK_SECONDS = 0.25
_LOOKS_BETWEEN_WARNINGS = 120


async def refuse(backend: Backend) -> None:
    raise StoreError(
        f"{backend.name} has format {backend.format}, and this release uses format {FORMAT}. "
        "Stop the workers of the older release, then run `tarry migrate` or start a new worker."
    )


async def read_as_it_is(backend: Backend) -> None:
    """Runs and their logs can be read in any format."""


async def migrate(backend: Backend) -> None:
    if live := await _migrate_if_free(backend):
        raise StoreError(
            f"{backend.name} was not migrated, as workers of format {backend.format} are live: "
            f"{_describe(live)}. Stop them first. One that was killed counts until its lease ends."
        )


async def wait_and_migrate(backend: Backend) -> None:
    looks = 0
    while True:
        try:
            if not (live := await _migrate_if_free(backend)):
                return
            cause = f"workers of format {backend.format} are live: {_describe(live)}. Stop them"
        except UnavailableError as error:  # such as another process's lock, held to migrate
            cause = str(error)
        if looks % _LOOKS_BETWEEN_WARNINGS == 0:
            logs.warn("waiting_to_migrate", store=backend.name, cause=cause)
        looks += 1
        await asyncio.sleep(_LOOK_SECONDS)


async def _migrate_if_free(backend: Backend) -> list[LiveWorker]:
    older, dead = backend.format, set[str]()
    while leased := await backend.migrate(dead):
        if live := [each for each in leased if not backend.doorbell.is_gone(each.id)]:
            return live
        dead.update(each.id for each in leased)
    logs.get_logger().info("store_migrated", store=backend.name, was=older, format=FORMAT)
    return []


def _describe(workers: list[LiveWorker]) -> str:
    return ", ".join(f"process {each.pid} on {each.host}" for each in workers)
