"""Workflows and steps, as the user declares them."""

import copy
import inspect
import os
import sys
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Token
from dataclasses import dataclass, field
from functools import partial
from types import FrameType, MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    get_args,
    overload,
)

from tarry.codec import comparing
from tarry.codec.signature import Signature
from tarry.errors import UsageError
from tarry.model import durations, ids, limits, lines
from tarry.model.commands import ENTROPY_BYTES, NewRun, Reuse, StartKey
from tarry.model.durations import Duration, Span
from tarry.model.events import RunCreated
from tarry.runtime.addresses import Address
from tarry.runtime.current import StepInfo, StepScope, body_or_none, step_scope
from tarry.runtime.limited import LimitSpec, Per, as_text
from tarry.runtime.origins import Origin
from tarry.runtime.retries import Backoff
from tarry.runtime.specs import StepSpec, WorkflowSpec, is_method

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
AroundStep = Callable[[StepInfo], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
_TERMS = {"concurrency", "rate"}
_STEP_OPTIONS = {*inspect.getfullargspec(StepSpec).kwonlyargs}
_STEP_OPTIONS -= {"aliases", "around", "in_class_body", "address", "context"}
Lifespan = Callable[[], AbstractAsyncContextManager[Any]]


class Step(StepSpec, Generic[P, T]):
    """A function whose result is recorded. Outside a workflow it is an ordinary function."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        if body := body_or_none():
            return body.steps.call(self, args, kwargs)
        if self.is_async:
            return self._call_plainly(args, kwargs)
        entered = self._enter_plainly()
        try:
            return self.function(*args, **kwargs)  # type: ignore[no-any-return]
        finally:
            step_scope.reset(entered)

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner = self.owner or owner

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Step[Concatenate[Any, Q], T]", instance: object, owner: type | None = None, /
    ) -> Callable[Q, Coroutine[Any, Any, T]]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return MethodType(self, instance) if instance is not None and self.is_in_class else self

    async def _call_plainly(self, args: Any, kwargs: Any) -> T:
        entered = self._enter_plainly()
        try:  # not a context manager, which would set attributes on a frozen exception
            return await self.function(*args, **kwargs)  # type: ignore[no-any-return]
        finally:
            step_scope.reset(entered)

    def _enter_plainly(self) -> Token[StepScope | None]:
        now = time.time_ns() // 1000
        scope = step_scope.get() or StepScope("", ids.new_id(now), self.name, 1, now, "", None)
        return step_scope.set(scope)


if TYPE_CHECKING:

    class PlainResult(Coroutine[Any, Any, T], Any):  # type: ignore[misc]
        """What a `def` step gives: in a workflow an awaitable, and elsewhere the result itself."""

    class PlainStep(Step[P, T]):
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> PlainResult[T]: ...
        @overload
        def __get__(self, instance: None, owner: type, /) -> Self: ...
        @overload
        def __get__(
            self: "PlainStep[Concatenate[Any, Q], T]",
            instance: object,
            owner: type | None = None,
            /,
        ) -> Callable[Q, PlainResult[T]]: ...
        def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...


@dataclass(frozen=True)
class StartOptions:
    key: str | None = None
    delay: Span | None = None
    timeout: Span | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    detached: bool = False
    priority: int | None = None
    group: str | None = None
    reuse: Reuse = "never"


class Workflow(WorkflowSpec, Generic[P, T]):
    """An `async def` that is run durably by `tarry.start()`."""

    options = StartOptions()
    is_by_name = False  # a `workflow_ref`

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        """Runs the body in place, as part of the calling workflow."""
        return self.function(*args, **kwargs)

    def with_options(
        self,
        *,
        key: str | None = None,
        delay: Duration | None = None,
        timeout: Duration | None = None,
        attributes: Mapping[str, str] | None = None,
        detached: bool | None = None,
        priority: int | None = None,
        group: str | None = None,
        reuse: Reuse | None = None,
    ) -> Self:
        """The same workflow, to be started with these options."""
        old, changed = self.options, copy.copy(self)
        changed.options = StartOptions(
            old.key if key is None else limits.check_name("start key", key),
            old.delay if delay is None else durations.parse(delay),
            old.timeout if timeout is None else durations.parse(timeout),
            old.attributes | limits.as_attributes(attributes),
            old.detached if detached is None else detached,
            old.priority if priority is None else lines.check_priority(priority),
            old.group if group is None else limits.check_name("group", as_text("group", group)),
            old.reuse if reuse is None else reuse,
        )
        if changed.options.reuse not in get_args(Reuse):
            raise UsageError(f"reuse takes 'never', 'failed' or 'ended', not {reuse!r:.80}.")
        limits.check_attributes(changed.options.attributes)
        return changed

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], now: int) -> NewRun:
        options, key = self.options, None
        arguments = self.signature.encode(args, kwargs, defaults=True)
        if options.key is not None:
            given = self.signature.encode(args, kwargs)
            digests = comparing.digest(arguments), comparing.digest(given)
            is_same = partial(self.had_arguments, arguments)
            aliases, reuse = self.names[1:], options.reuse
            key = StartKey(options.key, self.namespace, digests, is_same, aliases, reuse)
        elif options.reuse != "never":
            raise UsageError(f"{self.name} is started with reuse=, and with no key= to use again.")
        return NewRun(
            ids.new_id(now),
            self.name,
            arguments,
            entropy=os.urandom(ENTROPY_BYTES),
            key=key,
            delay=options.delay,
            timeout=options.timeout,
            attributes=options.attributes,
            detached=options.detached,
            priority=options.priority,
            group=options.group,
            is_by_name=self.is_by_name,
            handles_failure=(scope := step_scope.get()) is not None and scope.handles_failure,
        )

    def had_arguments(self, arguments: bytes, first: RunCreated) -> bool:
        return self.signature.same_call(first.arguments, arguments, first.format)

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> "BoundWorkflow[T]":
        """The workflow with its arguments, for `post(start=...)` or a schedule."""
        return BoundWorkflow(self, args, kwargs)


@dataclass(frozen=True)
class BoundWorkflow(Generic[T]):
    workflow: Workflow[..., T]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _StepDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, T], /) -> "PlainStep[P, T]": ...


class Workflows:
    """A set of workflows and steps, for a worker to run."""

    def __init__(
        self,
        namespace: str | None = None,
        lifespan: Lifespan | None = None,
        *,
        step_defaults: Mapping[str, Any] | None = None,
        around_step: Iterable[AroundStep] = (),
        on_failure: Workflow[..., Any] | None = None,
    ) -> None:
        self._on_failure = _check_handler(on_failure)
        self._step_defaults = check_defaults(
            "step_defaults", {} if step_defaults is None else step_defaults
        )
        self._around_step = _check_around(around_step)
        self.namespace = None if namespace is None else check_name("namespace", namespace)
        if lifespan is not None and (not callable(lifespan) or hasattr(lifespan, "__aenter__")):
            raise UsageError("lifespan takes the function itself, as in lifespan=open_pool.")
        if inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan):
            raise UsageError("The lifespan function needs @contextlib.asynccontextmanager.")
        self.lifespan = lifespan
        self.workflows: dict[str, Workflow[..., Any]] = {}
        self.steps: dict[str, Step[..., Any]] = {}
        self._origins: dict[tuple[str, str], Origin] = {}
        self._bearers: dict[tuple[str, str], str] = {}  # who has each name or alias

    @overload
    def workflow(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Workflow[P, T]: ...
    @overload
    def workflow(
        self,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        cron: str | None = None,
        timezone: str | None = None,
        concurrency: int | None = None,
        rate: str | None = None,
        per: Per | None = None,
        on_failure: Workflow[..., Any] | None = ...,
    ) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Workflow[P, T]]: ...
    def workflow(self, function: Any = None, /, **options: Any) -> Any:  # type: ignore[misc]
        options["on_failure"] = _check_handler(options.get("on_failure", self._on_failure))
        register = self._decorator(Workflow, self.workflows, options)
        return register if function is None else register(function)

    @overload
    def step(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, T]: ...  # type: ignore[overload-overlap]
    @overload
    def step(self, function: Callable[P, T], /) -> "PlainStep[P, T]": ...
    @overload
    def step(
        self,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        max_retries: int | None = ...,
        retry_for: Duration | None = None,
        retry_if: Callable[[Any], object] | None = None,
        reraise: bool = False,
        timeout: Duration | None = None,
        backoff: Backoff | None = None,
        heartbeat_timeout: Duration | None = None,
        cancellable: bool | None = None,
        process: bool = False,
        concurrency: int | None = None,
        rate: str | None = None,
        per: Per | None = None,
        limit: LimitSpec | None = None,
        queue: str = "default",
    ) -> _StepDecorator: ...
    def step(self, function: Any = None, /, **options: Any) -> Any:  # type: ignore[misc]
        register = self._decorator(Step, self.steps, options)
        return register if function is None else register(function)

    def _decorator(
        self, kind: Any, registry: dict[str, Any], options: dict[str, Any]
    ) -> Callable[[Any], Any]:
        what, name = kind.__name__.lower(), options.pop("name", None)
        aliases = check_aliases(what, options.pop("aliases", ()))
        # Annotations kept as text may name classes that are local to the defining function.
        frame = sys._getframe(2)
        scope = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        if kind is Step:
            check_step_options("A step", options)
            options |= {"in_class_body": "__qualname__" in scope, "around": self._around_step}

        def register(function: Any) -> Any:
            if isinstance(function, classmethod):
                raise UsageError(f"Put @classmethod above the {what}'s decorator, not below it.")
            if not callable(function):
                raise UsageError(f"Options of a {what} go by name, as in {what}(name=...).")
            if isinstance(function, Step | Workflow):
                raise UsageError(f"{function.name} is already a step or a workflow.")
            if name is None and not hasattr(function, "__name__"):
                raise UsageError(f"{function!r:.80} has no name. Give the {what} a name=.")
            own = check_name(f"{what} name", function.__name__ if name is None else name)
            origin, earlier = Origin.of(function, frame), registry.get(own)
            if earlier is not None and not origin.repeats(self._origins[what, own]):
                raise UsageError(f"There is already a {what} named {own!r}. Give one a name=.")
            self._claim_names(what, own, aliases)
            signature = Signature.of(function, own, scope)
            given = (
                self._with_defaults(options, function, signature, frame)
                if kind is Step
                else options
            )
            registry[own] = kind(function, own, self.namespace, signature, aliases=aliases, **given)
            self._origins[what, own] = origin
            if kind is Workflow:
                self._share_settings(registry[own])
            else:
                registry[own].options = {k: v for k, v in options.items() if k in _STEP_OPTIONS}
            if isinstance(earlier, Workflow):
                earlier.replaced_by = registry[own]
            return registry[own]

        return register

    def _with_defaults(
        self, options: dict[str, Any], function: Any, signature: Signature, frame: FrameType
    ) -> dict[str, Any]:
        given = with_defaults(self._step_defaults, options)
        if given.get("process"):
            given["address"] = address = Address.of(function, frame)
            if address is None or is_method(function, signature, given["in_class_body"]):
                given["process"] = options.get("process", False)  # a default applies where it can
        return given

    def _share_settings(self, workflow: WorkflowSpec) -> None:
        workflow.step_defaults, workflow.around_step = self._step_defaults, self._around_step
        workflow.family = next(iter(self.workflows))

    def _claim_names(self, what: str, own: str, aliases: tuple[str, ...]) -> None:
        for name in (own, *aliases):
            if (other := self._bearers.setdefault((what, name), own)) != own:
                raise UsageError(f"The {what}s {other} and {own} both go by the name {name!r}.")


def _check_handler(handler: Any) -> "Workflow[..., Any] | None":
    if handler is None:
        return None
    if not isinstance(handler, Workflow):
        raise UsageError(f"on_failure takes a workflow, not {handler!r:.80}.")
    if not (handler.is_by_name or handler.signature.binds((None,), {})):
        raise UsageError(f"The on_failure workflow {handler.name} must take one tarry.RunInfo.")
    if handler.options.key is not None:
        raise UsageError("An on_failure workflow takes no key: each failure has a run of its own.")
    return handler


def check_defaults(what: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Tries them on a step, so that a mistake shows where it is written."""
    if not isinstance(defaults, Mapping):
        raise UsageError(f"{what} takes a dict of step options, not {defaults!r:.80}.")
    if defaults:
        check_step_options(what, defaults)

        async def sample() -> None: ...

        tried: dict[str, Any] = {**defaults, "process": False, "per": None}
        StepSpec(sample, f"with {what}", None, Signature.of(sample, "", {}), **tried)
    return dict(defaults)


def with_defaults(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    given = {**defaults, **options}
    # A step has its own limit or a shared one, and its choice goes before a default.
    for chosen, displaced in ({"limit"}, _TERMS), (_TERMS, {"limit"}):
        if defaults and any(options.get(name) is not None for name in chosen):
            given = {k: v for k, v in given.items() if k in options or k not in displaced}
    return given


def check_step_options(what: str, options: Mapping[str, Any]) -> None:
    for name in options.keys() - _STEP_OPTIONS:
        raise UsageError(f"{what} has no option {name!r}: {', '.join(sorted(_STEP_OPTIONS))}.")


def _check_around(given: Iterable[AroundStep]) -> tuple[AroundStep, ...]:
    if not isinstance(given, Iterable):
        raise UsageError("around_step takes a list, as in around_step=[open_session].")
    for each in (listed := tuple(given)):
        is_bare = inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each)
        if is_bare or not callable(each) or inspect.iscoroutinefunction(each):
            raise UsageError(
                f"around_step takes functions that give a context manager, not {each!r:.80}. "
                "A generator needs @contextmanager or @asynccontextmanager."
            )
    return listed


def check_aliases(what: str, aliases: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(aliases, Iterable):
        raise UsageError(f"aliases takes names, as in aliases=['old_name'], not {aliases!r:.80}.")
    listed = [aliases] if isinstance(aliases, str) else aliases  # ("old") is no tuple
    return tuple(dict.fromkeys(check_name(f"{what} alias", each) for each in listed))


def check_name(what: str, name: str) -> str:
    if "/" in limits.check_name(what, name) or not name.isprintable():
        raise UsageError(f"The {what} {name!r} may hold neither '/' nor control characters.")
    return name


def by_name(apps: "Workflows | list[Workflows]") -> dict[str, Workflow[..., Any]]:
    """Every workflow of the apps, under each name that it has in the store."""
    found: dict[str, Workflow[..., Any]] = {}
    for app in as_list(apps):
        for workflow in app.workflows.values():
            for name in workflow.names:
                if found.setdefault(name, workflow) is not workflow:
                    raise UsageError(f"Two workflows are named {name!r}. Use a namespace.")
    return found


def as_list(apps: "Workflows | list[Workflows]") -> list[Workflows]:
    listed = list(apps) if isinstance(apps, list | tuple) else [apps]
    for app in listed:
        if not isinstance(app, Workflows):
            raise UsageError(f"Expected tarry.Workflows or a list of them, not {app!r:.80}.")
    return list(dict.fromkeys(listed))
