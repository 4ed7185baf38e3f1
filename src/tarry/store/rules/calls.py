"""The base of the requests that a body may make as well as a client."""

from typing import Any, ClassVar, NamedTuple

from tarry.errors import RunNotFoundError
from tarry.store.rows import RunRow
from tarry.store.tx.request import Answer, Request
from tarry.store.tx.view import Tx


class Caller(NamedTuple):
    run: RunRow
    op: int


class CallRequest(Request[Answer]):
    """From a body, it is carried out inside the flush, and logged under `logged_as`."""

    logged_as: ClassVar[str]
    answer_type: ClassVar[Any] = None

    @property
    def awaited_run(self) -> str | None:
        return None

    def apply(self, tx: Tx, caller: Caller | None = None) -> Answer:
        raise NotImplementedError


def existing(tx: Tx, run_id: str) -> RunRow:
    run = tx.get(RunRow, run_id)
    if run is None:
        raise RunNotFoundError(run_id)
    return run
