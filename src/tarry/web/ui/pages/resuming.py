"""The form that resumes a hook."""

import json
import secrets
from dataclasses import dataclass
from urllib.parse import quote, unquote

from tarry.client import sending
from tarry.model import limits
from tarry.operating import arrivals, resuming
from tarry.store import reading
from tarry.store.store import Store
from tarry.web.ui import forms
from tarry.web.ui.visit import Redirect, RefusedFormError, Visit


@dataclass(frozen=True)
class ResumeForm:
    hook_id: str
    title: str | None  # the payload's class
    fields: list[forms.Field] | None
    hidden: dict[str, str]


async def form_for(store: Store, token: str) -> ResumeForm | None:
    """The form for the token's live hook, if it has one."""
    row = await reading.token(store, token)
    if row is None or not row.live or row.hook_id is None:
        return None
    schema = await _schema(store, row.shape)
    hidden = {
        "token": quote(token),  # since a browser rewrites the line ends in a field
        "hook_id": row.hook_id,  # so that it never reaches the token's next owner
        "shape": row.shape,
        "resume_id": _new_id(),  # so that sending it twice delivers it once
    }
    return ResumeForm(row.hook_id, (schema or {}).get("title"), forms.fields(schema), hidden)


def _new_id() -> str:
    return f"ui-{secrets.token_hex(12)}"


async def _schema(store: Store, shape: str) -> forms.Schema | None:
    limits.text_size("shape", shape)
    return next((json.loads(text) for (text,) in await store.read("shape", id=shape)), None)


async def resume(visit: Visit) -> Redirect:
    schema = await _schema(visit.store, visit.text("shape"))
    payload = forms.read(schema, visit.given, "payload")
    send = resuming.request(unquote(visit.text("token")), payload, visit.text("resume_id"))
    send.hook_id = limits.check_name("hook id", visit.text("hook_id"))
    hook = await sending.resume(send)
    arrival = await arrivals.verdict(visit.store, send.token, send.resume_id)
    if arrival.state == "skipped":
        problems = [(tuple(path.split(".")), text) for path, text in arrival.problems.items()]
        raise RefusedFormError(
            f"The run has refused the payload, and goes on waiting: {arrival.reason}",
            {} if "json" in visit.given else forms.placed(forms.fields(schema) or [], problems),
            {"resume_id": _new_id()},
        )
    return Redirect(f"/runs/{hook.run_id}?done={'resumed' if arrival.seq else 'stored'}")
