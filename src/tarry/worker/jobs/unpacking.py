"""The request that an outbox's entry stands for."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import astuple, replace

from tarry.actors.sends import NO_SHAPE, new_send
from tarry.codec import encoding, json_input
from tarry.errors import UsageError
from tarry.model import durations, ids, limits
from tarry.model.commands import ENTROPY_BYTES, NewRun, StartKey
from tarry.runtime.definitions import Workflow
from tarry.runtime.references import workflow_ref
from tarry.store.outbox import entries
from tarry.store.outbox.entries import Entry, Message, PayloadToPost, RunToStart
from tarry.store.rules.sending import Send
from tarry.store.rules.starting import Start
from tarry.store.secrecy.keys import Keys

Known = Mapping[str, Workflow[..., Any]]
_KEEP = durations.parse(durations.POST_TTL)


def request_for(entry: Entry, keys: Keys, workflows: Known, now: int) -> Start | Send:
    """Its ids come from the entry, which a failover of its database may bring back."""
    if entry.message is None:
        new, post, trace = _plain_run(entry), _plain_post(entry, now), None
    else:
        message = Message.from_bytes(entries.decrypted(keys, entry.message, entry.uid))
        new = None if message.run is None else _run(message.run, workflows)
        post, trace = message.post, message.trace
    start = None
    if new is not None:
        new.trace, start = trace, Start(_checked(new, workflows), repeated=True)
    if post is not None:
        send = new_send(post.token, post.resume_id, post.payload, post.made_at, post.shape)
        send.keep, send.start, send.trace = post.keep, start, trace
        return send
    if start is None:
        raise UsageError("The entry has neither a workflow nor a token.")
    return start


def _run(run: RunToStart, workflows: Known) -> NewRun:
    new = run.template.new_run(run.run_id, os.urandom(ENTROPY_BYTES))
    new.is_by_name, new.handles_failure = run.is_by_name, run.handles_failure
    if run.key is not None:
        text, namespace, digests, aliases, reuse = astuple(run.key)
        workflow = workflows.get(new.workflow) or workflow_ref(new.workflow)
        is_same = partial(workflow.had_arguments, new.arguments)
        new.key = StartKey(text, namespace, digests, is_same, aliases, reuse)
    return new


def _checked(new: NewRun, workflows: Known) -> NewRun:
    """With the code at hand, arguments that would stall the run are refused instead."""
    if not new.is_by_name or (workflow := workflows.get(new.workflow)) is None:
        return new
    if new.key is not None:
        workflow = workflow.with_options(key=new.key.text, reuse=new.key.reuse)
    whole = workflow.new_run(*workflow.signature.decode(new.arguments), 0)
    return replace(new, arguments=whole.arguments, key=whole.key, is_by_name=False)


def _plain_run(entry: Entry) -> NewRun | None:
    if entry.workflow is None:
        if entry.arguments is not None or entry.key is not None:
            raise UsageError("The entry has arguments or a key, and no workflow.")
        return None
    arguments = json_input.parse("{}" if entry.arguments is None else entry.arguments)
    if not isinstance(arguments, dict):
        raise UsageError("The arguments must be a JSON object, with each under its name.")
    new = workflow_ref(entry.workflow.strip()).with_options(key=entry.key).new_run((), arguments, 0)
    new.run_id = _id_of(entry)
    return new


def _plain_post(entry: Entry, now: int) -> PayloadToPost | None:
    if entry.token is None and entry.payload is None and entry.resume_id is None:
        return None
    if entry.token is None or entry.payload is None:
        raise UsageError("A post needs both a token and a payload.")
    return PayloadToPost(
        limits.check_name("token", entry.token),
        _id_of(entry)
        if entry.resume_id is None
        else limits.check_name("resume id", entry.resume_id),
        encoding.encode(json_input.parse(entry.payload), "payload"),
        NO_SHAPE,
        now,
        _KEEP,
    )


def _id_of(entry: Entry) -> str:
    written = datetime.fromisoformat(entry.created_at)
    moment = durations.parse(written if written.tzinfo else written.replace(tzinfo=UTC))
    return ids.derived_id(moment.micros, b"", entry.uid)
