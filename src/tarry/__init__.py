"""Durable workflows for Python, built around hooks."""

from importlib import import_module
from typing import TYPE_CHECKING

from tarry.client.blocking import SyncClient, connect_sync
from tarry.client.connection import Client, connect
from tarry.client.hooks import BaseHook, HookEvent
from tarry.client.http import WebhookRequest, WebhookResponse
from tarry.client.info import RunInfo
from tarry.client.limiting import Limit
from tarry.client.listing import list_runs
from tarry.client.messages import ResumeMessage
from tarry.client.once import once
from tarry.client.outbox import Outbox, outbox
from tarry.client.runs import (
    Run,
    get_run,
    remove_attributes,
    set_attributes,
    start,
)
from tarry.client.schedules import Schedule, ScheduleInfo, get_schedule, list_schedules, schedule
from tarry.client.sending import Hook, deliver, get_hook_by_token
from tarry.client.stream_reading import StreamInfo, StreamReader, read_stream
from tarry.client.streams import (
    WorkflowStreamHandle,
    WorkflowStreamWriter,
    WorkflowWritable,
    get_writable,
)
from tarry.client.webhook import Webhook, set_webhook_url, webhook
from tarry.client.worker import Health, Worker
from tarry.codec.custom import register_serializable, serializable
from tarry.errors import (
    ArgumentError,
    ContextError,
    EntityConflictError,
    FatalError,
    HookConflictError,
    HookDisposedError,
    HookNotFoundError,
    HookResumeConflictError,
    LimitError,
    NondeterminismError,
    RemoteError,
    ReplayDivergenceError,
    RetriesExhaustedError,
    RetryableError,
    RunCancelledError,
    RunNotFoundError,
    ScheduleNotFoundError,
    SerializationError,
    StoreError,
    StreamRewoundError,
    TarryError,
    TypeValidationError,
    UsageError,
    WorkflowRunFailedError,
)
from tarry.model.durations import Duration
from tarry.model.events import Event
from tarry.model.events import RunStatus as WorkflowRunStatus
from tarry.runtime.api import (
    continue_as_new,
    get_step_metadata,
    get_workflow_metadata,
    heartbeat,
    in_workflow,
    is_replaying,
    logger,
    now,
    patched,
    random,
    set_state,
    sleep,
    time_ns,
    uuid4,
)
from tarry.runtime.closures import run_step
from tarry.runtime.current import StepInfo, WorkflowInfo
from tarry.runtime.definitions import Step, Workflow, Workflows
from tarry.runtime.references import workflow_ref

__all__ = [
    "ArgumentError",
    "BaseHook",
    "Client",
    "ContextError",
    "Duration",
    "EntityConflictError",
    "Event",
    "FatalError",
    "Health",
    "Hook",
    "HookConflictError",
    "HookDisposedError",
    "HookEvent",
    "HookNotFoundError",
    "HookResumeConflictError",
    "Limit",
    "LimitError",
    "NondeterminismError",
    "Outbox",
    "RemoteError",
    "ReplayDivergenceError",
    "ResumeMessage",
    "RetriesExhaustedError",
    "RetryableError",
    "Run",
    "RunCancelledError",
    "RunInfo",
    "RunNotFoundError",
    "Schedule",
    "ScheduleInfo",
    "ScheduleNotFoundError",
    "SerializationError",
    "Step",
    "StepInfo",
    "StoreError",
    "StreamInfo",
    "StreamReader",
    "StreamRewoundError",
    "SyncClient",
    "TarryError",
    "TypeValidationError",
    "UsageError",
    "Webhook",
    "WebhookRequest",
    "WebhookResponse",
    "Worker",
    "Workflow",
    "WorkflowInfo",
    "WorkflowRunFailedError",
    "WorkflowRunStatus",
    "WorkflowStreamHandle",
    "WorkflowStreamWriter",
    "WorkflowWritable",
    "Workflows",
    "connect",
    "connect_sync",
    "continue_as_new",
    "deliver",
    "get_hook_by_token",
    "get_run",
    "get_schedule",
    "get_step_metadata",
    "get_workflow_metadata",
    "get_writable",
    "heartbeat",
    "in_workflow",
    "is_replaying",
    "list_runs",
    "list_schedules",
    "logger",
    "now",
    "once",
    "outbox",
    "patched",
    "random",
    "read_stream",
    "register_serializable",
    "remove_attributes",
    "run_step",
    "schedule",
    "serializable",
    "set_attributes",
    "set_state",
    "set_webhook_url",
    "sleep",
    "start",
    "time_ns",
    "uuid4",
    "webhook",
    "workflow_ref",
]

if TYPE_CHECKING:
    from tarry import testing as testing
    from tarry import web as web
else:

    def __getattr__(name: str) -> object:
        if name in ("testing", "web"):
            return import_module(f"tarry.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
