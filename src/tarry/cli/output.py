"""Everything that the commands print. Users' text cannot steer the terminal or forge a line."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click
import msgspec

Cell = str | int | datetime | None
_COLOURS = {
    **dict.fromkeys(("completed", "live", "run_completed"), "green"),
    **dict.fromkeys(
        ("failed", "stalled", "dead", "run_failed", "step_failed", "hook_conflict"), "red"
    ),
    **dict.fromkeys(
        ("cancelled", "terminated", "paused", "draining", "run_cancelled", "step_retrying"),
        "yellow",
    ),
    **dict.fromkeys(("running", "hook_received"), "cyan"),
}
_TALLY_SECONDS = 2
_GAP = "  "
_WIDEST_COLUMN = 60  # a longer cell pushes only its own row aside


def escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def escape_lines(text: str) -> list[str]:
    return [escape(line) for line in text.rstrip("\n").split("\n")]


def cell(value: Cell) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else escape(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def line(text: str = "") -> None:
    click.echo(escape(text))


def note(text: str) -> None:
    """For the person, not for a program that reads the output."""
    click.echo(escape(text), err=True)


def error(text: str) -> None:
    note(f"Error: {text}")


def as_json(value: Any) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value)))


def table(headings: Sequence[str] | None, rows: Iterable[Sequence[Cell]]) -> None:
    """One line for each row, never cut or wrapped, so that ids can be copied and lines searched."""
    from rich.cells import cell_len  # rich is slow to import, and --help and --json skip it
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    cells = [[cell(value) for value in row] for row in ([headings, *rows] if headings else rows)]
    widths = [min(max(map(cell_len, each)), _WIDEST_COLUMN) for each in zip(*cells, strict=True)]
    segments = []
    for number, row in enumerate(cells):
        while len(row) > 1 and not row[-1]:
            row.pop()
        for place, text in enumerate(row):
            style = "bold" if headings and number == 0 else _COLOURS.get(text, "none")
            padding = " " * (widths[place] - cell_len(text)) + _GAP
            segments.append(Segment(text, Style.parse(style)))
            segments.append(Segment(padding if place < len(row) - 1 else "\n"))
    Console(soft_wrap=True).print(Segments(segments), end="")


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """A bar on standard error, if that is a terminal. Call what it gives with the amount done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def tally() -> Iterator[Callable[[str], None]]:
    """For long work with no known total: a line on standard error, also in a job's log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda text: status.update(Text(text))
        return
    shown_at = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown_at
        if time.monotonic() >= shown_at + _TALLY_SECONDS:
            shown_at = time.monotonic()
            note(text)

    yield show
