"""A payload that its hook's class refuses: the sender's mistake, or else a deploy's."""

from msgspec import Struct

from tarry.codec import fitting, shapes
from tarry.errors import ReplayDivergenceError, TarryError
from tarry.model.events import HookReceived
from tarry.runtime.divergence import Mismatch, diverged


class Misfit(Struct):
    """It is skipped, unless the class that the hook was created with would have taken it."""

    event: HookReceived
    hook_id: str
    shape: str  # of today's class
    site: str
    refusal: TarryError

    def check(self, run_id: str, registered: str | None) -> None:
        """Raises ReplayDivergenceError if the hook's registered schema differs over it."""
        today = shapes.SCHEMAS[self.shape]
        if registered in (None, today):
            return
        if fitting.is_newly_refused(self.event.payload, registered, today):
            raise self._divergence(run_id)

    def _divergence(self, run_id: str) -> ReplayDivergenceError:
        code_does = "has a payload class that, unlike the hook's first, rejects it"
        mismatch = Mismatch(code_does, because=self.refusal)
        error = diverged(run_id, self.event, mismatch, f"at {self.site}")
        error.seq = None  # no rewind takes a payload back
        return error
