"""How the deaths of workers are laid on the step or the body that causes them.

A dead worker cannot say what killed it, so all that it was running is suspect. What is cut off
again and again runs in smaller and smaller company, until the culprit has died alone several times.
The names of the fields are the stored format.
"""

from msgspec import Struct

from tarry.model.clock import SECOND

BODY_IS_SUSPECT_AT = 2
BODY_IS_GUILTY_AT = 10
STEP_IS_SUSPECT_AT = 3
STEP_IS_ALONE_AT = 10
STEP_IS_GUILTY_AT = 13
_COMPANY = (256, 64, 16, 4, 1)
_LEAST_SPAN = SECOND // 2


class Deaths(Struct, frozen=True, omit_defaults=True):
    """Of a run's workers."""

    count: int = 0  # in a row, with its body not known to be harmless
    last_by: int = 0  # the last worker was dead by then
    cleared_upto: int = 0  # attempts that began by then have outlived their probation

    def one_more(self, by: int) -> "Deaths":
        """A suspect's count rises as its trial begins, and not for having waited for one."""
        return Deaths(self.count + (self.count < BODY_IS_SUSPECT_AT), by, self.cleared_upto)


NO_DEATHS = Deaths()


class CutOffs(Struct, frozen=True, array_like=True, gc=False):
    """Of one call of a step, in a row."""

    count: int = 0
    # The longest that an attempt lasted, but for the first, whose time says little.
    longest: int = 0

    def one_more(self, began: int, deaths: Deaths, now: int) -> "CutOffs":
        if self.count == 0 or began <= deaths.cleared_upto:
            return CutOffs(1)
        lasted = (deaths.last_by if deaths.last_by > began else now) - began
        return CutOffs(self.count + 1, max(self.longest, lasted))

    @property
    def company(self) -> int:
        """How many suspects may run at once with this one among them."""
        return _COMPANY[min(self.count - STEP_IS_SUSPECT_AT, len(_COMPANY) - 1)]

    @property
    def span(self) -> float:
        """Seconds in which the step would kill a worker, if it is the culprit."""
        return max(self.longest, _LEAST_SPAN) / SECOND

    @property
    def probation(self) -> float:
        """Seconds, after which an attempt that is still running is probably not the culprit."""
        return 3 * self.span


NO_CUT_OFFS = CutOffs()
