"""The form that starts a run."""

from tarry.model import ids
from tarry.operating import starting, workers
from tarry.web.ui import forms
from tarry.web.ui.visit import NotFoundError, Page, Redirect, RefusedFormError, Visit


async def form(visit: Visit) -> Page:
    store, workflow = visit.store, visit.text("workflow")
    known = await starting.workflows(store)
    if workflow and workflow not in known:
        raise NotFoundError(f"No worker of this store has ever had the workflow {workflow!r:.80}.")
    return Page(
        "start.html",
        workflows=known,
        workflow=workflow,
        has_worker=(await workers.roll(store)).able(workflow),
        fields=forms.fields(await starting.schema_of(store, workflow)),
        # So that sending it twice starts one run.
        hidden={"workflow": workflow, "run_id": ids.new_id(store.clock.now())},
    )


async def start(visit: Visit) -> Redirect:
    store, workflow, own_id = visit.store, visit.text("workflow"), visit.text("run_id")
    arguments = forms.read(await starting.schema_of(store, workflow), visit.given, "arguments")
    key = visit.text("key").strip() or None
    run_id = await starting.start(store, workflow, arguments, own_id, key)
    reason = await starting.take_back_if_refused(store, run_id) if run_id == own_id else None
    if reason is not None:
        raise RefusedFormError(
            f"The workflow has refused the arguments, so there is no run: {reason}",
            {},
            {"run_id": ids.new_id(store.clock.now())},
        )
    return Redirect(f"/runs/{run_id}?done={'started' if run_id == own_id else 'existed'}")
