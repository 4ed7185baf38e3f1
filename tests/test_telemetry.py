import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
from opentelemetry import baggage, context, metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import tarry
from tests.support.waiting import result, until


@dataclass
class Go(tarry.BaseHook):
    secret: str


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


@pytest.fixture
def measured(monkeypatch):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    monkeypatch.setattr(metrics, "get_meter", provider.get_meter)
    seen = {}

    def read():
        data = reader.get_metrics_data()
        for scope in data.resource_metrics[0].scope_metrics if data else ():
            seen.update({metric.name: metric.data.data_points for metric in scope.metrics})
        return seen

    return read


async def test_one_trace_spans_steps_and_children_and_links_to_the_resume(wf, worker, spans):
    @wf.step(backoff=0)
    async def work(text: str) -> str:
        if tarry.get_step_metadata().attempt == 1 and text == "hush":
            raise ValueError(text)
        with trace.get_tracer("app").start_as_current_span("inner"):
            return text

    @wf.workflow
    async def child() -> str:
        return await work("child")

    @wf.workflow
    async def parent() -> str:
        await (await tarry.start(child)).return_value()
        return await work((await Go.wait("private-token")).secret)

    async with worker():
        run = await tarry.start(parent)
        await Go("hush").resume("private-token", wait=20)
        assert await result(run) == "hush"

    (resume,) = [span for span in spans() if span.name == "resume"]
    rest = [span for span in spans() if span is not resume]
    assert Counter(span.name for span in rest) == {
        **dict.fromkeys(["start parent", "start child", "run parent", "run child"], 1),
        "step work": 3,
        "inner": 2,
        "hook_received": 1,
    }
    assert len({span.context.trace_id for span in rest}) == 1
    (received,) = [span for span in rest if span.name == "hook_received"]
    assert [link.context.span_id for link in received.links] == [resume.context.span_id]
    assert [span.status.description for span in rest if not span.status.is_ok] == ["ValueError"]
    exported = "".join(span.to_json() for span in spans())
    assert "hush" not in exported and "private-token" not in exported


async def test_metrics_cover_backlog_wakes_commits_and_conflicts(wf, worker, measured):
    @wf.workflow
    async def flow() -> bool:
        hook = Go.wait("token")
        lost = await Go.wait("token").get_conflict()
        await hook
        return lost is not None

    async with worker():
        run = await tarry.start(flow)
        await Go("").resume("token", wait=20)
        assert await result(run)
        await until(lambda: "tarry.backlog" in measured())

    assert [point.count for point in measured()["tarry.wake.duration"]] == [1]
    assert [point.value for point in measured()["tarry.conflicts"]] == [1]
    assert measured()["tarry.commit.size"][0].count >= 3
    assert measured()["tarry.backlog"][0].attributes == {"tarry.workflow": "flow"}


def test_opentelemetry_is_not_even_imported_unless_it_is_set_up(tmp_path):
    program = """
import asyncio, sys, tarry
async def main():
    async with tarry.Worker(tarry.Workflows()) as worker:
        assert worker.store.telemetry is None
asyncio.run(main())
assert "opentelemetry" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


@dataclass(frozen=True)
class Declined(tarry.FatalError):
    code: int


async def test_a_frozen_exception_passes_through_a_steps_span(wf, worker, spans):
    @wf.step
    async def charge() -> None:
        raise Declined(402)

    @wf.workflow
    async def flow() -> None:
        await charge()

    async with worker():
        with pytest.raises(tarry.WorkflowRunFailedError) as failed:
            await result(await tarry.start(flow))
    assert failed.value.error == Declined(402)


@pytest.mark.parametrize("ratio", [0, 0.5, 1])
async def test_runs_that_began_untraced_obey_the_sampler_whole(
    wf, sqlite_store, monkeypatch, ratio
):
    @wf.step
    async def work() -> None: ...

    @wf.workflow
    async def flow() -> None:
        await work()

    async with tarry.connect(sqlite_store):
        runs = [await tarry.start(flow) for _ in range(60)]
    sampler = sampling.ParentBased(sampling.TraceIdRatioBased(ratio))
    exporter, provider = InMemorySpanExporter(), TracerProvider(sampler)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    async with tarry.Worker(wf, sqlite_store):
        for run in runs:
            await result(run)
    traces = Counter(span.context.trace_id for span in exporter.get_finished_spans())
    assert set(traces.values()) <= {2}
    assert len(traces) == 60 * ratio if ratio != 0.5 else 8 < len(traces) < 52


@pytest.mark.parametrize("is_sampled", [True, False])
async def test_tracestate_and_baggage_reach_steps_and_children(wf, worker, spans, is_sampled):
    @wf.step(concurrency=2)
    async def look() -> list:
        state = trace.get_current_span().get_span_context().trace_state
        return [baggage.get_baggage("tenant"), state.get("vendor")]

    @wf.workflow
    async def flow(depth: int) -> list:
        if depth:
            return await (await tarry.start(flow, depth - 1)).return_value()
        return await look()

    state = trace.TraceState([("vendor", "v1")])
    caller = trace.SpanContext(7, 8, True, trace.TraceFlags(is_sampled), state)
    within = trace.set_span_in_context(trace.NonRecordingSpan(caller))
    async with worker():
        token = context.attach(baggage.set_baggage("tenant", "a b,\nc", within))
        run = await tarry.start(flow, 1)
        context.detach(token)
        assert await result(run) == ["a b,\nc", "v1"]
    assert {span.context.trace_state["vendor"] for span in spans()} == (
        {"v1"} if is_sampled else set()
    )
