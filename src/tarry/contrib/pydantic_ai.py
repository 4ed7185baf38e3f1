"""pydantic-ai's agents in a workflow: model requests and tool calls are steps, approvals hooks."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    RunUsage,
    ToolApproved,
    ToolDenied,
    messages,
)
from pydantic_ai import durable_exec as engines
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

import tarry
from tarry.contrib.agents import (
    Approval,
    ApprovalRequest,
    OnApproval,
    Settings,
    is_refusal,
    step_name,
)
from tarry.runtime.loop.threads import InPlace

__all__ = ["Approval", "ApprovalRequest", "TarryDurability"]

_Options = Mapping[str, Any]
_LONGEST_PAUSE_SECONDS = 300
_NO_EXECUTOR: Any = None
# The step's model request, until its text has a way to the stream.
_unheard = ContextVar[engines.ModelRequestId | None]("unheard", default=None)
_spent = ContextVar[RunUsage | None]("spent", default=None)  # by agents that the step's tool runs


class _Caller(NamedTuple):
    context: Context  # in a later one, a step would emit events straight into the body
    usage: RunUsage
    call_id: str | None


_caller = ContextVar[_Caller | None]("caller", default=None)


class TarryDurability(engines.BaseDurabilityCapability[Any]):
    """Makes an agent durable in a workflow. Elsewhere it changes nothing."""

    engine_spec = engines.DurabilityEngineSpec(
        engine_name="tarry",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=engines.JSON_CODEC,
        serialization_failure=lambda error: tarry.SerializationError(str(error)),
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key="tarry",
        nondeterminism_error_types=(tarry.NondeterminismError,),
        thread_wakeable_loop=False,
    )

    _steps: "_Steps"

    def __init__(
        self,
        *,
        on_approval: OnApproval | None = None,
        approval_timeout: tarry.Duration | None = None,
        stream: bool | str = True,
        model_step: _Options | None = None,
        tool_step: _Options | None = None,
        **options: Any,
    ) -> None:
        """The other options are pydantic-ai's: `name`, `models` and `event_stream_handler`."""
        super().__init__(**options)
        self.settings = Settings(
            on_approval, approval_timeout, stream, model_step or {}, tool_step or {}
        )

    @property
    def in_durable_context(self) -> bool:
        return tarry.in_workflow()

    def for_agent(self, agent: Any) -> Any:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        named._steps = _Steps(named.name, self.settings)
        return super(TarryDurability, named).for_agent(agent)

    def get_durable_operation_backend(self) -> engines.DurableOperationBackend[_Options]:
        return self._steps

    def get_default_run_id(self) -> str | None:
        return str(tarry.uuid4()) if tarry.in_workflow() else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return engines.conversation_id_from_run_id(run_id) if tarry.in_workflow() else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return _now if tarry.in_workflow() else None

    def get_wrapper_model(self, model: Model) -> Model | None:
        request = _unheard.get()
        if not (request and self.settings.stream and (request.streaming or _streams_alike(model))):
            return None
        _unheard.set(None)
        return _Overheard(model, self.settings)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        if not tarry.in_workflow():
            return await handler()
        with (
            engines.replay_scope(is_replaying=_is_unseen),
            Agent.using_thread_executor(InPlace()),
        ):
            return await _as_caller(ctx, None, super().wrap_run(ctx, handler=handler))

    async def wrap_tool_execute(self, ctx: RunContext[Any], **call: Any) -> Any:
        work = super().wrap_tool_execute(ctx, **call)
        return await _as_caller(ctx, call["call"].tool_call_id, work)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not (tarry.in_workflow() and requests.approvals):
            return None
        results = DeferredToolResults()

        async def ask(call: messages.ToolCallPart) -> None:
            key, sent = call.tool_call_id, call.args_as_dict()
            arguments = requests.validated_args.get(key) or sent
            answer, shown = await self.settings.approval(self.name, call.tool_name, key, arguments)
            if not answer.approved:
                results.approvals[key] = ToolDenied(answer.reason) if answer.reason else False
            else:
                if sent and len(shown) == 1 and not sent.keys() & shown.keys():
                    sent = dict.fromkeys(shown, sent)  # the fields of a tool's only argument
                override = None if shown == arguments else _filled_in(sent, shown)
                results.approvals[key] = ToolApproved(override_args=override)

        await asyncio.gather(*map(ask, requests.approvals))
        return results


def _now() -> datetime:
    return tarry.now() if tarry.in_workflow() else datetime.now().astimezone()


def _is_unseen() -> bool:
    """Whether the body is replaying, or being dropped from memory."""
    return tarry.is_replaying() or (tarry.in_workflow() and asyncio.get_running_loop().is_closed())


def _filled_in(sent: Any, shown: Any) -> Any:
    """The model's own arguments, with the defaults that the approver saw."""
    if isinstance(sent, dict) and isinstance(shown, dict):
        return shown | {key: _filled_in(each, shown.get(key)) for key, each in sent.items()}
    if isinstance(sent, list) and isinstance(shown, list) and len(sent) == len(shown):
        return [*map(_filled_in, sent, shown)]
    return sent


async def _as_caller(ctx: RunContext[Any], call_id: str | None, work: Awaitable[Any]) -> Any:
    token = _caller.set(_Caller(copy_context(), ctx.usage, call_id))
    try:
        return await work
    finally:
        _caller.reset(token)


