"""Beginning a run, and the key that keeps it from beginning twice."""

from operator import eq

from msgspec import msgpack
from msgspec.structs import replace

from tarry.errors import EntityConflictError
from tarry.model import events
from tarry.model.commands import NewRun, StartKey
from tarry.model.failure import Failure
from tarry.model.inbox import InboxPage
from tarry.model.lines import Standing
from tarry.store.custody import Taken
from tarry.store.rows import RunRow, StartKeyRow, WorkerRow, WorkflowRow
from tarry.store.rules import attributes, inbox, log, names
from tarry.store.rules.calls import Caller, CallRequest
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert

_SECRET_BYTES = 32


class Start(CallRequest[str]):
    """Answers with the run's id, which is an earlier run's if that has the key."""

    logged_as = "child_started"
    answer_type = str

    run: NewRun
    owner: str | None = None  # a worker in this process that will take the run at once

    @property
    def size(self) -> int:
        return len(self.run.arguments)

    def needs(self, rows: Loaded) -> None:
        if self.owner is not None:
            rows.want(WorkerRow, self.owner)
        if (key := self.run.key) is not None:
            rows.expect_new(StartKeyRow, (key.text, key.namespace))
        if self.run.is_by_name:
            rows.want(WorkflowRow, self.run.workflow)
        if self.repeated:
            rows.expect_new(RunRow, self.run.run_id)

    def apply(self, tx: Tx, caller: Caller | None = None) -> str:
        new = self.run
        if self.repeated and tx.get(RunRow, new.run_id):
            return new.run_id
        if new.is_by_name:
            names.check(tx, new.workflow)
        if caller is not None and caller.run.extras().handles_failure:
            new = replace(new, handles_failure=True)
        if new.key is not None and (first := _claim_key(tx, new, new.key)):
            return first
        begins = tx.now if new.delay is None else max(tx.now, new.delay.deadline(tx.now))
        run, created = _create(tx, new, begins)
        if caller is not None:
            run.parent = caller.run.id
            if new.detached:
                run.set_extras(detached=True)
            elif places := caller.run.extras().places:
                run.set_extras(places=places)
            caller.run.set_extras(has_children=True)
        if caller is not None or new.priority or new.group is not None:
            _set_standing(run, new, (run if caller is None else caller.run).standing())
        worker = tx.get(WorkerRow, self.owner) if self.owner and begins == tx.now else None
        if worker is None or worker.draining:
            inbox.make_due(tx, run, begins, is_new=True)
        else:
            run.owner, run.alert = worker.id, 1
            taken = Taken(replace(run), InboxPage(0, 0, [], tx.now), [created])
            tx.notify(RunAlert(worker.id, run.id, taken))
        return run.id


def start_handler(tx: Tx, run: RunRow, failure: Failure) -> None:
    """Of a run that has just failed, or stalled, if its workflow has `on_failure`."""
    if tx.on_failure and not run.extras().handles_failure and (new := tx.on_failure(run, failure)):
        Start(new).apply(tx, Caller(run, 0))


def _set_standing(run: RunRow, new: NewRun, inherited: Standing) -> None:
    priority = inherited.priority if new.priority is None else new.priority
    run.set_extras(standing=Standing(priority, new.group or inherited.group, inherited.root))


def _create(tx: Tx, new: NewRun, begins: int) -> tuple[RunRow, events.RunCreated]:
    # Runs that share a commit still list in the order of their starts.
    tx.last_created = max(tx.now, tx.last_created + 1)
    secret, seed = new.entropy[:_SECRET_BYTES], new.entropy[_SECRET_BYTES:]
    run = tx.add(new.run_id, RunRow(new.run_id, new.workflow, "pending", tx.last_created, secret))
    created = events.RunCreated(
        time=tx.now,
        workflow=new.workflow,
        arguments=new.arguments,
        seed=seed,
        deadline=new.timeout and new.timeout.deadline(begins),
        attributes=new.attributes,
        trace=new.trace,
        format=events.FORMAT,
        scheduled_for=new.scheduled_for,
        handles_failure=new.handles_failure,
        seq=0,
    )
    if new.key is not None:
        run.set_extras(key=(new.key.text, new.key.namespace))
    if new.handles_failure:
        run.set_extras(handles_failure=True)
    log.append(tx, run, [created])
    if new.attributes:
        attributes.change(tx, run, dict(new.attributes))
    return run, created


def _claim_key(tx: Tx, new: NewRun, key: StartKey) -> str | None:
    """The run that already has the key."""
    row_key = (key.text, key.namespace)
    first = tx.get(StartKeyRow, row_key)
    if first is None or (key.reuse != "never" and _is_free(tx.get(RunRow, first.run_id), key)):
        digest = msgpack.encode((new.workflow, *key.digests, *key.aliases))
        tx.add(row_key, StartKeyRow(*row_key, new.run_id, digest))
        return None
    workflow, with_defaults, as_given, *aliases = msgpack.decode(first.digest)
    if {workflow, *aliases}.isdisjoint((new.workflow, *key.aliases)) or not (
        any(map(eq, (with_defaults, as_given), key.digests))
        or ((created := log.first_event(tx, first.run_id)) and key.is_same(created))
    ):
        raise EntityConflictError(
            f"The key {key.text!r} started run {first.run_id}, "
            "with another workflow or other arguments."
        )
    return first.run_id


def _is_free(earlier: RunRow | None, key: StartKey) -> bool:
    has_ended = earlier is not None and earlier.ended_at is not None
    return has_ended and (key.reuse == "ended" or (earlier and earlier.status) != "completed")


def key_row(tx: Tx, run: RunRow) -> StartKeyRow | None:
    """Of the key that the run was started with, which a rewind may have given to another."""
    key = run.extras().key
    return None if key is None else tx.get(StartKeyRow, key)


def free_key(tx: Tx, run: RunRow) -> None:
    if (row := key_row(tx, run)) is not None and row.run_id == run.id:
        tx.delete(StartKeyRow, (row.key, row.namespace))
