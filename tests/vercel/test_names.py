"""The public names of vercel-workflow 0.12, and the keywords that its calls take."""

import inspect
from functools import reduce
from pathlib import Path

import pytest

import tarry

KEYWORDS = {
    "BaseHook.resume": "token_or_hook",
    "BaseHook.wait": "token metadata",
    "Hook": "token hook_id run_id created_at metadata",
    "HookConflictError": "token conflicting_run_id",
    "HookDisposedError": "token",
    "HookNotFoundError": "token",
    "RemoteError": "message name",
    "RetryableError": "message retry_after",
    "Run": "run_id",
    "Run.readable": "type namespace start_index",
    "Run.readable_bytes": "namespace start_index",
    "Run.stream_info": "namespace",
    "Run.terminate": "reason",
    "StepInfo": "run_id step_id step_name attempt step_started_at",
    "WorkflowInfo": "run_id workflow_name started_at",
    "WorkflowRunFailedError": "run_id error error_code",
    "WorkflowWritable.with_type": "type",
    "WorkflowWritable.write": "value",
    "WorkflowWritable.write_from": "source",
    "Workflows": "namespace",
    "get_hook_by_token": "token",
    "get_run": "run_id type",
    "get_writable": "type namespace reentrant_ctx_on_err",
    "read_stream": "run_id name type start_index",
    "register_serializable": "cls class_id serialize deserialize",
    "remove_attributes": "allow_reserved_attributes",
    "serializable": "class_id",
    "set_attributes": "allow_reserved_attributes",
}
OTHERS = """
    EntityConflictError FatalError HookEvent SerializationError TypeValidationError
    WorkflowRunStatus WorkflowStreamHandle WorkflowStreamWriter get_step_metadata
    get_workflow_metadata now random sleep start time_ns
"""
HOSTING = """
    ENDPOINT_PATH HTTPHandler HTTPRequest HTTPResponse MANIFEST_PATH RunExpiredError SandboxPolicy
    StepNotRegisteredError ThrottleError TooEarlyError WorkflowFeatures WorkflowWorldError sandbox
"""


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_call_takes_the_same_keywords(name):
    parameters = inspect.signature(reduce(getattr, name.split("."), tarry)).parameters
    assert set(KEYWORDS[name].split()) <= set(parameters)


def test_every_name_is_there_or_the_docs_say_that_it_is_not():
    page = (Path(__file__).parents[2] / "docs" / "moving-from-vercel.md").read_text()
    assert set(OTHERS.split()) - set(tarry.__all__) == set()
    assert [name for name in HOSTING.split() if f"`{name}`" not in page] == []
