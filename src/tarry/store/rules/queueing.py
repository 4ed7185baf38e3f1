"""What a run's flush does about its queued steps."""

from msgspec import msgpack
from msgspec.structs import replace

from tarry.model import events, lines
from tarry.model.commands import QueueCommand, QueueStep, RebindStep
from tarry.model.lines import Route
from tarry.store.rows import Called, RunRow, WorkRow
from tarry.store.rules import limiting, pieces, work
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx


def _key(log: tuple[str, int], op: int, starts: int) -> tuple[str, str]:
    """Each start has its own, as a thread that timed out keeps its permit beside the next."""
    return log[0], f"{log[1]}.{op}.{starts}"


def want_rows(rows: Loaded, log: tuple[str, int], command: QueueCommand) -> None:
    if not isinstance(command, QueueStep):
        if row := rows.peek(WorkRow, _key(log, command.op, command.starts)):
            limiting.want(rows, row.limit_name, row.limit_line)
    elif (claim := command.claim) is not None:
        limiting.want(rows, claim.name, lines.limit_line(claim.name, claim.per))


def decide(tx: Tx, run: RunRow, command: QueueCommand) -> list[events.AnyEvent]:
    if isinstance(command, QueueStep):
        _queue(tx, run, command)
    elif (row := tx.get(WorkRow, _key((run.id, run.log), command.op, command.starts))) is None:
        pass  # word of that is in the inbox
    elif isinstance(command, RebindStep):
        row.route = Route.of(row.route)._replace(target=run.owner or "").line
        if work.is_admitted(row):
            work.send_on(tx, run, row)
    elif row.line is not None:
        return [work.unqueue(tx, run, row)]
    elif row.called == Called.ON and row.call().is_cancellable:
        work.call(tx, row, Called.TO_STOP)
    return []


def _queue(tx: Tx, run: RunRow, command: QueueStep) -> None:
    call = replace(command.call, arguments=pieces.kept(tx, run, command.call.arguments))
    key = _key((run.id, run.log), call.op, call.starts)
    place = run.standing().place(tx.now, run.id, call.op, key[1])
    row = WorkRow(*key, command.route.line, place, tx.now, command.manner)
    row.packed_call = msgpack.encode(call)
    work.add(tx, run, row, command.claim)
    work.count_steps(run, 1)
