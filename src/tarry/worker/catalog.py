"""A worker's code, by the names that the store has for it."""

from collections.abc import Collection, Iterator
from typing import Any

from tarry.errors import UsageError
from tarry.model import lines
from tarry.model.lines import DEFAULT_QUEUE, Route
from tarry.model.permits import Terms
from tarry.runtime.definitions import Workflow, Workflows, by_name
from tarry.runtime.specs import StepSpec, WorkflowSpec
from tarry.store.rows import Declared, Duties, WorkRow


class Catalog:
    """Its steps are those that the sets had when they were given, so none is a body's closure."""

    def __init__(self, apps: list[Workflows], queues: Collection[str] | None) -> None:
        self._queues = queues  # None for all of them
        self.workflows: dict[str, Workflow[..., Any]] = {}  # those that it runs
        self.limits: dict[str, Declared] = {}  # also one with no terms for all that has no limit
        self.edition = 0  # rises with each change
        self.manners: set[str] = set()  # in which its own bodies have queued steps
        self._steps: dict[str, StepSpec] = {}
        self._steps_beside: dict[str, dict[str, StepSpec]] = {}  # each workflow
        self._routed: dict[str, dict[str, StepSpec]] = {}  # by queue
        self._limited: dict[str, StepSpec | WorkflowSpec] = {}
        self.add(apps)

    def serves(self, queue: str) -> bool:
        return self._queues is None or queue in self._queues

    def add(self, apps: list[Workflows]) -> None:
        """All of the sets, old and new."""
        workflows = by_name(apps)
        self.workflows.update(workflows if self.serves(DEFAULT_QUEUE) else {})
        self._limited, self._routed = {}, {}
        for app in apps:
            own: dict[str, StepSpec] = {n: s for s in app.steps.values() for n in s.full_names}
            names = [name for workflow in app.workflows.values() for name in workflow.names]
            self._steps.update(own)
            self._steps_beside.update(dict.fromkeys(names, own))
            bearers: list[StepSpec | WorkflowSpec] = [*app.steps.values(), *app.workflows.values()]
            for each in bearers:
                self._add_limit(each, [] if app.namespace else names)
            for name, step in own.items():
                if step.queue != DEFAULT_QUEUE:
                    self._add_to_queue(name, step)
        self.edition += 1

    def _add_to_queue(self, name: str, step: StepSpec) -> None:
        if self._routed.setdefault(step.queue, {}).setdefault(name, step) is not step:
            raise UsageError(f"Two steps in the queue {step.queue} are named {name}. Rename one.")

    def _add_limit(self, bearer: StepSpec | WorkflowSpec, workflows: list[str]) -> None:
        if bearer.limit_name not in self._limited:
            self.limits[bearer.limit_name] = Declared(Terms(), workflows)
        if (limit := bearer.limit) is not None:
            other = self._limited.setdefault(limit.name, bearer)
            is_own = limit.name == bearer.limit_name
            if other is not bearer and is_own:
                raise UsageError(
                    f"Two steps named {bearer.name} have limits, and would share them. Give one a "
                    "name= or a namespace. To share a limit, give both one tarry.Limit."
                )
            if other.limit is not None and other.limit.terms != limit.terms:
                raise UsageError(f"Two limits are named {limit.name!r}, and they differ.")
            self.limits[limit.name] = Declared(limit.terms, workflows if is_own else [])

    def note_limit(self, step: StepSpec) -> None:
        """Of a step from outside the sets, or one that has been defined anew."""
        assert step.limit is not None
        known = self._limited.get(step.limit.name)
        if known is not step:
            if known is not None and known.source == step.source:
                del self._limited[step.limit.name]
            earlier = self.limits.get(step.limit.name)
            self._add_limit(step, earlier.workflows if earlier else [])
            self.edition += earlier != self.limits[step.limit.name]

    def step_for(self, route: Route, name: str) -> StepSpec | None:
        if route.queue != DEFAULT_QUEUE:
            return self._routed.get(route.queue, {}).get(name)
        return self._steps_beside.get(route.target, {}).get(name) or self._steps.get(name)

    def is_outdated(self, row: WorkRow, workflow: str) -> bool:
        """Whether this code has the step or the workflow, and would queue it in another manner."""
        known: StepSpec | WorkflowSpec | None = self.workflows.get(workflow)
        if row.name:
            name, beside = row.call().step, self._steps_beside.get(workflow, {})
            known = beside.get(name) or self._steps.get(name)
        if known is None or row.manner in self.manners:
            return False
        return known.manner_in(workflow) != row.manner

    def queues(self) -> dict[str, list[str]]:
        """The steps that it takes from each but the default."""
        listed = self._routed if self._queues is None else self._queues
        return {each: [*self._routed.get(each, ())] for each in listed if each != DEFAULT_QUEUE}

    def duties(self) -> Duties:
        crons = [name for name, workflow in self.workflows.items() if workflow.timing]
        return Duties(crons, self.queues())

    def routes(self, worker: str) -> Iterator[Route]:
        yield from lines.routes(DEFAULT_QUEUE, self.workflows)
        yield from lines.routes(lines.BOUND, [worker])
        for queue, steps in self.queues().items():
            yield from lines.routes(queue, steps)
