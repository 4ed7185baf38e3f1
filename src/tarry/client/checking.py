"""Exporting a run's log, and checking a log against today's code without running a step."""

import asyncio
import base64
from collections.abc import AsyncIterable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec import DecodeError, convert

from tarry.codec.wire import pack
from tarry.errors import SerializationError
from tarry.model.choices import Choices, Pin
from tarry.model.events import FORMAT, AnyEvent, HookCreated, RunCreated, decode_events
from tarry.model.ids import generate_token
from tarry.runtime.hooks import TokenMaker
from tarry.runtime.machine import Machine, Output
from tarry.runtime.slips import Slip
from tarry.runtime.specs import WorkflowSpec
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.store import Store


class Replayed(NamedTuple):
    slip: Slip | None  # that the body then ends with
    payload_shapes: dict[str, str]  # by the id of each live hook


async def export(store: Store, run: RunRow) -> dict[str, Any]:
    """The run as JSON. The secret behind its generated tokens stays in the store."""
    events = [event async for page in reading.log(store, run) for event in page]
    choices = run.extras().choices()
    return {
        "format": FORMAT,
        "run_id": run.id,
        "workflow": run.workflow,
        "status": run.status,
        "applied": run.applied,
        "patches": list(choices.patches),
        "pins": [[pin.name, pin.first_op, pin.value] for pin in choices.pins],
        "events": base64.b64encode(pack(events)).decode(),
    }


async def check_stored(store: Store, run: RunRow, workflow: WorkflowSpec) -> Replayed:
    """Raises ReplayDivergenceError if the workflow no longer does what the run's log records."""
    make_machine = partial(
        Machine,
        workflow,
        run.id,
        make_token=partial(generate_token, run.secret),
        stored=run.length,
        applied=run.applied,
        choices=run.extras().choices(),
    )
    return await _replay(make_machine, reading.log(store, run))


async def check_exported(exported: Mapping[str, Any], workflow: WorkflowSpec) -> None:
    try:
        if exported["format"] not in range(1, FORMAT + 1):
            raise SerializationError(
                f"The export has format {exported['format']!r:.20}; "
                f"this release reads up to format {FORMAT}."
            )
        events = decode_events(base64.b64decode(exported["events"], validate=True))
        run_id, applied, patches, pins = convert(
            [
                *(exported[key] for key in ("run_id", "applied", "patches")),
                exported.get("pins", []),
            ],
            tuple[str, int, list[str], list[Pin]],
        )
        choices = Choices.stored(patches, pins)
    except (KeyError, TypeError, ValueError, DecodeError) as error:
        raise SerializationError(f"The export is damaged: {error!r:.200}") from None
    if not events or not isinstance(events[0], RunCreated):
        raise SerializationError("The export is damaged: its log does not begin with run_created.")

    async def pages() -> AsyncIterable[list[AnyEvent]]:
        yield events

    make_machine = partial(
        Machine,
        workflow,
        run_id,
        make_token=_tokens_as_logged(events),
        stored=len(events),
        applied=applied,
        choices=choices,
    )
    await _replay(make_machine, pages())


def _tokens_as_logged(events: list[AnyEvent]) -> TokenMaker:
    logged = {event.hook_id: event.token for event in events if isinstance(event, HookCreated)}
    return lambda hook_id: logged.get(hook_id) or generate_token(b"", hook_id)


async def _replay(
    make_machine: Callable[[Any], Machine], pages: AsyncIterable[list[AnyEvent]]
) -> Replayed:
    loop, machine = asyncio.get_running_loop(), None

    def apply(machine: Machine, page: list[AnyEvent], applied: asyncio.Future[Output]) -> None:
        if applied.cancelled():
            return
        try:
            applied.set_result(machine.advance(page))
        except Exception as error:
            applied.set_exception(error)

    try:
        async for page in pages:
            machine = machine or make_machine(page[0])
            # From a plain callback, as a body's tasks cannot be stepped from inside this task.
            applied = loop.create_future()
            loop.call_soon(apply, machine, page, applied)
            output = await applied
        assert machine is not None
        return Replayed(output.slip, machine.payload_shapes())
    finally:
        if machine is not None:
            loop.call_soon(machine.drop)
            await asyncio.sleep(0)
