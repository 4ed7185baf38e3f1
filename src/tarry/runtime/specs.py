"""What the engine knows of a step or a workflow: its function, its name and its settings."""

import copy
import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextvars import Context
from dataclasses import replace
from types import EllipsisType, MappingProxyType, MethodType
from typing import Any, NamedTuple, Protocol, Self

from tarry.codec import comparing
from tarry.codec.signature import Args, Signature, layers
from tarry.codec.wrapped import Spelling, Wrapped
from tarry.errors import TarryError, UsageError
from tarry.model import cron as crons
from tarry.model import durations, lines
from tarry.model.durations import Duration
from tarry.runtime.addresses import Address
from tarry.runtime.limited import LimitSpec, Per, limited, manner_of
from tarry.runtime.lint import determinism
from tarry.runtime.retries import Backoff, RetryPolicy

_DEFAULT_RETRIES = 3
# Where a child process finds a step, once it has imported its file.
IN_PROCESSES: dict[tuple[str, str, str], "StepSpec"] = {}


class CallForm(Protocol):
    """What one call of a step needs besides its stored arguments."""

    def decode(self, data: bytes) -> tuple[Args, dict[str, Any]]: ...
    def same_call(self, recorded: bytes, current: bytes) -> bool: ...


class _OnObject(NamedTuple):
    """A method's call. The object is the body's own, and is not stored."""

    name: str
    receiver: Any
    rest: CallForm

    def decode(self, data: bytes) -> tuple[Args, dict[str, Any]]:
        args, kwargs = self.rest.decode(data)
        return (self.receiver, *args), kwargs

    def same_call(self, recorded: bytes, current: bytes) -> bool:
        return self.rest.same_call(recorded, current)


class _InFormat1(NamedTuple):
    """A call that a log of format 1 may have, with the arguments as that encoded them."""

    signature: Signature
    as_it_encoded: bytes
    today: CallForm

    def decode(self, data: bytes) -> tuple[Args, dict[str, Any]]:
        return self.today.decode(data)

    def same_call(self, recorded: bytes, current: bytes) -> bool:
        is_same = self.signature.same_call(recorded, self.as_it_encoded, format=1)
        return is_same or self.today.same_call(recorded, current)


class _NoArguments:
    """A closure's call. Only its key is stored and compared, not what it has captured."""

    def decode(self, data: bytes) -> tuple[Args, dict[str, Any]]:
        return (), {}

    def same_call(self, recorded: bytes, current: bytes) -> bool:
        return comparing.same(recorded, current)


CLOSURE = _NoArguments()


def needs_its_body(form: CallForm) -> bool:
    today = form.today if isinstance(form, _InFormat1) else form
    return isinstance(today, _OnObject | _NoArguments)


def arguments_by_name(form: CallForm, data: bytes) -> dict[str, Any]:
    today = form.today if isinstance(form, _InFormat1) else form
    if isinstance(today, _NoArguments):
        return {}
    if isinstance(today, _OnObject):
        return {today.name: today.receiver} | arguments_by_name(today.rest, data)
    signature = today.signature if isinstance(today, Spelling) else today
    assert isinstance(signature, Signature)
    return signature.decode_named(data)


def spelling_of(form: CallForm) -> tuple[int, int] | None:
    today = form.today if isinstance(form, _InFormat1) else form
    return (today.by_place, today.reading) if isinstance(today, Spelling) else None


def _time_limit(option: str, step: str, given: Duration | None) -> float | None:
    seconds = None if given is None else durations.length_in_seconds(option, given)
    if seconds == 0:
        raise UsageError(f"The {option} of the step {step} must be above zero.")
    return seconds


async def _any_coroutine(*args: Any, **kwargs: Any) -> None:
    """Lends its code to what should pass for an `async def`."""


def _pass_for(definition: Any, function: Any, name: str, *, is_async: bool) -> None:
    """Gives the definition what `inspect` and frameworks look for on a function."""
    functools.update_wrapper(definition, function, updated=())
    definition.__name__ = getattr(function, "__name__", name)
    if is_async:
        definition.__code__ = _any_coroutine.__code__
        definition.__defaults__ = definition.__kwdefaults__ = None
        definition.__annotations__ = vars(definition).get("__annotations__", {})
    if inspect.isfunction(function):
        for attribute, value in vars(function).items():
            vars(definition).setdefault(attribute, value)


