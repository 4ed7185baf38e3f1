"""A run that its body may not move on, as it is paused, or as this worker's code cannot."""

from msgspec.structs import replace

from tarry import logs
from tarry.actors.run import ports
from tarry.codec import failures
from tarry.errors import ReplayDivergenceError, RunNotFoundError, SerializationError
from tarry.model import events, holds
from tarry.model.holds import Build, Stall
from tarry.runtime.machine import Output
from tarry.runtime.slips import Slip
from tarry.store import reading
from tarry.store.custody import Fence, Stale
from tarry.store.rows import RunRow
from tarry.store.rules.holding import Held, Hold, Refusal
from tarry.store.store import Store

# What says that this code cannot go on with a run. Its log may also lack a part.
REFUSALS = (ReplayDivergenceError, Slip, SerializationError, RunNotFoundError)


def stalls_for(slip: Slip, run: RunRow, terms: ports.Terms) -> bool:
    """A build's mistake in its own run is an ordinary failure: no rollback would mend that."""
    is_anothers = run.has_begun and run.first_build != terms.build.name
    return terms.stall_limit > 0 and (is_anothers or not slip.has_begun)


async def check_misfits(store: Store, run_id: str, output: Output) -> None:
    """Raises ReplayDivergenceError for a payload that only a changed class refuses."""
    registered: dict[str, str | None] = {}
    for misfit in output.misfits:
        if (hook_id := misfit.hook_id) not in registered:
            registered[hook_id] = await reading.registered_schema(
                store, misfit.event.token, hook_id
            )
        misfit.check(run_id, registered[hook_id])


def _stall(error: Exception, run: RunRow, build: Build) -> Stall:
    if isinstance(error, Slip):
        return Stall(
            build, error.failure, "USER_ERROR", error.outline, is_in_arguments=not error.has_begun
        )
    cause, seq = "Its log cannot be read.", None
    if isinstance(error, ReplayDivergenceError):
        cause, seq = error.outline, error.seq
        error.args = (f"{error} {run.between_builds(build)}",)
    failure = failures.capture(error.with_traceback(None))
    return Stall(build, failure, "REPLAY_DIVERGENCE", cause, seq)


class Holding:
    """Sees the run's steps out, with no body, and then lets the run go."""

    def __init__(
        self,
        store: Store,
        steps: ports.Steps,
        terms: ports.Terms,
        run: RunRow,
        fence: Fence,
        refusal: Exception | None,
    ) -> None:
        self._store, self._steps, self._terms, self.fence = store, steps, terms, fence
        if fence.length != run.length:  # this worker has advanced it since it took it
            build = terms.build
            run = replace(run, length=fence.length, last_build=build.name, python=build.python)
        self._run = run
        self._stall = None if refusal is None else _stall(refusal, run, terms.build)
        self._knows_its_steps = False

    async def write(self) -> Held | Stale:
        steps = self._steps
        if not self._knows_its_steps:
            steps.keep_only(await self._running_by_the_log() if steps.has_attempts else {})
            self._knows_its_steps = True
        refusal = None if self._stall is None else await self._refusal(self._stall)
        outcomes = [*steps.outcomes]
        held = await self._store.call(Hold(self.fence, outcomes, steps.are_running, refusal))
        if isinstance(held, Held):
            steps.committed(len(outcomes))
            self.fence = held.fence or self.fence
            self._report(held)
        return held

    async def _running_by_the_log(self) -> dict[int, int]:
        """The answer to a write may have been lost, and no machine can tell what it recorded."""
        running: dict[int, int] = {}
        try:
            async for page in reading.log(self._store, self._run):
                events.running_steps(page, running)
        except (SerializationError, RunNotFoundError):
            return {}
        return running

    async def _refusal(self, stall: Stall) -> Refusal:
        workers = await self._terms.workers()
        able = [row.id for row in workers if self._run.workflow in row.workflow_names()]
        last_arrival = max((row.arrival for row in workers), default=0)
        return Refusal(stall, self._terms.stall_limit, able, last_arrival)

    def _report(self, held: Held) -> None:
        run = self._run
        if held.was_handed_over and self._stall is not None:
            logs.warn("run_handed_over", run_id=run.id, cause=self._stall.cause)
        elif held.stall is not None:
            if self._store.metrics is not None:
                self._store.metrics.stalls(1, run.workflow)
            logs.get_logger().error(
                "run_stalled",
                run_id=run.id,
                workflow=run.workflow,
                cause=held.stall.cause,
                builds=run.between_builds(held.stall.build),
                advice=holds.advice(run.id, held.stall),
            )
