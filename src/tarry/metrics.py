"""What a process counts and measures, for OpenTelemetry and for Prometheus alike."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from tarry import telemetry
from tarry.model import events
from tarry.model.clock import SECOND


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    about: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


Record = Callable[[float, tuple[str, ...]], None]  # a value, and its labels
Exporter = Callable[[Metric], Record]

_SECONDS = tuple(0.00025 * 2**power for power in range(24))
_SIZES = tuple(2**power for power in range(11))
_FLOW, _STEP, _LINE = ("workflow",), ("step",), ("queue", "limit")
_OUTCOMES = {"run_completed": "completed", "run_failed": "failed", "run_cancelled": "cancelled"}
exporters: list[Exporter] = []  # besides OpenTelemetry, for the stores that are opened later


def if_set_up() -> "Metrics | None":
    found = [*exporters, *([_to_open_telemetry] if telemetry.has_provider("metrics") else [])]
    return Metrics(found) if found else None


def _to_open_telemetry(metric: Metric) -> Record:
    from opentelemetry.metrics import get_meter

    options = {"explicit_bucket_boundaries_advisory": metric.buckets} if metric.buckets else {}
    create = getattr(get_meter("tarry"), f"create_{metric.kind}")
    made = create(metric.name, metric.unit, metric.about, **options)
    record = getattr(made, {"counter": "add", "gauge": "set", "histogram": "record"}[metric.kind])
    names = [f"tarry.{label}" for label in metric.labels]
    return lambda value, labels: record(value, dict(zip(names, labels, strict=True)))


class Metrics:
    def __init__(self, exporters: list[Exporter]) -> None:
        def make(name: str, *described: object) -> Callable[..., None]:
            metric = Metric(f"tarry.{name}", *described)  # type: ignore[arg-type]
            records = [export(metric) for export in exporters]

            def record(value: float, *labels: str) -> None:
                for each in records:
                    each(value, labels)

            return record

        self.runs = make("runs", "counter", "{run}", "Runs that ended", (*_FLOW, "outcome"))
        self.stalls = make("stalls", "counter", "{run}", "Runs that stalled", _FLOW)
        self.retries = make("retries", "counter", "{attempt}", "Attempts to be made again", _STEP)
        self.conflicts = make(
            "conflicts",
            "counter",
            "{conflict}",
            "Claims on a taken token, and fenced writes",
            ("kind",),
        )
        self.step_duration = make(
            "step.duration", "histogram", "s", "Attempts", (*_STEP, "outcome"), _SECONDS
        )
        self.wake_duration = make(
            "wake.duration", "histogram", "s", "From a message to its body", (), _SECONDS
        )
        self.commit_size = make(
            "commit.size", "histogram", "{request}", "Requests that shared a commit", (), _SIZES
        )
        self.stalled = make("stalled", "gauge", "{run}", "Runs that are stalled", _FLOW)
        self.backlog = make("backlog", "gauge", "{run}", "Runs due, with no worker", _FLOW)
        self.backlog_age = make("backlog.age", "gauge", "s", "Of the oldest due run", _FLOW)
        self.queued = make(
            "backlog.queued", "gauge", "{step}", "Work that waits for a slot or a limit", _LINE
        )
        self.queued_age = make("backlog.queued.age", "gauge", "s", "Of the oldest such work", _LINE)
        self.lines: set[tuple[str, str]] = set()  # that had work when last measured

    def expect(self, workflow: str) -> None:
        """A counter must have been seen at 0, or its first rise raises no alert."""
        self.stalls(0, workflow)
        for outcome in (*_OUTCOMES.values(), "terminated"):
            self.runs(0, workflow, outcome)

    def committed(
        self, requests: int, logged: Iterable[tuple[str, str, list[events.AnyEvent]]]
    ) -> None:
        self.commit_size(requests)
        for _, workflow, batch in logged:
            for event in batch:
                if isinstance(event, events.StepRetrying):
                    self.retries(1, event.name)
                elif isinstance(event, events.HookConflict):
                    self.conflicts(1, "token")
                elif outcome := _OUTCOMES.get(event.type):
                    is_terminated = getattr(event, "terminated", False)
                    self.runs(1, workflow, "terminated" if is_terminated else outcome)

    def attempt_ended(self, step: str, began: int, outcome: events.StepOutcome) -> None:
        how = "completed" if isinstance(outcome, events.StepCompleted) else "failed"
        self.step_duration(max(outcome.time - began, 0) / SECOND, step, how)
