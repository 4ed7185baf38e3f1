"""`tarry check`: whether a deploy is safe for the runs that are under way."""

import sys
from contextlib import redirect_stdout

import click

from tarry.cli import apps, output, parameters
from tarry.cli.parameters import BAD_NEWS, json_option, store_option
from tarry.client.connection import Client
from tarry.operating import health
from tarry.operating.checking import Check, Findings
from tarry.operating.finding import UNFINISHED
from tarry.runtime.definitions import by_name
from tarry.store import formats
from tarry.store.backend import Backend
from tarry.store.store import Store

_MOST_COUNTED = 1_000_000
_MOST_PRINTED = 20


class _Reader(Client):
    """A deploy is checked before it is made, and so before any migration."""

    async def _if_older(self, backend: Backend) -> None:
        await formats.read_as_it_is(backend)


@click.command(short_help="Say whether APP can go on with every unfinished run.")
@click.argument("app")
@click.option(
    "--strict/--no-strict", default=True, help="Whether runs of a workflow that APP lacks count."
)
@store_option
@json_option
def check(app: str, strict: bool, store: str | None, as_json: bool) -> int | None:
    """Replay every unfinished run against APP. Exit 1 if a deploy would hold any up.

    It runs no step and writes nothing.
    """
    workflows = by_name(apps.load(app))

    async def report(opened: Store) -> int | None:
        findings = await _check_all(opened, Check(opened, workflows))
        if as_json:
            output.as_json(findings)
        else:
            _print(findings, app)
        is_unsafe = findings.diverged or findings.narrowed or findings.nondeterministic
        return BAD_NEWS if is_unsafe or (strict and findings.undefined) else None

    return parameters.in_store(store, report, _Reader)


async def _check_all(store: Store, check: Check) -> Findings:
    total = sum([await health.count(store, status, _MOST_COUNTED) for status in UNFINISHED])
    # What the bodies print is not the command's output.
    with output.progress("Replaying", total) as advance, redirect_stdout(sys.stderr):
        async for done in check.each_run():
            advance(done)
    return check.findings


def _print(findings: Findings, app: str) -> None:
    for each in findings.diverged[:_MOST_PRINTED]:
        output.line(f"{each.workflow}: {each.message}")
    if len(findings.diverged) > _MOST_PRINTED:
        output.line(f"And {len(findings.diverged) - _MOST_PRINTED:,} more, which --json lists.")
    for narrowed in findings.narrowed:
        output.line(
            f"{narrowed.workflow}: {narrowed.payload} refuses payloads that "
            f"{output.counted(narrowed.hooks, 'waiting hook')} would accept: {narrowed.problem}."
        )
    for workflow, why in findings.nondeterministic.items():
        output.line(f"New runs of {workflow} would fail: {why}")
    for workflow, count in findings.undefined.items():
        output.line(
            f"Not checked: {output.counted(count, 'run')} of {workflow}, which {app} lacks. "
            "If it was renamed, give it aliases=."
        )
    checked = output.counted(findings.checked, "unfinished run")
    output.line(f"Replayed {checked}: {len(findings.diverged) or 'none'} diverged.")
