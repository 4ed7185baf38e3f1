"""A test's function in a workflow's place."""

import inspect
from collections.abc import Callable
from typing import Any

from tarry.codec.signature import Signature
from tarry.runtime.definitions import Workflow


def for_workflow(workflow: Workflow[..., Any], fake: Callable[..., Any]) -> Workflow[..., Any]:
    async def body(*args: Any, **kwargs: Any) -> Any:
        if not workflow.is_by_name:  # so that the fake may name its parameters as it likes
            bound = inspect.signature(workflow.function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        return await value if inspect.isawaitable(value := fake(*args, **kwargs)) else value

    stand_in = workflow.with_function(body)
    if workflow.is_by_name:
        stand_in.signature = Signature.of(fake, workflow.name, {})
    return stand_in
