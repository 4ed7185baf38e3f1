"""Delivering an outbox's entries exactly once, though two databases share no transaction.

The commit that delivers a batch also keeps its verdicts, and ends that turn. Whoever takes the next
turn first carries the verdicts out in the outbox, or else keeps them and passes over their entries.
So a batch is in the store or in the outbox alone, and one that was read in an earlier turn is void.
"""

from msgspec import msgpack
from msgspec.structs import replace

from tarry.errors import TarryError, TypeValidationError
from tarry.store.rows import OutboxRow
from tarry.store.rules.sending import Send
from tarry.store.rules.starting import Start
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_REASON_CHARACTERS = 1000


def reason_for(error: Exception, *, is_secret: bool) -> str:
    text = str(error)
    if is_secret and isinstance(error, TypeValidationError):  # its path may have a dict's keys
        text = "A value does not fit its type. `tarry outbox refused` shows it."
    reason = f"{type(error).__name__}: {text[:_REASON_CHARACTERS]}".replace("\0", "")
    return reason.encode(errors="backslashreplace").decode()


class Deliver(Request[OutboxRow]):
    """Answers with the outbox's row as it now stands."""

    outbox: str
    turn: int
    worker: str
    verdicts: dict[str, str | None]  # that are already known
    entries: dict[str, Start | Send]
    is_secret: bool

    @property
    def size(self) -> int:
        return sum(each.size for each in self.entries.values())

    def tokens(self) -> list[str]:
        return [each.token for each in self.entries.values() if isinstance(each, Send)]

    def subjects(self) -> list[str]:
        return self.tokens()

    def needs(self, rows: Loaded) -> None:
        rows.want(OutboxRow, self.outbox)
        for each in self.entries.values():
            each.needs(rows)

    def apply(self, tx: Tx) -> OutboxRow:
        row = tx.get(OutboxRow, self.outbox) or OutboxRow(self.outbox)
        if row.turn != self.turn:
            return replace(row)
        verdicts = dict(self.verdicts)
        for name, request in self.entries.items():
            try:
                request.apply(tx)
                verdicts[name] = None
            except TarryError as refusal:
                verdicts[name] = reason_for(refusal, is_secret=self.is_secret)
        after = OutboxRow(row.id, row.turn + 1, self.worker, msgpack.encode(verdicts))
        return replace(tx.add(row.id, after))
