"""How many may begin under a limit. The names of the fields are the stored format."""

from msgspec import UNSET, Struct, UnsetType

from tarry.errors import UsageError
from tarry.model import durations
from tarry.model.clock import SECOND
from tarry.model.durations import Rate

_SLICES_OF_A_PERIOD = 100
_NO_LIMIT = 2**62
# For so long, work that has been admitted and has found no slot keeps another route's work back.
_GRACE = SECOND // 4


class Terms(Struct, frozen=True, gc=False):
    concurrency: int | None = None
    rate: Rate | None = None


class Change(Struct, frozen=True, gc=False):
    """Terms that were set at run time, which go before those in the code."""

    concurrency: int | UnsetType | None = UNSET
    rate: Rate | UnsetType | None = UNSET

    def of(self, terms: Terms) -> Terms:
        return Terms(
            terms.concurrency if self.concurrency is UNSET else self.concurrency,
            terms.rate if self.rate is UNSET else self.rate,
        )

    def after(self, earlier: "Change | None") -> "Change":
        earlier = earlier or self
        return Change(
            earlier.concurrency if self.concurrency is UNSET else self.concurrency,
            earlier.rate if self.rate is UNSET else self.rate,
        )


def parse_terms(concurrency: int | None, rate: str | None) -> Terms:
    if concurrency is not None and (type(concurrency) is not int or not 0 < concurrency < 2**31):
        raise UsageError(f"concurrency must be a whole number from 1, not {concurrency!r:.80}.")
    return Terms(concurrency, None if rate is None else durations.parse_rate(rate))


class Claim(Struct, frozen=True, gc=False):
    """The limit that a call or a run is under."""

    name: str
    per: str | None
    terms: Terms  # for a store that has yet to hear of it


class Share(Struct, array_like=True, gc=False):
    """The work of one route."""

    waiting: int = 0
    admitted: int = 0  # it now waits for a slot
    admitted_at: int = 0


class Usage(Struct, omit_defaults=True):
    """One value's use of a limit.

    Only `free` keeps the limit, as work begins. Admission keeps all but the next few out of the
    workers' lines, so that no worker has to look past work that may not begin.
    """

    running: int = 0
    shares: dict[str, Share] = {}
    # Recent starts, as (time, count). Times are rounded up, which bounds the list and errs safely.
    grants: list[tuple[int, int]] = []
    change: Change | None = None

    def bring_up_to(self, now: int, rate: Rate | None) -> None:
        """What a clock that was ahead has stamped counts from now."""
        for share in self.shares.values():
            share.admitted_at = min(share.admitted_at, now)
        if rate is None:
            self.grants = []
        elif self.grants:
            latest, since = _rounded_up(now, rate), now - rate.period
            self.grants = [(min(at, latest), count) for at, count in self.grants if at > since]

    def free(self, terms: Terms) -> int:
        free = _NO_LIMIT if terms.concurrency is None else terms.concurrency - self.running
        if terms.rate is not None:
            return min(free, terms.rate.starts - sum([count for _, count in self.grants]))
        return free

    def room_for(self, route: str, terms: Terms, now: int) -> int:
        shares = self.shares.items()
        ahead = (s.admitted for key, s in shares if key == route or now < s.admitted_at + _GRACE)
        return self.free(terms) - sum(ahead)

    def begin(self, terms: Terms, now: int) -> None:
        self.running += 1
        if terms.rate is not None:
            when, count = _rounded_up(now, terms.rate), 1
            if self.grants and self.grants[-1][0] == when:
                count += self.grants.pop()[1]
            self.grants.append((when, count))

    def next_look(self, terms: Terms, now: int) -> int | None:
        """When there may be work to admit, or else nothing left to remember."""
        waiting = [route for route, share in self.shares.items() if share.waiting]
        period = terms.rate.period if terms.rate else 0
        if not waiting:
            is_idle = not (self.running or self.shares)
            return self.grants[-1][0] + period if is_idle and self.grants else None
        if any(self.room_for(route, terms, now) > 0 for route in waiting):
            return now
        times = [self.grants[0][0] + period] if self.grants else []
        if len(self.shares) > 1:
            times += [each.admitted_at + _GRACE for each in self.shares.values() if each.admitted]
        return min((each for each in times if each > now), default=None)


def _rounded_up(now: int, rate: Rate) -> int:
    width = max(rate.period // _SLICES_OF_A_PERIOD, 1)
    return (now // width + 1) * width
