"""OpenTelemetry traces and metrics. Spans come from live work and commits, never from replay."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

from tarry.model import events
from tarry.model.clock import SECOND
from tarry.model.commands import NewRun
from tarry.model.ids import short_hash


def if_set_up() -> "Telemetry | None":
    """None, at no cost, unless the application has installed a tracer or meter provider."""
    for module, getter in (("trace", "get_tracer_provider"), ("metrics", "get_meter_provider")):
        api = sys.modules.get(f"opentelemetry.{module}")
        if api is not None:
            provider = type(getattr(api, getter)()).__name__
            if "Proxy" not in provider and "NoOp" not in provider:
                return Telemetry()
    return None


class Telemetry:
    def __init__(self) -> None:
        from opentelemetry import metrics, trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api = trace
        self._tracer = trace.get_tracer("tarry")
        self._propagator = TraceContextTextMapPropagator()
        meter = metrics.get_meter("tarry")
        self.backlog = meter.create_gauge("tarry.backlog", "{run}", "Runs due, with no worker")
        self._wake = meter.create_histogram(
            "tarry.wake.duration",
            "s",
            "From accepting a message to the body seeing it",
            explicit_bucket_boundaries_advisory=[0.00025 * 2**power for power in range(20)],
        )
        self._commit_size = meter.create_histogram(
            "tarry.commit.size", "{request}", "Requests that shared a commit"
        )
        self._conflicts = meter.create_counter(
            "tarry.conflicts", "{conflict}", "Claims on a taken token, and writes that were fenced"
        )

    @contextmanager
    def starting(self, run: NewRun, context: Any = None) -> Iterator[None]:
        """The span that a run's trace hangs from."""
        attributes = {"tarry.run_id": run.run_id, "tarry.workflow": run.workflow}
        with self._span(f"start {run.workflow}", context, attributes):
            run.trace = self._current()
            yield

    @contextmanager
    def sending(self, token: str, context: Any = None) -> Iterator[str | None]:
        """Gives the span, as text for the payload to carry."""
        with self._span("resume", context, {"tarry.token_hash": short_hash(token)}):
            yield self._current()

    async def step(
        self, run_id: str, trace: str | None, name: str, step_id: str, attempt: int, work: Any
    ) -> Any:
        attributes = {"tarry.run_id": run_id, "tarry.step_id": step_id, "tarry.attempt": attempt}
        with self._span(f"step {name}", self.of_run(run_id, trace), attributes) as span:
            try:
                return await work
            except Exception as error:
                span.set_status(self._api.StatusCode.ERROR, type(error).__name__)
                failure = error
        raise failure  # from out here, as contextlib sets attributes on it, and it may be frozen

    def flushed(
        self, run_id: str, created: events.RunCreated, logged: Iterable[events.AnyEvent], now: int
    ) -> None:
        for event in logged:
            if isinstance(event, events.HookReceived):
                sender = self._api.get_current_span(self._extract(event.trace)).get_span_context()
                links = [self._api.Link(sender)] if sender.is_valid else []
                attributes = {"tarry.run_id": run_id, "tarry.hook_id": event.hook_id}
                context = self.of_run(run_id, created.trace)
                self._tracer.start_span(
                    event.type, context, attributes=attributes, links=links
                ).end()
            elif isinstance(event, events.RunEnded):
                span = self._tracer.start_span(
                    f"run {created.workflow}",
                    self.of_run(run_id, created.trace),
                    attributes={"tarry.run_id": run_id, "tarry.ending": event.type},
                    start_time=created.time * 1000,
                )
                if isinstance(event, events.RunFailed):
                    span.set_status(self._api.StatusCode.ERROR, event.failure.short_name)
                span.end(now * 1000)

    def woke(self, micros: int) -> None:
        self._wake.record(max(micros, 0) / SECOND)

    def committed(self, requests: int, logged: Iterable[events.AnyEvent]) -> None:
        self._commit_size.record(requests)
        if conflicts := sum(isinstance(event, events.HookConflict) for event in logged):
            self._conflicts.add(conflicts, {"tarry.kind": "token"})

    def fenced(self) -> None:
        self._conflicts.add(1, {"tarry.kind": "fence"})

    @contextmanager
    def _span(self, name: str, context: Any, attributes: dict[str, Any]) -> Iterator[Any]:
        # An exception's text may quote a payload or a token, so only its class is exported.
        with self._tracer.start_as_current_span(
            name,
            context,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                span.set_status(self._api.StatusCode.ERROR, type(error).__name__)
                raise

    def _current(self) -> str | None:
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier)
        return carrier.get("traceparent")

    def _extract(self, trace: str | None) -> Any:
        return self._propagator.extract({"traceparent": trace or ""})

    def of_run(self, run_id: str, trace: str | None) -> Any:
        """The context for spans that belong to a run."""
        if trace is None:  # its starter did not trace; its spans still share one trace
            digest = blake2b(run_id.encode(), digest_size=24).hexdigest()
            trace = f"00-{digest[:32]}-{digest[32:]}-01"
        return self._extract(trace)
