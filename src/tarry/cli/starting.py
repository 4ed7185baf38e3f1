"""The commands that take JSON: `start` and `resume`."""

import asyncio
import difflib
import json
from collections.abc import Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Any

import click

from tarry.cli import apps, output, parameters
from tarry.cli.parameters import BAD_NEWS, DURATION, json_option, read_json, store_option
from tarry.client.connection import Client
from tarry.client.runs import get_run
from tarry.codec import annotations, shapes, typed_in
from tarry.errors import RunCancelledError, TypeValidationError, UsageError, WorkflowRunFailedError
from tarry.model.clock import Clock
from tarry.model.commands import NewRun
from tarry.operating import arrivals, resuming, runs
from tarry.operating.values import as_text
from tarry.runtime.definitions import Workflow, by_name
from tarry.store import reading
from tarry.store.rules.starting import Start
from tarry.store.store import Store


@click.command()
@click.argument("app")
@click.argument("workflow")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--wait", is_flag=True, help="Wait for the run to end, and print its result.")
@click.option("--key", help="A second start with this key gives the first run.")
@click.option(
    "--reuse",
    type=click.Choice(["never", "failed", "ended"]),
    help="Let the key start a new run once its last has failed or was cancelled, or has ended.",
)
@click.option("--priority", type=int, help="Higher goes first.  [default: 0]")
@click.option("--group", help="Groups take turns.  [default: the workflow]")
@click.option("--delay", type=DURATION, help="Begin only after this long.")
@click.option("--timeout", type=DURATION, help="Cancel the run after this long.")
@parameters.attributes_option("Label the run. May be repeated.")
@store_option
@json_option
def start(
    app: str,
    workflow: str,
    arguments: str,
    wait: bool,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> int | None:
    """Start a run, and print its id. JSON is an object of arguments, by name."""
    given = read_json(arguments)
    request = _request(_find(app, workflow).with_options(**options), given)

    async def run() -> int | None:
        async with Client(store) as client:
            run_id = await client.store.call(Start(request))
            if not as_json:
                output.line(run_id)
            if wait:
                return await _report_ending(client.store, run_id, request.workflow, as_json)
            if as_json:
                output.as_json({"run_id": run_id})
            return None

    return asyncio.run(run())


def _find(app: str, name: str) -> Workflow[..., Any]:
    """By its name in the store, or by that name without its namespace."""
    known = by_name(apps.load(app))
    matches = [name] if name in known else [each for each in known if each.endswith(f"/{name}")]
    if len(matches) == 1:
        return known[matches[0]]
    close = matches or difflib.get_close_matches(name, known)
    hint = f"Did you mean {' or '.join(close)}?" if close else f"It has: {', '.join(known)}."
    raise UsageError(f"{app} has no workflow {name!r}. {hint}")


def _request(workflow: Workflow[..., Any], given: Any) -> NewRun:
    declared = workflow.signature.parameters
    takes = f"It takes: {', '.join(declared) or 'nothing'}."
    if not isinstance(given, dict):
        raise UsageError(f"The JSON must be an object of arguments for {workflow.name}. {takes}")
    rest = next((key for key, each in declared.items() if each.kind is Parameter.VAR_KEYWORD), None)
    named = {key: value for key, value in given.items() if key in declared and key != rest}
    others = {key: value for key, value in given.items() if key not in named}
    if rest is not None:
        named[rest] = others
    elif others:
        raise UsageError(f"{workflow.name} has no parameter {next(iter(others))!r:.80}. {takes}")
    for key in workflow.signature.required():
        if key not in named:
            raise UsageError(f"The JSON lacks the argument {key!r} of {workflow.name}.")
    for key, value in named.items():
        if declared[key].kind is Parameter.VAR_POSITIONAL and not isinstance(value, list):
            raise UsageError(f"The argument {key!r} of {workflow.name} must be a list.")
    schema = json.loads(shapes.of_parameters(workflow.signature))
    named = typed_in.checked(named, schema, "arguments", fully=False)
    request = workflow.new_run(*workflow.signature.arrange(named), Clock().now())
    for path in _dropped(named, workflow.signature.decode_named(request.arguments), ""):
        raise TypeValidationError(f"{workflow.name} takes no field {path[1:]:.200}.")
    return request


def _dropped(given: Any, stored: Any, path: str) -> Iterator[str]:
    """The fields that validation left out, as it does a misspelt one."""
    if annotations.is_model(type(stored)) and stored.__pydantic_root_model__:
        stored = stored.root
    elif isinstance(given, dict) and (fields := annotations.fields_by_input_key(type(stored))):
        extras = getattr(stored, "__pydantic_extra__", None) or {}
        stored = extras | {key: name and getattr(stored, name) for key, name in fields.items()}
    if isinstance(given, list) and isinstance(stored, list | tuple):
        for place, pair in enumerate(zip(given, stored, strict=False)):
            yield from _dropped(pair[0], pair[1], f"{path}[{place}]")
    elif isinstance(given, dict) and isinstance(stored, dict):
        if all(isinstance(key, str) for key in stored):
            yield from (f"{path}.{key}" for key in given if key not in stored)
            pairs = [(key, stored[key]) for key in given if key in stored]
        else:  # its keys were converted, and two of them may have become one
            yield from (f"{path}.{key}" for key in list(given)[len(stored) :])
            pairs = list(zip(given, stored.values(), strict=False))
        for key, item in pairs:
            yield from _dropped(given[key], item, f"{path}.{key}")


async def _report_ending(store: Store, run_id: str, workflow: str, as_json: bool) -> int | None:
    if not any(workflow in each.workflow_names() for each in await reading.workers(store)):
        output.note(f"Waiting. No worker has {workflow} yet: start one with `tarry worker`.")
    with suppress(WorkflowRunFailedError, RunCancelledError):
        await get_run(run_id).return_value()
    ended = await runs.summary(store, await reading.run(store, run_id))
    status = ended.run.status
    if as_json:
        output.as_json(
            {"run_id": run_id, "status": status, "result": ended.result, "error": ended.error}
        )
    elif status == "completed":
        output.line(as_text(ended.result))
    elif status == "failed" and ended.error:
        output.error(f"Run {run_id} failed with {ended.error['type']}: {ended.error['message']}")
    else:
        output.error(str(RunCancelledError(run_id, ended.cancel_reason)))
    return None if status == "completed" else BAD_NEWS


@click.command(short_help="Deliver JSON to a hook.")
@click.argument("token", type=parameters.name("token"))
@click.argument("payload", metavar="JSON")
@click.option(
    "--id",
    "resume_id",
    type=parameters.name("resume id"),
    help="Makes it safe to repeat: one id is delivered once.",
)
@click.option("--wait", type=DURATION, help="How long to wait for the hook to be registered.")
@store_option
@json_option
def resume(
    token: str,
    payload: str,
    resume_id: str | None,
    wait: str | None,
    store: str | None,
    as_json: bool,
) -> int | None:
    """Deliver JSON to the hook that holds TOKEN, and print its run's id."""
    value = read_json(payload)

    async def deliver(opened: Store) -> int | None:
        hook, sent_as = await resuming.resume(token, value, resume_id, wait)
        arrival = await arrivals.verdict(opened, token, sent_as)
        if as_json:
            output.as_json({"run_id": hook.run_id, "hook_id": hook.hook_id})
        else:
            output.line(hook.run_id)
        if arrival.state == "skipped":
            output.error(f"The run has skipped the payload: {arrival.reason}")
        elif arrival.state == "waiting":
            output.note("The run has yet to look at it, and will skip it if its class refuses it.")
        return BAD_NEWS if arrival.state == "skipped" else None

    return parameters.in_store(store, deliver)
