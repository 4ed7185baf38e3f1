"""`tarry check`: whether a deploy is safe for the runs that are under way."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from typing import Any

import click
from msgspec import Struct

from tarry.cli import apps, output, parameters
from tarry.cli.parameters import BAD_NEWS, json_option, store_option
from tarry.client.checking import check_stored
from tarry.client.connection import Client
from tarry.codec import decoding
from tarry.errors import FatalError, RunNotFoundError, StoreError, TarryError
from tarry.model.events import RunCreated
from tarry.operating import health, timeline
from tarry.operating.runs import UNFINISHED
from tarry.runtime.definitions import Workflow, by_name
from tarry.store import formats, listing
from tarry.store.backend import Backend
from tarry.store.rows import RunRow
from tarry.store.store import Store

_MOST_COUNTED = 1_000_000
_MOST_PRINTED = 20


class _Reader(Client):
    """A deploy is checked before it is made, and so before any migration."""

    async def _if_older(self, backend: Backend) -> None:
        await formats.read_as_it_is(backend)


class Divergence(Struct):
    run_id: str
    workflow: str
    message: str


class Findings(Struct):
    checked: int
    diverged: list[Divergence]
    undefined: Counter[str]  # unfinished runs, by the workflow that APP lacks
    nondeterministic: dict[str, str]  # why a workflow's new runs would fail


@click.command()
@click.argument("app")
@click.option("--strict", is_flag=True, help="Also exit 1 for runs of workflows that APP lacks.")
@store_option
@json_option
def check(app: str, strict: bool, store: str | None, as_json: bool) -> int | None:
    """Replay every unfinished run against APP. Exit 1 if any diverges.

    It runs no step and writes nothing.
    """
    workflows = by_name(apps.load(app))

    async def report(opened: Store) -> int | None:
        findings = await _replay_all(opened, workflows)
        if as_json:
            output.as_json(findings)
        else:
            _print(findings, app)
        is_unsafe = findings.diverged or findings.nondeterministic
        return BAD_NEWS if is_unsafe or (strict and findings.undefined) else None

    return parameters.in_store(store, report, _Reader)


async def _replay_all(store: Store, workflows: dict[str, Workflow[..., Any]]) -> Findings:
    problems = {name: each.find_nondeterminism() for name, each in workflows.items()}
    findings = Findings(0, [], Counter(), {name: why for name, why in problems.items() if why})
    total = sum([await health.count(store, status, _MOST_COUNTED) for status in UNFINISHED])
    # What the bodies print is not the command's output.
    with output.progress("Replaying", total) as advance, redirect_stdout(sys.stderr):
        async for run in listing.runs(store, statuses=UNFINISHED):
            advance(findings.checked + findings.undefined.total())
            if run.workflow not in workflows:
                findings.undefined[run.workflow] += 1
                continue
            try:
                await _replay(store, run, workflows[run.workflow])
            except RunNotFoundError:  # ended and pruned meanwhile
                continue
            except StoreError:
                raise
            except TarryError as error:
                findings.diverged.append(Divergence(run.id, run.workflow, str(error)))
            findings.checked += 1
    return findings


async def _replay(store: Store, run: RunRow, workflow: Workflow[..., Any]) -> None:
    await check_stored(store, run, workflow)
    if run.status == "pending":  # its log has nothing to contradict, but it may not get to begin
        (created,) = await timeline.read(store, run, 0, 1)
        assert isinstance(created, RunCreated)
        try:
            workflow.signature.decode(created.arguments)
        except FatalError as error:
            raise FatalError(f"Run {run.id} can no longer begin: {error}") from None
        for name in workflow.signature.required():
            if name not in decoding.decode_for_display(created.arguments):
                raise FatalError(f"Run {run.id} was started without the argument {name!r}.")


def _print(findings: Findings, app: str) -> None:
    for each in findings.diverged[:_MOST_PRINTED]:
        output.line(f"{each.workflow}: {each.message}")
    if len(findings.diverged) > _MOST_PRINTED:
        output.line(f"And {len(findings.diverged) - _MOST_PRINTED:,} more, which --json lists.")
    for workflow, why in findings.nondeterministic.items():
        output.line(f"New runs of {workflow} would fail: {why}")
    for workflow, count in findings.undefined.items():
        output.line(
            f"Not checked: {output.counted(count, 'run')} of {workflow}, which {app} lacks."
        )
    checked = output.counted(findings.checked, "unfinished run")
    output.line(f"Replayed {checked}: {len(findings.diverged) or 'none'} diverged.")
