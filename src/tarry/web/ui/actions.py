"""What the page's forms change. Each leads back to the run."""

import json
import secrets
from dataclasses import dataclass
from urllib.parse import quote, unquote

from tarry.client import reviving, sending
from tarry.client.runs import get_run
from tarry.codec import json_input
from tarry.errors import EntityConflictError, UsageError
from tarry.model import limits
from tarry.operating import resuming
from tarry.store import reading
from tarry.store.store import Store
from tarry.web.ui import forms
from tarry.web.ui.visit import Redirect, Visit, event_number


@dataclass(frozen=True)
class ResumeForm:
    hook_id: str
    title: str | None  # the payload's class
    fields: list[forms.Field] | None
    hidden: dict[str, str]


async def resume_form(store: Store, token: str) -> ResumeForm | None:
    """The form for the token's live hook, if it has one."""
    row = await reading.token(store, token)
    if row is None or not row.live or row.hook_id is None:
        return None
    schema = await _schema(store, row.shape)
    hidden = {
        "token": quote(token),  # since a browser rewrites the line ends in a field
        "hook_id": row.hook_id,  # so that it never reaches the token's next owner
        "shape": row.shape,
        "resume_id": f"ui-{secrets.token_hex(12)}",  # so that sending it twice delivers it once
    }
    return ResumeForm(row.hook_id, (schema or {}).get("title"), forms.fields(schema), hidden)


async def _schema(store: Store, shape: str) -> forms.Schema | None:
    limits.text_size("shape", shape)
    return next((json.loads(text) for (text,) in await store.read("shape", id=shape)), None)


async def resume(visit: Visit) -> Redirect:
    schema = await _schema(visit.store, visit.text("shape"))
    if "json" in visit.given:
        payload = json_input.parse(visit.text("json"))
    elif (fields := forms.fields(schema)) is not None:
        payload = forms.payload(fields, visit.given)
    else:
        raise UsageError("The fields of this hook's payload are not known. Give it as JSON.")
    send = resuming.request(unquote(visit.text("token")), payload, visit.text("resume_id"), schema)
    send.hook_id = limits.check_name("hook id", visit.text("hook_id"))
    return _back_to((await sending.resume(send)).run_id, "resumed")


async def cancel(visit: Visit) -> Redirect:
    run = get_run(visit.path["run_id"])
    await run.cancel(reason=visit.text("reason") or None)
    return _back_to(run.run_id, "cancelled")


async def terminate(visit: Visit) -> Redirect:
    run = get_run(visit.path["run_id"])
    await run.terminate(reason=visit.text("reason") or None)
    return _back_to(run.run_id, "terminated")


async def retry(visit: Visit) -> Redirect:
    run = get_run(visit.path["run_id"])
    await run.retry(force=visit.text("force") == "on")
    return _back_to(run.run_id, "retried")


async def pause(visit: Visit) -> Redirect:
    run = get_run(visit.path["run_id"])
    await run.pause(visit.text("reason") or None)
    return _back_to(run.run_id, "paused")


async def unpause(visit: Visit) -> Redirect:
    run = get_run(visit.path["run_id"])
    await run.unpause()
    return _back_to(run.run_id, "unpaused")


async def rewind(visit: Visit) -> Redirect:
    run = await reading.run(visit.store, get_run(visit.path["run_id"]).run_id)
    if visit.text("log") != str(run.log):  # such as the same form, sent twice
        raise EntityConflictError(f"Run {run.id} has begun another log since. Look at it again.")
    seq, force = event_number(visit.text("seq").strip()), visit.text("force") == "on"
    await reviving.rewind(visit.store, run, seq, force=force)
    return _back_to(run.id, "rewound")


def _back_to(run_id: str, done: str) -> Redirect:
    return Redirect(f"/runs/{run_id}?done={done}")
