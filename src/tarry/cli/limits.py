"""`tarry limits` and `tarry limit`: what the limits are, and changing them."""

import click

from tarry.cli import output, parameters
from tarry.cli.parameters import TEXT, Checked, json_option, on_store
from tarry.model.permits import Change
from tarry.operating import queues
from tarry.operating.queues import LimitView
from tarry.store.store import Store

_name_argument = click.argument("name", type=TEXT)
_per_option = click.option("--per", type=TEXT, help="Only for this value, such as one tenant.")


def _concurrency(text: str) -> str:
    queues.typed_change(text, None)
    return text


def _rate(text: str) -> str:
    queues.typed_change(None, text)
    return text


@click.command(short_help="List the limits, or the values of one.")
@click.argument("name", required=False, type=TEXT)
@parameters.limit_option
@json_option
@on_store
async def limits(store: Store, name: str | None, limit: int, as_json: bool) -> None:
    """List the limits and their use. With a NAME, list its values, the longest wait first."""
    if name is None:
        found = await queues.limits(store)
    else:
        _, found = await queues.in_detail(store, await queues.find_limit(store, name))
    if as_json:
        output.as_json(found[:limit])
    elif not found:
        output.note("No worker has declared a limit." if name is None else "It is not in use.")
    else:
        _print(found[:limit], by_value=name is not None)
    if len(found) > limit:
        output.note(f"There are {len(found):,}: raise --limit.")


def _print(found: list[LimitView], *, by_value: bool) -> None:
    output.table(
        ("PER" if by_value else "LIMIT", "CONCURRENCY", "RATE", "RUNNING", "WAITING", ""),
        [
            (
                *(each.per if by_value else each.name, each.concurrency, each.rate),
                *(each.running, each.waiting, "set at run time" if each.is_changed else ""),
            )
            for each in found
        ],
    )


@click.group(short_help="Change a limit while workers run.")
def limit() -> None:
    """Change a limit while workers run. NAME is as `tarry limits` has it."""


@limit.command("set")
@_name_argument
@click.option("--concurrency", type=Checked("number", _concurrency), help="A number, or none.")
@click.option("--rate", type=Checked("rate", _rate), help="Such as 100/m, or none.")
@_per_option
@json_option
@on_store
async def set_(
    store: Store,
    name: str,
    concurrency: str | None,
    rate: str | None,
    per: str | None,
    as_json: bool,
) -> None:
    """Set a limit. It outlasts deploys, until it is reset."""
    await _change(store, name, per, queues.typed_change(concurrency, rate), as_json)


@limit.command()
@_name_argument
@_per_option
@json_option
@on_store
async def reset(store: Store, name: str, per: str | None, as_json: bool) -> None:
    """Undo `tarry limit set`."""
    await _change(store, name, per, None, as_json)


async def _change(
    store: Store, name: str, per: str | None, change: Change | None, as_json: bool
) -> None:
    name = await queues.set_limit(store, name, per, change)
    if as_json:
        output.as_json({"name": name, "per": per, "ok": True})
    else:
        which = name if per is None else f"{name} of {per}"
        output.line(f"{which} {'reset' if change is None else 'set'}")
