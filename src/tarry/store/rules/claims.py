"""Who holds a token. One live hook does at a time, and only that hook can free it."""

from tarry.model.commands import CreateHook
from tarry.model.events import HookConflict, HookCreated
from tarry.store.rows import PastHookRow, RunRow, TokenRow
from tarry.store.rules import held
from tarry.store.rules.calls import existing
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import TokenChanged


def holder(tx: Tx, row: TokenRow | None) -> str | None:
    """The run that keeps others from claiming the token."""
    if row is None:
        return None
    return row.run_id if row.live or row.is_retained(tx.now) else row.reserved_for


def claim(tx: Tx, run: RunRow, create: CreateHook) -> HookCreated | HookConflict:
    token, hook_id = create.token, create.hook_id
    row = tx.get(TokenRow, token) or tx.add(token, TokenRow(token))
    carried = row.live and row.hook_id == hook_id
    if not carried:
        owner = holder(tx, row)
        if owner is not None and row.reserved_for != run.id:
            return HookConflict(0, tx.now, hook_id, token, create.op, owner)
        pass_to(tx, row, run, hook_id)
    row.shape, row.metadata, row.webhook = create.shape, create.metadata, create.webhook
    row.retain_until = create.retain and create.retain.deadline(row.created_at)
    return HookCreated(0, tx.now, hook_id, token, create.op)


def pass_to(tx: Tx, row: TokenRow, run: RunRow, hook_id: str) -> None:
    if row.hook_id != hook_id:
        if run.log and tx.get(PastHookRow, (row.token, hook_id)):  # a retry makes its hooks again
            tx.delete(PastHookRow, (row.token, hook_id))
        if row.hook_id and row.run_id:
            past = PastHookRow(
                row.token, row.hook_id, row.run_id, row.created_at, row.metadata, row.shape
            )
            tx.add((row.token, row.hook_id), past)
        row.hook_id, row.run_id, row.created_at = hook_id, run.id, tx.now
    row.live, row.reserved_for = 1, None
    tx.notify(TokenChanged(TokenChanged.key_for(row.token)))
    if row.held_first < row.held_end:
        held.deliver_to_new_hook(tx, row, run)


def revive(tx: Tx, row: TokenRow, run: RunRow, hook_id: str) -> None:
    """Gives a free token back to a hook that had it before."""
    past = tx.get(PastHookRow, (row.token, hook_id))
    pass_to(tx, row, run, hook_id)
    if past is not None:
        row.created_at, row.metadata, row.shape = past.created_at, past.metadata, past.shape
        row.webhook = row.retain_until = None


def reserve(rows: list[TokenRow], run: RunRow) -> None:
    """Keeps free tokens for the run, until that claims them or ends."""
    for row in rows:
        row.reserved_for, row.retain_until = run.id, None
    run.set_extras(reserved=[*dict.fromkeys(run.extras().reserved + [row.token for row in rows])])


def free(tx: Tx, token: str, hook_id: str, *, retain: bool = False) -> None:
    row = tx.get(TokenRow, token)
    if row is not None and row.live and row.hook_id == hook_id:
        if row.held_first < row.held_end and row.extras().has_backlog:
            # To the inbox, which whoever closes a hook then logs.
            held.deliver(tx, row, existing(tx, row.run_id or ""))
        row.live = 0
        if not retain:
            row.retain_until = None
            tx.notify(TokenChanged(TokenChanged.key_for(token)))
