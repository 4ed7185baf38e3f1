"""A worker's `/healthz` and `/metrics`."""

from contextlib import suppress

import anyio
import prometheus_client
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from tarry import metrics
from tarry.client.worker import Worker
from tarry.errors import StoreError
from tarry.worker.jobs import backlog

_MEASURING_SECONDS = 2


def app(worker: Worker) -> Router:
    """Call it before the worker opens, so that its metrics are kept."""
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    def export(metric: metrics.Metric) -> metrics.Record:
        options = {"buckets": metric.buckets} if metric.buckets else {}
        made = getattr(prometheus_client, metric.kind.capitalize())(
            metric.name.replace(".", "_"),
            metric.about,
            metric.labels,
            unit="seconds" if metric.unit == "s" else "",
            registry=registry,
            **options,
        )
        verb = {"counter": "inc", "gauge": "set", "histogram": "observe"}[metric.kind]
        return lambda value, labels: getattr(made.labels(*labels) if labels else made, verb)(value)

    async def health(request: Request) -> Response:
        state = _state(worker)
        return JSONResponse({"state": state}, 200 if state == "live" else 503)

    async def scrape(request: Request) -> Response:
        if (supervisor := worker.supervisor) and (store := worker.store).metrics:
            with suppress(StoreError), anyio.move_on_after(_MEASURING_SECONDS):
                await backlog.measure(store, store.metrics, supervisor.workflows)
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    metrics.exporters.append(export)
    return Router([Route("/healthz", health), Route("/metrics", scrape)])


def _state(worker: Worker) -> str:
    """From what the process knows, so that the answer never waits for the store."""
    if worker.supervisor is None or not (lease := worker.supervisor.lease).arrival:
        return "starting"
    if lease.is_draining:
        return "draining"
    return "live" if lease.is_held_since(lease.term) else "without a lease"
