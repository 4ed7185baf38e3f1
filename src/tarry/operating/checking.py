"""Whether a deploy is safe for the runs that are under way. It runs no step and writes nothing."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Mapping

from msgspec import Struct

from tarry.client.checking import check_stored
from tarry.codec import decoding, narrowing, shapes
from tarry.errors import (
    FatalError,
    ReplayDivergenceError,
    RunNotFoundError,
    StoreError,
    TarryError,
)
from tarry.model.events import RunCreated
from tarry.model.holds import PYTHON, Build
from tarry.operating import hooks, timeline
from tarry.operating.finding import UNFINISHED
from tarry.runtime.specs import WorkflowSpec
from tarry.store import listing
from tarry.store.rows import RunRow, TokenRow
from tarry.store.store import Store


class Divergence(Struct):
    run_id: str
    workflow: str
    message: str


class Narrowed(Struct):
    """A payload class that refuses what waiting hooks were created to accept."""

    workflow: str
    payload: str
    problem: str
    hooks: int = 0


class Findings(Struct):
    checked: int
    diverged: list[Divergence]
    narrowed: list[Narrowed]
    undefined: Counter[str]  # unfinished runs, by the workflow that the code lacks
    nondeterministic: dict[str, str]  # why a workflow's new runs would fail


class Check:
    def __init__(self, store: Store, workflows: Mapping[str, WorkflowSpec]) -> None:
        self._store, self._workflows = store, workflows
        self._compared: dict[tuple[str, str, str], Narrowed | None] = {}
        problems = {each.name: each.find_nondeterminism() for each in workflows.values()}
        problems_found = {name: why for name, why in problems.items() if why}
        self.findings = Findings(0, [], [], Counter(), problems_found)

    async def each_run(self) -> AsyncIterator[int]:
        """Checks as it is iterated, and gives how many runs it has looked at."""
        findings = self.findings
        async for run in listing.runs(self._store, statuses=UNFINISHED):
            yield findings.checked + findings.undefined.total()
            if run.workflow not in self._workflows:
                findings.undefined[run.workflow] += 1
                continue
            try:
                await self._replay(run, self._workflows[run.workflow])
            except RunNotFoundError:  # ended and pruned meanwhile
                continue
            except StoreError:
                raise
            except TarryError as error:
                message = str(error)
                if isinstance(error, ReplayDivergenceError) and run.python not in (None, PYTHON):
                    message += f" {run.between_builds(Build('APP'))}"
                findings.diverged.append(Divergence(run.id, run.workflow, message))
            findings.checked += 1

    async def _replay(self, run: RunRow, workflow: WorkflowSpec) -> None:
        slip, payload_shapes = await check_stored(self._store, run, workflow)
        if slip is not None:
            raise FatalError(f"Run {run.id} would stall. {slip.outline} {slip.failure.message}")
        if not run.has_begun:  # its log has nothing to contradict, but it may not get to begin
            await self._check_arguments(run, workflow)
        if payload_shapes:
            rows = await self._store.rows(
                TokenRow, "live_tokens_of_run", run_id=run.id, limit=run.length
            )
            for token in rows:
                if (shape := payload_shapes.get(token.hook_id or "", token.shape)) != token.shape:
                    await self._compare(run.workflow, token, shape)

    async def _check_arguments(self, run: RunRow, workflow: WorkflowSpec) -> None:
        (created,) = await timeline.read(self._store, run, 0, 1)
        assert isinstance(created, RunCreated)
        try:
            workflow.signature.decode(created.arguments)
        except FatalError as error:
            raise FatalError(f"Run {run.id} can no longer begin: {error}") from None
        for name in workflow.signature.required():
            if name not in decoding.decode_for_display(created.arguments):
                raise FatalError(f"Run {run.id} was started without the argument {name!r}.")

    async def _compare(self, workflow: str, token: TokenRow, shape: str) -> None:
        key = workflow, token.shape, shape
        if key not in self._compared:
            self._compared[key] = None
            old, new = await hooks.schema_of(self._store, token), json.loads(shapes.SCHEMAS[shape])
            if old is not None and (problem := narrowing.first_problem(old, new)):
                self.findings.narrowed.append(Narrowed(workflow, new.get("title", "?"), problem))
                self._compared[key] = self.findings.narrowed[-1]
        if (narrowed := self._compared[key]) is not None:
            narrowed.hooks += 1
