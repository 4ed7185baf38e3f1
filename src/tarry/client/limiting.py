"""`tarry.Limit`: one limit for several steps, which can change while workers run."""

from types import EllipsisType
from uuid import UUID

from msgspec import UNSET

from tarry.client.connection import Client, on_client
from tarry.errors import UsageError
from tarry.model import limits
from tarry.model.permits import Change, Claim, parse_terms
from tarry.runtime.limited import LimitSpec, as_text
from tarry.store.rules.limiting import SetLimit


class Limit(LimitSpec):
    """Steps with `limit=` this share it, across all workers. It is known by its name."""

    def __init__(self, name: str, concurrency: int | None = None, rate: str | None = None) -> None:
        if "/" in limits.check_name("limit's name", name) or not name.isprintable():
            raise UsageError(f"The limit {name!r} may hold neither '/' nor control characters.")
        super().__init__(name, parse_terms(concurrency, rate))

    def __repr__(self) -> str:
        return f"Limit({self.name!r})"

    async def set(
        self,
        *,
        concurrency: int | EllipsisType | None = ...,
        rate: str | EllipsisType | None = ...,
        per: str | int | UUID | None = None,
    ) -> None:
        """Changes the limit, or one value's, until `reset()`. None lifts that part of it."""
        await on_client(_change, self._claim(per), change_to(concurrency, rate))

    async def reset(self, *, per: str | int | UUID | None = None) -> None:
        """Undoes `set()`, for the limit or for one value."""
        await on_client(_change, self._claim(per), None)

    def _claim(self, per: object) -> Claim:
        return Claim(self.name, None if per is None else as_text("per", per), self.terms)


def change_to(concurrency: int | EllipsisType | None, rate: str | EllipsisType | None) -> Change:
    if concurrency is ... and rate is ...:
        raise UsageError("Give the limit a concurrency, a rate or both.")
    terms = parse_terms(None if concurrency is ... else concurrency, None if rate is ... else rate)
    return Change(
        UNSET if concurrency is ... else terms.concurrency, UNSET if rate is ... else terms.rate
    )


async def _change(client: Client, claim: Claim, change: Change | None) -> None:
    await client.store.call(SetLimit(claim, change))
