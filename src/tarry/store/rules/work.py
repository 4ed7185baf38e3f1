"""The one row for work that waits, and its way through the lines.

It waits in its limit's line, if it has a limit, until it is admitted to its route's. From there a
worker with a slot takes it. A run that waits for its workflow's limit begins as it is admitted.
"""

from tarry.model import events, lines
from tarry.model.lines import Route
from tarry.model.permits import Claim
from tarry.store.rows import Called, MailRow, RunRow, WorkRow
from tarry.store.rules import inbox, log, ownership
from tarry.store.rules.limiting import Permits
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import WorkCalledOff, WorkQueued

_NOBODY = lines.BOUND  # the line of a step whose body is with no worker just now


def permits_of(tx: Tx, row: WorkRow) -> Permits | None:
    if row.limit_name is None or row.limit_line is None:
        return None
    return Permits.at(tx, row.limit_name, row.limit_line)


def share_of(row: WorkRow) -> str:
    return lines.BOUND if row.route.startswith(lines.BOUND) else row.route


def is_admitted(row: WorkRow) -> bool:
    return row.line is not None and not row.line.startswith(lines.LIMIT_MARK)


def add(tx: Tx, run: RunRow, row: WorkRow, claim: Claim | None) -> None:
    tx.add((row.run_id, row.name), row)
    if claim is None:
        return send_on(tx, run, row)
    permits = Permits.claimed(tx, claim)
    row.limit_name, row.limit_line = claim.name, permits.row.line
    if not row.name:
        permits.row.workflow = run.workflow
    is_first = not any(share.waiting for share in permits.usage.shares.values())
    make_wait(row, permits)
    if is_first:
        admit(tx, run, row, permits)
    permits.save(tx)


def make_wait(row: WorkRow, permits: Permits) -> None:
    row.line = lines.waiting_line(permits.row.line, share_of(row))
    permits.share(share_of(row)).waiting += 1


def admit(tx: Tx, run: RunRow, row: WorkRow, permits: Permits) -> bool:
    if permits.room_for(share_of(row)) <= 0:
        return False
    share = permits.share(share_of(row))
    share.waiting -= 1
    if row.name:
        share.admitted, share.admitted_at = share.admitted + 1, tx.now
        send_on(tx, run, row)
    else:
        permits.begin()
        row.line, row.since = None, tx.now
        give_place(run, row)
    return True


def send_on(tx: Tx, run: RunRow, row: WorkRow) -> None:
    """To its route's line."""
    if is_away_from_its_body(run, row):
        row.line = _NOBODY
        ownership.alert_or_wake(tx, run, tx.now)
    else:
        row.line = row.route
        tx.notify(WorkQueued())


def is_away_from_its_body(run: RunRow, row: WorkRow) -> bool:
    return row.route.startswith(lines.BOUND) and Route.of(row.route).target != run.owner


def remove(tx: Tx, row: WorkRow) -> None:
    tx.delete(WorkRow, (row.run_id, row.name))
    if (permits := permits_of(tx, row)) is not None:
        if row.line is None:
            permits.usage.running -= 1
        elif is_admitted(row):
            permits.share(share_of(row)).admitted -= 1
        else:
            permits.share(share_of(row)).waiting -= 1
        permits.save(tx)


# A run's steps.


def count_steps(run: RunRow, more: int) -> None:
    run.set_extras(queued_steps=(run.extras().queued_steps or 0) + more)


def tell(tx: Tx, run: RunRow, news: events.AnyEvent) -> None:
    """A held run's body takes nothing from its inbox, and its steps' outcomes are still logged."""
    if run.is_held and run.owner is None:
        log.append(tx, run, [*take_news(tx, run), news])
    else:
        inbox.put(tx, run, news)


def unqueue(tx: Tx, run: RunRow, row: WorkRow) -> events.StepUnqueued:
    call = row.call()
    remove(tx, row)
    count_steps(run, -1)
    return events.StepUnqueued(0, tx.now, call.op, call.name)


def steps_of(tx: Tx, run: RunRow) -> list[WorkRow]:
    rows = tx.find(WorkRow, "run_id", run.id) if run.extras().queued_steps else []
    return [row for row in rows if row.name and row.called != Called.OFF]


def take_news(tx: Tx, run: RunRow) -> list[events.AnyEvent]:
    if run.packed_extras is None or run.extras().queued_steps is None:
        return []
    return inbox.take(tx, run, lambda event: isinstance(event, events.StepNews))


def peek_news(tx: Tx, run: RunRow) -> list[events.AnyEvent]:
    seqs = range(run.mail_taken, run.mail_end) if run.extras().queued_steps is not None else ()
    found = (
        events.decode_message(r.event) for r in tx.get_all(MailRow, [(run.id, n) for n in seqs])
    )
    return [event for event in found if isinstance(event, events.StepNews)]


def call(tx: Tx, row: WorkRow, how: Called) -> None:
    row.called = int(how)
    tx.notify(WorkCalledOff(row.worker or ""))


def drop_steps(tx: Tx, run: RunRow) -> list[events.AnyEvent]:
    """As a log ends. Gives what it has yet to record. A step that runs keeps its permit."""
    if run.packed_extras is None or run.extras().queued_steps is None:
        return []
    for row in steps_of(tx, run):
        if row.line is None:
            call(tx, row, Called.OFF)
        else:
            remove(tx, row)
    news = take_news(tx, run)
    run.set_extras(queued_steps=None, is_frozen=False)
    return news


def hold(tx: Tx, run: RunRow) -> None:
    """Of a held run that has no owner. It keeps no other work back, and queues anew later."""
    if run.packed_extras is not None:
        news = take_news(tx, run)
        news += [unqueue(tx, run, row) for row in steps_of(tx, run) if row.line is not None]
        log.append(tx, run, news)
        leave_line(tx, run)


# A run's place under its workflow's limit.


def give_place(run: RunRow, row: WorkRow) -> None:
    row.sharers += 1
    places = run.extras().places | {row.limit_line or "": row.run_id}
    run.set_extras(is_in_line=False, place_of=row.run_id, places=places)


def leave_line(tx: Tx, run: RunRow) -> None:
    if run.extras().is_in_line:
        run.set_extras(is_in_line=False)
        if row := tx.get(WorkRow, (run.id, "")):
            remove(tx, row)


def leave_place(tx: Tx, run: RunRow) -> None:
    leave_line(tx, run)
    if (holder := run.extras().place_of) is not None:
        places = {line: each for line, each in run.extras().places.items() if each != run.id}
        run.set_extras(place_of=None, places=places)
        if row := tx.get(WorkRow, (holder, "")):
            row.sharers -= 1
            if not row.sharers:
                remove(tx, row)
