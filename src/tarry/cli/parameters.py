"""Options and arguments that commands share. Each is checked before any store is opened."""

import asyncio
import functools
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from tarry.client.connection import Client
from tarry.codec import json_input
from tarry.errors import TarryError, UsageError
from tarry.model import durations, limits
from tarry.operating import finding, moments
from tarry.operating.finding import Filters
from tarry.store import listing
from tarry.store.rows import RunRow
from tarry.store.store import Store

BAD_NEWS = 1  # the exit code of a command that worked, and found a failure


class Checked(click.types.StringParamType):
    """Text that a function of tarry's converts or refuses."""

    def __init__(self, name: str, read: Callable[[str], Any]) -> None:
        self.name = name
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value) if isinstance(value, str) else value
        except TarryError as error:
            self.fail(str(error), param, ctx)


def _duration(text: str) -> str:
    durations.parse(text)
    return text


def _text(text: str) -> str:
    limits.text_size("text", text)
    return text


def _attribute(text: str) -> tuple[str, str]:
    key, has_sign, value = text.partition("=")
    if not has_sign:
        raise UsageError(f"{text!r:.80} is no attribute. Write it as KEY=VALUE.")
    limits.check_attributes({key: value}, allow_reserved=True)
    return key, value


class Address(NamedTuple):
    host: str
    port: int


def _address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (host.strip("[]") and port.isdecimal() and len(port) < 6 and int(port) < 2**16):
        raise UsageError(f"{text!r:.80} is no address. Write it as 127.0.0.1:8000.")
    return Address(host.strip("[]"), int(port))


def read_json(argument: str) -> Any:
    """The text itself, @FILE, or - for standard input."""
    return json_input.parse(_json_text(argument), keeps_digits=True)


def _json_text(argument: str) -> bytes:
    if argument == "-":
        return sys.stdin.buffer.read()
    if argument.startswith("@"):
        try:
            return Path(argument[1:]).expanduser().read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {argument[1:]!r}: {error.strerror}.") from None
    if argument.endswith(".json"):
        raise UsageError(f"To read JSON from a file, write @{argument:.200}")
    return os.fsencode(argument)


def name(what: str) -> Checked:
    return Checked(what.split()[-1], functools.partial(limits.check_name, what))


def _age(text: str) -> str:
    micros = durations.parse(text).micros
    if micros and not any(each.isalpha() for each in text):  # seconds, to one who meant days
        raise UsageError(f"{text!r} needs a unit, as in '{text.strip()}d' or '{text.strip()}s'.")
    return text


AGE = Checked("duration", _age)
DURATION = Checked("duration", _duration)
MOMENT = Checked("time", moments.parse)
TEXT = Checked("text", _text)
ADDRESS = Checked("host:port", _address)
PORT = click.IntRange(0, 2**16 - 1)

store_option = click.option(
    "--store",
    metavar="URL",
    help="A path, sqlite:///… or postgresql://…  [default: $TARRY_STORE, else tarry.db]",
)
outbox_option = click.option(
    "--outbox",
    "outboxes",
    metavar="URL",
    multiple=True,
    help="A database with an outbox, other than the store's own. May be repeated.",
)
limit_option = click.option(
    "--limit", type=click.IntRange(1, 10**9), default=50, help="How many to list."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def _as_attributes(ctx: click.Context, param: click.Parameter, pairs: Any) -> dict[str, str]:
    attributes: dict[str, str] = {}
    for key, value in pairs:
        if attributes.setdefault(key, value) != value:
            raise click.BadParameter(f"The key {key!r} is given two values.")
    return attributes


def attributes_option(text: str) -> Callable[[Any], Any]:
    kind = Checked("key=value", _attribute)
    return click.option(
        "--attr", "attributes", type=kind, multiple=True, callback=_as_attributes, help=text
    )


def _only_one(context: click.Context, option: click.Parameter, given: tuple[Any, ...]) -> Any:
    """Click would keep the last, and choose other runs than were meant."""
    if len({*given}) > 1:
        raise click.BadParameter("it takes one value, and was given several.")
    return given[0] if given else None


_filter = functools.partial(click.option, multiple=True, callback=_only_one)


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the filters of `tarry runs`, as its argument `filters`."""

    @_filter("--status", type=click.Choice(listing.STATUSES))
    @_filter("--workflow", type=TEXT, help="Its name, with its namespace: billing/invoice.")
    @_filter("--key", type=name("start key"), help="The key that it was started with.")
    @attributes_option("Only runs with this attribute. May be repeated.")
    @_filter("--parent", metavar="RUN", help="Only that run's children.")
    @_filter("--since", type=MOMENT, help="Created from then on: a time in UTC, or as long ago.")
    @_filter("--until", type=MOMENT, help="Created before then.")
    @functools.wraps(command)
    def gathering(**given: Any) -> Any:
        filters = Filters(**{field: given.pop(field) for field in Filters.__struct_fields__})
        return command(filters=filters, **given)

    return gathering  # type: ignore[no-any-return]


def in_store(
    location: str | None,
    work: Callable[[Store], Awaitable[int | None]],
    kind: type[Client] = Client,
) -> int | None:
    """Runs `work` inside a client of a store that exists already. It gives the exit code."""

    async def run() -> int | None:
        async with kind(location, create=False) as client:
            return await work(client.store)

    return asyncio.run(run())


def on_store(command: Callable[..., Awaitable[int | None]]) -> Callable[..., int | None]:
    """Gives an async command the option --store, and that store as its first argument."""

    @functools.wraps(command)
    def run(store: str | None, **arguments: Any) -> int | None:
        return in_store(store, functools.partial(command, **arguments))

    return store_option(run)


async def find_all(store: Store, prefixes: tuple[str, ...]) -> list[RunRow]:
    """All or nothing, so that one mistyped id leaves the other runs untouched too."""
    found = [await finding.find(store, prefix) for prefix in prefixes]
    return list({run.id: run for run in found}.values())
