import re
import types
import typing
from pathlib import Path

import tarry
from tarry.model import events
from tarry.store.rules.calls import CallRequest

REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
PUBLIC = """
    ArgumentError
    BaseHook Client ContextError Duration EntityConflictError Event FatalError Health Hook
    HookConflictError HookDisposedError HookEvent HookNotFoundError HookResumeConflictError
    Limit LimitError NondeterminismError Outbox RemoteError ReplayDivergenceError ResumeMessage
    RetriesExhaustedError RetryableError
    Run RunCancelledError RunInfo RunNotFoundError Schedule ScheduleInfo ScheduleNotFoundError
    SerializationError Step StepInfo StoreError
    StreamInfo StreamReader StreamRewoundError SyncClient TarryError
    TypeValidationError UsageError Webhook WebhookRequest
    WebhookResponse Worker Workflow WorkflowInfo WorkflowRunFailedError WorkflowRunStatus
    WorkflowStreamHandle WorkflowStreamWriter
    WorkflowWritable Workflows connect connect_sync continue_as_new deliver get_hook_by_token
    get_run get_schedule get_step_metadata get_workflow_metadata get_writable heartbeat in_workflow
    is_replaying list_runs list_schedules logger now once outbox patched random
    read_stream register_serializable remove_attributes run_step schedule serializable
    set_attributes set_state set_webhook_url sleep start time_ns uuid4 webhook workflow_ref
"""


def test_the_public_names_are_these_and_no_others():
    assert sorted(tarry.__all__) == PUBLIC.split()
    visible = {
        name
        for name, value in vars(tarry).items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    }
    assert visible - {"TYPE_CHECKING", "import_module"} == set(tarry.__all__)


def test_the_reference_has_every_public_name_and_event_type():
    kinds = set(typing.get_args(events.AnyEvent)) - {events.CallMade}
    names = [*tarry.__all__, *tarry.testing.__all__, *tarry.web.__all__]
    names += [kind.__struct_config__.tag for kind in kinds]
    names += [call.logged_as for call in CallRequest.__subclasses__()]
    code = " ".join(re.findall(r"`([^`\n]+)`", REFERENCE))
    assert set(names) - set(re.findall(r"\w+", code)) == set()
