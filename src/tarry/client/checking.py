"""Exporting a run's log, and checking a log against today's code without running a step."""

import asyncio
import base64
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from msgspec import DecodeError, convert

from tarry.codec.wire import pack
from tarry.errors import SerializationError
from tarry.model.events import AnyEvent, HookCreated, RunCreated, decode_events
from tarry.runtime.definitions import Workflow
from tarry.runtime.machine import Machine
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.store import Store

EXPORT_FORMAT = 1


async def export(store: Store, run: RunRow) -> dict[str, Any]:
    """The run as JSON. The secret behind its generated tokens stays in the store."""
    events = [event async for page in reading.log(store, run) for event in page]
    return {
        "format": EXPORT_FORMAT,
        "run_id": run.id,
        "workflow": run.workflow,
        "status": run.status,
        "applied": run.applied,
        "patches": run.extras().patches,
        "events": base64.b64encode(pack(events)).decode(),
    }


async def check_stored(store: Store, run: RunRow, workflow: Workflow[..., Any]) -> None:
    """Raises ReplayDivergenceError if the workflow no longer does what the run's log records."""
    machine = _machine(workflow, run.id, run.secret, run.length, run.applied, run.extras().patches)
    await _feed(machine, reading.log(store, run))


async def check_exported(exported: Mapping[str, Any], workflow: Workflow[..., Any]) -> None:
    try:
        if exported["format"] != EXPORT_FORMAT:
            raise SerializationError(
                f"The export has format {exported['format']!r:.20}; "
                f"this release reads format {EXPORT_FORMAT}."
            )
        events = decode_events(base64.b64decode(exported["events"], validate=True))
        run_id, applied, patches = convert(
            [exported["run_id"], exported["applied"], exported["patches"]],
            tuple[str, int, list[str]],
        )
    except (KeyError, TypeError, ValueError, DecodeError) as error:
        raise SerializationError(f"The export is damaged: {error!r:.200}") from None
    if not events or not isinstance(events[0], RunCreated):
        raise SerializationError("The export is damaged: its log does not begin with run_created.")

    async def pages() -> AsyncIterable[list[AnyEvent]]:
        yield events

    tokens = {event.hook_id: event.token for event in events if isinstance(event, HookCreated)}
    await _feed(_machine(workflow, run_id, b"", len(events), applied, patches, tokens), pages())


def _machine(
    workflow: Workflow[..., Any],
    run_id: str,
    secret: bytes,
    stored: int,
    applied: int,
    patches: Iterable[str],
    tokens: dict[str, str] | None = None,
) -> Machine:
    return Machine(
        workflow,
        run_id,
        secret,
        stored=stored,
        applied=applied,
        patches=patches,
        known_tokens=tokens,
    )


async def _feed(machine: Machine, pages: AsyncIterable[list[AnyEvent]]) -> None:
    loop = asyncio.get_running_loop()

    def apply(page: list[AnyEvent], applied: asyncio.Future[None]) -> None:
        if applied.cancelled():
            return
        try:
            for event in page:
                machine.apply(event)
        except Exception as error:
            applied.set_exception(error)
        else:
            applied.set_result(None)

    try:
        async for page in pages:
            # From a plain callback, as a body's tasks cannot be stepped from inside this task.
            applied = loop.create_future()
            loop.call_soon(apply, page, applied)
            await applied
    finally:
        loop.call_soon(machine.drop)
        await asyncio.sleep(0)
