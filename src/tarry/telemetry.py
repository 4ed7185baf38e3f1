"""OpenTelemetry traces. Spans come from live work and commits, never from replay."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, Literal

from tarry.model import events
from tarry.model.commands import NewRun
from tarry.model.ids import short_hash

_CARRIED = (
    "traceparent",
    "tracestate",
    "baggage",
)  # a line each, in a run's or a payload's `trace`


def has_provider(kind: Literal["trace", "metrics"]) -> bool:
    """False, at no cost, unless the application has installed one."""
    api = sys.modules.get(f"opentelemetry.{kind}")
    getter = "get_tracer_provider" if kind == "trace" else "get_meter_provider"
    provider = "NoOp" if api is None else type(getattr(api, getter)()).__name__
    return "Proxy" not in provider and "NoOp" not in provider


def if_set_up() -> "Telemetry | None":
    return Telemetry() if has_provider("trace") else None


class Telemetry:
    def __init__(self) -> None:
        from opentelemetry import context, trace
        from opentelemetry.baggage.propagation import W3CBaggagePropagator
        from opentelemetry.propagators.composite import CompositePropagator
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api, self._contexts = trace, context
        self._tracer = trace.get_tracer("tarry")
        self._sampler = getattr(trace.get_tracer_provider(), "sampler", None)
        self._propagator = CompositePropagator(
            [TraceContextTextMapPropagator(), W3CBaggagePropagator()]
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

    @contextmanager
    def _span(self, name: str, context: Any, attributes: dict[str, Any]) -> Iterator[Any]:
        # An exception's text may quote a payload or a token, so only its class is exported.
        attached = self._contexts.attach(context or self._contexts.get_current())
        try:
            with self._tracer.start_as_current_span(
                name, attributes=attributes, record_exception=False, set_status_on_exception=False
            ) as span:
                try:
                    yield span
                except Exception as error:
                    span.set_status(self._api.StatusCode.ERROR, type(error).__name__)
                    raise
        finally:
            self._contexts.detach(attached)

    def _current(self) -> str | None:
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier)
        return "\n".join(carrier.get(name, "") for name in _CARRIED).rstrip() or None

    def _extract(self, trace: str | None) -> Any:
        carrier = dict(zip(_CARRIED, (trace or "").split("\n"), strict=False))
        return self._propagator.extract(carrier, self._contexts.Context())

    def of_run(self, run_id: str, trace: str | None) -> Any:
        """The context for spans that belong to a run."""
        if trace is None:  # its starter did not trace; its spans still share one trace
            digest = blake2b(run_id.encode(), digest_size=24).hexdigest()
            trace = f"00-{digest[:32]}-{digest[32:]}-0{self._samples(int(digest[:32], 16)):d}"
        return self._extract(trace)

    def _samples(self, trace_id: int) -> bool:
        """What the sampler would say to that trace's first span."""
        if self._sampler is None:
            return True
        verdict = self._sampler.should_sample(self._contexts.Context(), trace_id, "run")
        return bool(verdict.decision.is_sampled())