def _source_of(function: Any) -> object:
    """The same for a definition and one that replaces it."""
    return getattr(function, "__module__", None), getattr(function, "__qualname__", None)


def is_async(function: Any) -> bool:
    """Of the first layer that is a function: a plain wrapper may block before it gives way."""
    first = next((each for each in layers(function) if inspect.isfunction(each)), function)
    return inspect.iscoroutinefunction(first) or inspect.iscoroutinefunction(function)


class StepSpec:
    owner: type | None = None  # the class in whose body it is defined
    options: Mapping[str, Any] = MappingProxyType({})  # as its decorator was given them

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        namespace: str | None,
        signature: Signature,
        *,
        aliases: Sequence[str] = (),
        in_class_body: bool = False,
        address: Address | None = None,
        context: Context | None = None,
        around: Sequence[Callable[[Any], Any]] = (),
        max_retries: int | EllipsisType | None = ...,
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
        queue: str = lines.DEFAULT_QUEUE,
    ) -> None:
        self.is_async = is_async(function)
        if context is None:
            _pass_for(self, function, name, is_async=self.is_async)
        self.function = function
        self.name = name
        self.names = (name, *aliases)  # any of which a log may have
        self.full_names = tuple(_qualify(namespace, each) for each in self.names)
        self.full_name = self.full_names[0]
        self.signature = signature
        self.context = context  # the body's, if this was made by `run_step`
        self.is_in_class = context is None and is_method(function, signature, in_class_body)
        self.may_need_body = self.is_in_class or context is not None
        self.source: object = _source_of(function)
        self._takes_self = self.is_in_class and [*signature.parameters][:1] in (["self"], ["cls"])
        self._wrapped: dict[Signature, Wrapped] = {}
        self.around = around
        for option, value in {
            "reraise": reraise,
            "process": process,
            "cancellable": cancellable,
        }.items():
            if value not in (True, False, None):
                raise UsageError(f"{option} takes True or False, not {value!r:.80}.")
        if max_retries is ...:
            max_retries = _DEFAULT_RETRIES if retry_for is None else None
        self.retries = RetryPolicy(max_retries, backoff, retry_for, retry_if, reraise)
        self.timeout = _time_limit("timeout", name, timeout)
        self.heartbeat_timeout = _time_limit("heartbeat_timeout", name, heartbeat_timeout)
        self.address = address if process else None  # of one that runs in a child process
        self.cancellable = process if cancellable is None else cancellable
        # Whether an attempt is only a call on the worker's loop.
        self.is_bare = self.is_async and not (around or timeout or heartbeat_timeout or process)
        # By its oldest name, so that workers from before a rename share the limit.
        self.limit_name = f"step/{self.full_names[-1]}"
        self.limit = limited(self.limit_name, signature, (concurrency, rate), per, limit)
        self.queue = lines.check_queue(queue)
        self.is_always_queued = self.limit is not None or queue != lines.DEFAULT_QUEUE
        own_thread = lines.Slot.LOOP if self.is_async else lines.Slot.THREAD
        self.slot = lines.Slot.PROCESS if process else own_thread
        if queue != lines.DEFAULT_QUEUE and self.is_in_class:
            raise UsageError(
                f"The step {name} cannot have queue=, as a method needs its object, which stays "
                "with the workflow's body. Make it a function."
            )
        if process and (address is None or self.is_in_class):
            raise UsageError(
                f"The step {name} cannot have process=True, as a child process must import it. "
                "Make it a function at the top of a file, and not a method or a closure."
            )
        if self.address is not None:
            IN_PROCESSES[self.address.file, self.address.function, self.full_name] = self
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"The step {name} is a generator. To stream, use get_writable().")

    def manner_in(self, workflow: str) -> str:
        return manner_of(workflow, self.limit_name, self.queue, self.limit)

    @property
    def max_retries(self) -> int | None:
        return self.retries.max_retries

    @max_retries.setter
    def max_retries(self, count: int | None) -> None:
        self.retries = replace(self.retries, max_retries=count)

    def encode_call(self, args: Args, kwargs: dict[str, Any]) -> tuple[CallForm, bytes]:
        signature = self.signature
        if not (self.is_in_class and args and self._is_receiver(args[0])):
            return self._encode_by(signature, args, kwargs)
        form, arguments = self._encode_by(signature.without_first, args[1:], kwargs)
        return _OnObject(next(iter(signature.parameters)), args[0], form), arguments

    def _is_receiver(self, first: Any) -> bool:
        if self._takes_self or self.owner is None:  # @classmethod does not tell it its owner
            return self._takes_self or isinstance(first, type)
        return isinstance(first, self.owner)

    def _encode_by(
        self, signature: Signature, args: Args, kwargs: dict[str, Any]
    ) -> tuple[CallForm, bytes]:
        if not signature.is_wrapped:
            return signature, signature.encode(args, kwargs)
        return self._wrapped_for(signature).encode(args, kwargs)

    def _wrapped_for(self, signature: Signature) -> Wrapped:
        if signature not in self._wrapped:
            self._wrapped[signature] = Wrapped(signature)
        return self._wrapped[signature]

    def form_spelt(self, spelt: tuple[int, int] | None) -> CallForm:
        """From what `spelling_of` gave in another process."""
        return self._wrapped_for(self.signature).spelling(*spelt) if spelt else self.signature

    def encode_call_in_format_1(self, args: Args, kwargs: dict[str, Any]) -> tuple[CallForm, bytes]:
        older = self.signature.encode_as_format_1(args, kwargs)
        try:
            form, arguments = self.encode_call(args, kwargs)
        except TarryError:
            if older is None:
                raise
            form, arguments = self.signature, older
        return form if older is None else _InFormat1(self.signature, older, form), arguments


