"""`tarry copy`: moving a store to another database."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click

from tarry.cli import output
from tarry.cli.parameters import json_option
from tarry.errors import UsageError
from tarry.store import copying
from tarry.store.locations import backend_for
from tarry.store.rows import RunRow
from tarry.store.store import Store


@click.command(short_help="Move a store between SQLite and PostgreSQL.")
@click.argument("source")
@click.argument("target", required=False)
@click.option("--abort", is_flag=True, help="Give up an unfinished copy, and use SOURCE again.")
@json_option
def copy(source: str, target: str | None, abort: bool, as_json: bool) -> None:
    """Move the whole of SOURCE to TARGET, unfinished runs included.

    TARGET must be empty, and no worker live. SOURCE takes no write once this begins, and afterwards
    says that it has moved. If this is cut short, run it again.
    """
    if abort:
        asyncio.run(_abort(source, as_json))
    elif target is None:
        raise UsageError("Name the TARGET too, or give --abort.")
    else:
        asyncio.run(_copy(source, target, as_json))


@asynccontextmanager
async def _opened(location: str, *, create: bool) -> AsyncIterator[Store]:
    store = Store(backend_for(location), is_mover=True)
    await store.open(create=create)
    try:
        yield store
    finally:
        await store.close()


async def _abort(location: str, as_json: bool) -> None:
    async with _opened(location, create=False) as source:
        was_fenced = await copying.abort(source)
    if as_json:
        output.as_json({"source": source.backend.name, "aborted": was_fenced})
    else:
        done = "can be used again" if was_fenced else "was not being copied"
        output.line(f"{source.backend.name} {done}.")


async def _copy(source_location: str, target_location: str, as_json: bool) -> None:
    checked: Counter[str] = Counter()
    async with (
        _opened(source_location, create=False) as source,
        _opened(target_location, create=True) as target,
    ):
        with output.tally() as show:
            async for doing, table, rows in copying.copy(source, target):
                place = f"table {copying.COPIED.index(table) + 1} of {len(copying.COPIED)}"
                show(f"{doing.title()} {table.table}, {place}: {output.counted(rows, 'row')}")
                checked[table.table] = rows
    ends, runs, rows = (
        (source.backend.name, target.backend.name),
        checked[RunRow.table],
        checked.total(),
    )
    if as_json:
        output.as_json({"source": ends[0], "target": ends[1], "runs": runs, "rows": rows})
        return
    if rows:
        output.line(
            f"Copied and checked {output.counted(runs, 'run')}, in {output.counted(rows, 'row')}."
        )
    output.line("{} has moved to {}.".format(*ends))
    output.note("The source still holds its data. Remove it once the target has served you well.")
