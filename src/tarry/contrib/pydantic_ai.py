"""pydantic-ai's agents in a workflow: model requests and tool calls are steps, approvals hooks."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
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
# In its caller's own context, a step would emit events straight into the body.
_around_the_call = ContextVar[Context]("around_the_call")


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
            engines.replay_scope(is_replaying=tarry.is_replaying),
            Agent.using_thread_executor(InPlace()),
        ):
            return await _noting_context(super().wrap_run(ctx, handler=handler))

    async def wrap_tool_execute(self, ctx: RunContext[Any], **call: Any) -> Any:
        return await _noting_context(super().wrap_tool_execute(ctx, **call))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not (tarry.in_workflow() and requests.approvals):
            return None
        results = DeferredToolResults()

        async def ask(call: messages.ToolCallPart) -> None:
            arguments = requests.validated_args.get(call.tool_call_id) or call.args_as_dict()
            answer = await self.settings.approval(self.name, call.tool_name, arguments)
            denial = ToolDenied(answer.reason) if answer.reason else False
            results.approvals[call.tool_call_id] = answer.approved or denial

        await asyncio.gather(*map(ask, requests.approvals))
        return results


def _now() -> datetime:
    return tarry.now() if tarry.in_workflow() else datetime.now().astimezone()


async def _noting_context(work: Awaitable[Any]) -> Any:
    token = _around_the_call.set(copy_context())
    try:
        return await work
    finally:
        _around_the_call.reset(token)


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
            return False if own is False else {**settings.tool_step, **own}

        options = engines.RoleBasedOperationConfig[_Options](
            model=settings.model_step, event={}, capability={}, tool={}, resolve_tool=for_tool
        )
        super().__init__(namer=_Names(agent), config=options)
        self._write = settings.write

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
            return outcome

        context = copy_context() if request else _around_the_call.get(copy_context())
        options = {"type": Any, "reraise": True, "retry_if": _may_pass, **config}
        try:
            return await context.run(lambda: tarry.run_step(name, step, **options))
        except _AskedToWaitError as last:
            raise last.__cause__ or last from None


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
        return stream.get()  # type: ignore[no-any-return]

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