class _Names(engines.JournalOperationNamer):
    """They leave out the model, so that a waiting conversation can move to another."""

    def __init__(self, agent: str) -> None:
        super().__init__(agent)
        self.agent = agent

    @lru_cache(maxsize=4096)  # noqa: B019
    def invocation_name(
        self, operation_id: engines.DurableOperationId, *, label: str | None
    ) -> Any:
        usual = super().invocation_name(operation_id, label=label)
        match operation_id:
            case engines.ModelRequestId():
                what = ["model"]
            case engines.ToolsetCallToolId():
                what = ["tool", label or operation_id.toolset_id]
            case _:
                what = [usual.operation_name.removeprefix(f"{self.agent}__")]
        return replace(usual, operation_name=step_name(self.agent, *what))


class _OwnToolsets(engines.ParameterTransports):
    """With the usual transport, steps share a dynamic toolset, which the body would then close."""

    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload

    def dynamic_call(self, toolset: Any) -> Any:
        return self


class _Steps(engines.CallableOperationBackend[_Options]):
    parameter_transports = _OwnToolsets()

    def __init__(self, agent: str, settings: Settings) -> None:
        def for_tool(operation: object, tool: Any, name: str) -> _Options | Literal[False]:
            own = ((tool and tool.tool_def.metadata) or {}).get("tarry", {})
            if own is False:
                return False
            made = getattr(tool and tool.toolset, "tools", {}).get(name)
            return settings.for_tool(getattr(made, "function", None), own)

        options = engines.RoleBasedOperationConfig[_Options](
            model=settings.model_step, event={}, capability={}, tool={}, resolve_tool=for_tool
        )
        super().__init__(namer=_Names(agent), config=options)
        self._write = settings.write

    def bind(self, operation: Any) -> Any:
        async def with_own_usage(params: Any) -> Any:
            """What a tool adds to the run's usage goes by way of the log."""
            before, own = copy.copy(params.ctx.usage), copy.copy(params.ctx.usage)
            outcome = await operation.handler(replace(params, ctx=replace(params.ctx, usage=own)))
            _spent.set(None if own == before else own - before)
            return outcome

        is_tool = isinstance(operation.operation_id, engines.ToolsetCallToolId)
        return super().bind(replace(operation, handler=with_own_usage) if is_tool else operation)

    def execution_attempt(self) -> int:
        return tarry.get_step_metadata().attempt

    async def execute(
        self,
        *,
        operation_id: engines.DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: _Options,
    ) -> object:
        request = operation_id if isinstance(operation_id, engines.ModelRequestId) else None

        async def step() -> Any:
            _unheard.set(request)
            try:
                with Agent.using_thread_executor(_NO_EXECUTOR):
                    outcome: Any = await body()
            except Exception as error:
                pause = engines.model_error_retry_after(error, maximum=_LONGEST_PAUSE_SECONDS)
                if pause is None or not _may_pass(error):
                    raise
                raise _AskedToWaitError(str(error), retry_after=pause) from error
            for part in outcome.get("parts", ()) if _unheard.get() else ():
                await self._write(part["content"] if part["part_kind"] == "text" else "")
            spent = _spent.get()
            return (
                outcome | {"spent": engines.JSON_CODEC.dump(RunUsage, spent)} if spent else outcome
            )

        caller = None if request else _caller.get()
        options = {"type": Any, "reraise": True, "retry_if": _may_pass, **config}
        options["key"], context = (
            (caller.call_id, caller.context) if caller else (None, copy_context())
        )
        try:
            outcome = await context.run(lambda: tarry.run_step(name, step, **options))
        except _AskedToWaitError as last:
            raise last.__cause__ or last from None
        if caller and isinstance(operation_id, engines.ToolsetCallToolId) and "spent" in outcome:
            caller.usage.incr(engines.JSON_CODEC.load(RunUsage, outcome.pop("spent")))
        return outcome


class _AskedToWaitError(tarry.RetryableError):
    pass


def _may_pass(error: BaseException) -> bool:
    return not (engines.is_non_retryable(error) or is_refusal(error))


class _Overheard(WrapperModel):
    """Writes the model's text to the run's stream."""

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model)
        self._write = settings.write

    async def request(self, *args: Any, **kwargs: Any) -> messages.ModelResponse:
        async with self.request_stream(*args, **kwargs) as stream:
            async for _ in stream:
                pass
        response: messages.ModelResponse = stream.get()
        is_chat = any(cls.__name__ == "OpenAIChatModel" for cls in type(self.wrapped).__mro__)
        if is_chat and "finish_reason" not in (response.provider_details or {}):
            raise ConnectionError(
                "The model's stream ended with no finish_reason, so it may have been cut short. "
                "If this provider never sends one, use TarryDurability(stream=False)."
            )
        return response

    @asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with self.wrapped.request_stream(*args, **kwargs) as stream:
            yield _Tapped(stream, self._write)


class _Tapped:
    def __init__(self, stream: Any, write: Callable[[str], Awaitable[None]]) -> None:
        self._stream, self._write = stream, write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for event in self._stream:
            match event:
                case messages.PartStartEvent(part=messages.TextPart(content=text)):
                    await self._write(text)
                case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                    await self._write(text)
            yield event


def _streams_alike(model: Model) -> bool:
    """Whether a streamed request does all that a plain one would."""
    author = next(cls for cls in type(model).__mro__ if "request" in vars(cls))
    if "request_stream" not in vars(author) or isinstance(model, FallbackModel):
        return False
    if isinstance(model, WrapperModel):
        return _streams_alike(model.wrapped)
    return getattr(model, "stream_function", True) is not None