def is_method(function: Any, signature: Signature, in_class_body: bool) -> bool:
    """Whether Python would pass it the instance, and it was written to get that."""
    if isinstance(function, staticmethod | functools.partial | MethodType):
        return False
    if not hasattr(type(function), "__get__"):
        return False
    *_, innermost = layers(function)
    outer = getattr(innermost, "__qualname__", "").rpartition(".")[0]
    if inspect.isfunction(innermost) and outer and not outer.endswith("<locals>"):
        return not any(isinstance(each, MethodType) for each in layers(function))
    # A decorator without `functools.wraps` hides where the function was defined.
    first = next(iter(signature.parameters.values()), None)
    is_open = first is not None and (first.kind is first.VAR_POSITIONAL or first.name == "self")
    return in_class_body and is_open


class WorkflowSpec:
    replaced_by: "WorkflowSpec | None" = None  # once its module or cell has run again
    # Of its set, for the steps that `run_step` makes.
    step_defaults: Mapping[str, Any] = MappingProxyType({})
    around_step: Sequence[Callable[[Any], Any]] = ()
    family: object = None

    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, Any]],
        name: str,
        namespace: str | None,
        signature: Signature,
        *,
        aliases: Sequence[str] = (),
        cron: str | None = None,
        timezone: str | None = None,
        concurrency: int | None = None,
        rate: str | None = None,
        per: Per | None = None,
        on_failure: Any = None,
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(f"The workflow {name} must be an async def.")
        _pass_for(self, function, name, is_async=True)
        self.function = function
        self.name = _qualify(namespace, name)
        self.names = tuple(_qualify(namespace, each) for each in (name, *aliases))
        self.namespace = namespace or ""
        self.on_failure = on_failure
        self.source = _source_of(function)
        self.signature = signature
        self.timing = None if cron is None else crons.by_cron(cron, timezone)
        self.limit_name = f"workflow/{self.names[-1]}"
        self.limit = limited(self.limit_name, signature, (concurrency, rate), per)
        self._is_clean = False
        if cron is None and timezone is not None:
            raise UsageError(f"The workflow {name} has a timezone but no cron line.")
        if cron is not None and (needed := signature.required()):
            raise UsageError(f"The scheduled workflow {name} needs a default for {needed[0]!r}.")

    def manner_in(self, workflow: str) -> str:
        return manner_of(workflow, "", "", self.limit)

    def with_function(self, function: Callable[..., Coroutine[Any, Any, Any]]) -> Self:
        """A test's stand-in, whose code is not checked."""
        stand_in = copy.copy(self)
        stand_in.function, stand_in.replaced_by, stand_in._is_clean = function, None, True
        return stand_in

    def find_nondeterminism(self) -> str | None:
        """A finding is not remembered: a later notebook cell may mend the helper at fault."""
        problem = None if self._is_clean else determinism.scan(self.function)
        self._is_clean = problem is None
        return problem


def _qualify(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name
