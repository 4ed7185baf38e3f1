"""Steps that are made where they are called."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from typing import Any, TypeVar, overload

from tarry.codec.signature import Signature, result_annotation
from tarry.codec.typed import codec_for
from tarry.errors import UsageError
from tarry.model.lines import DEFAULT_QUEUE
from tarry.runtime import binding
from tarry.runtime.current import body_or_none
from tarry.runtime.definitions import (
    Step,
    check_aliases,
    check_name,
    check_step_options,
    with_defaults,
)
from tarry.runtime.specs import WorkflowSpec

T = TypeVar("T")
_NO_PARAMETERS = inspect.Signature()


@overload
def run_step(
    name: str, function: Callable[[], Any], *, type: type[T], **options: Any
) -> Coroutine[Any, Any, T]: ...
@overload
def run_step(
    name: str, function: Callable[[], Awaitable[T]], *, type: Any = None, **options: Any
) -> Coroutine[Any, Any, T]: ...
@overload
def run_step(
    name: str, function: Callable[[], T], *, type: Any = None, **options: Any
) -> Coroutine[Any, Any, T]: ...
def run_step(
    name: str, function: Callable[[], Any], *, type: Any = None, **options: Any
) -> Coroutine[Any, Any, Any]:
    """Runs a function of no arguments, such as a closure, as a step.

    Only the name, any `key=` and the result are recorded. The other options are those of
    `@wf.step`. Outside a workflow, the function is simply called.
    """
    check_name("step name", name)
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise UsageError(
            f"run_step({name!r}, ...) takes a function, as in lambda: fetch(url), "
            f"not {function.__class__.__name__}."
        )
    aliases, key = options.pop("aliases", None), options.pop("key", None)
    check_step_options("run_step", options)
    options |= {"aliases": check_aliases("step", aliases)} if aliases else {}
    if options.get("process") or options.get("queue", DEFAULT_QUEUE) != DEFAULT_QUEUE:
        raise UsageError(
            f"run_step({name!r}, ...) cannot have queue= or process=, as its function stays with "
            "the workflow's body. Make it a function with @wf.step."
        )
    signature = Signature(_NO_PARAMETERS, name, lambda annotation: annotation)
    signature.result = codec_for(result_annotation(function) if type is None else type)
    _check_takes_nothing(name, function)
    if (body := body_or_none()) is None:
        return _call_plainly(Step(binding.bound(function), name, None, signature, **options))
    step = _step_in(body.workflow, binding.bound(function), signature, options)
    return body.steps.call(step, (), {} if key is None else {"key": key})


def _step_in(
    workflow: WorkflowSpec, function: Any, signature: Signature, options: dict[str, Any]
) -> Step[[], Any]:
    defaults = {k: v for k, v in workflow.step_defaults.items() if k not in ("process", "queue")}
    given = with_defaults(defaults, {**options, "around": workflow.around_step})
    step: Step[[], Any] = Step(
        function, signature.name, workflow.namespace, signature, context=copy_context(), **given
    )
    step.source = workflow.family
    return step


def _check_takes_nothing(name: str, function: Any) -> None:
    if inspect.isfunction(function) and (
        function.__code__.co_argcount > len(function.__defaults__ or ())
    ):
        raise UsageError(
            f"run_step({name!r}, ...) calls {function.__name__} with no arguments. "
            "Give it a lambda that passes them."
        )


async def _call_plainly(step: Step[[], Any]) -> Any:
    return await value if inspect.isawaitable(value := step()) else value
