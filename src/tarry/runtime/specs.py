"""What the engine knows of a step or a workflow: its function, its name and its settings."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, cast

from tarry.codec.signature import Signature
from tarry.errors import UsageError
from tarry.model import durations
from tarry.model.durations import Duration
from tarry.runtime.cron import Schedule
from tarry.runtime.lint import determinism
from tarry.runtime.retries import Backoff, RetryPolicy


class StepSpec:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        namespace: str | None,
        signature: Signature,
        *,
        max_retries: int | None = 3,
        timeout: Duration | None = None,
        backoff: Backoff | None = None,
        cancellable: bool = False,
        concurrency: int | None = None,
        rate: str | None = None,
    ) -> None:
        functools.update_wrapper(cast(Any, self), function)
        self.function = function
        self.name = name
        self.full_name = _qualify(namespace, name)
        self.signature = signature
        self.is_async = inspect.iscoroutinefunction(function)
        self.retries = RetryPolicy(max_retries, backoff)
        self.timeout = None if timeout is None else durations.length_in_seconds("timeout", timeout)
        self.cancellable = cancellable
        self.concurrency = concurrency
        self.rate = None if rate is None else durations.parse_rate(rate)
        self.is_limited = concurrency is not None or rate is not None
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise UsageError(f"concurrency must be a whole number from 1, not {concurrency!r}.")
        if self.timeout == 0:
            raise UsageError(f"The timeout of the step {name} must be above zero.")
        if cancellable and not self.is_async:
            raise UsageError(f"The step {name} must be async to be cancellable; a thread is not.")
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"The step {name} is a generator. To stream, use get_writable().")


class WorkflowSpec:
    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, Any]],
        name: str,
        namespace: str | None,
        signature: Signature,
        *,
        cron: str | None = None,
        timezone: str | None = None,
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(f"The workflow {name} must be an async def.")
        functools.update_wrapper(cast(Any, self), function)
        self.function = function
        self.name = _qualify(namespace, name)
        self.namespace = namespace or ""
        self.signature = signature
        self.schedule = None if cron is None else Schedule(cron, timezone or "UTC")
        self.find_nondeterminism = functools.cache(lambda: determinism.scan(function))
        if cron is None and timezone is not None:
            raise UsageError(f"The workflow {name} has a timezone but no cron line.")
        if cron is not None and (needed := signature.required()):
            raise UsageError(f"The scheduled workflow {name} needs a default for {needed[0]!r}.")


def _qualify(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name
