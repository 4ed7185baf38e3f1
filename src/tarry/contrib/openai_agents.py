"""The OpenAI Agents SDK in a workflow: model requests and tool calls are steps, approvals hooks."""

import asyncio
import copy
import functools
import inspect
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import fields, replace
from typing import Any, Literal

import agents
from agents.tool import get_function_tool_origin
from agents.usage import deserialize_usage, serialize_usage
from mcp.types import CallToolResult, Tool
from openai.types.responses import Response

import tarry
from tarry.codec.signature import result_annotation
from tarry.codec.typed import codec_for
from tarry.contrib.agents import (
    Approval,
    ApprovalRequest,
    OnApproval,
    Settings,
    is_refusal,
    step_name,
)

__all__ = ["Approval", "ApprovalRequest", "run"]

_Options = Mapping[str, Any]
_RICH_OUTPUT = (agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)
_HOSTED = (
    *(agents.FileSearchTool, agents.WebSearchTool, agents.HostedMCPTool, agents.ToolSearchTool),
    *(agents.ImageGenerationTool, agents.CodeInterpreterTool, agents.ProgrammaticToolCallingTool),
)
_current = ContextVar["_Run"]("run")


async def run(
    agent: agents.Agent[Any],
    input: str | list[Any],
    *,
    on_approval: OnApproval | None = None,
    approval_timeout: tarry.Duration | None = None,
    stream: bool | str = True,
    model_step: _Options | None = None,
    tool_step: _Options | None = None,
    per_tool: Mapping[str, _Options | Literal[False]] | None = None,
    **options: Any,
) -> agents.RunResult:
    """`Runner.run`, whose other options it takes. Outside a workflow, it is only that."""
    settings = Settings(on_approval, approval_timeout, stream, model_step or {}, tool_step or {})
    if not tarry.in_workflow():
        return await agents.Runner.run(agent, input, **options)
    given = options.get("run_config") or {}
    config = agents.RunConfig(**given) if isinstance(given, dict) else given
    if isinstance(input, agents.RunState) or config.sandbox:
        raise tarry.UsageError("In a workflow, an agent takes neither a RunState nor a sandbox.")
    token = _current.set(durable := _Run(settings, per_tool or {}, config.model_provider))
    try:
        options["run_config"] = replace(
            config, model=durable.model(config.model), model_provider=durable, tracing_disabled=True
        )
        if options.get("session") is not None:
            options["session"] = _Session(options["session"])
        first = durable.agent(agent)
        result = await agents.Runner.run(first, input, **options)
        options.pop("context", None)  # the state has it, with the decisions
        while result.interruptions:
            state = result.to_state()
            await asyncio.gather(*(durable.decide(state, each) for each in result.interruptions))
            result = await agents.Runner.run(first, state, **options)
        return result
    finally:
        _current.reset(token)


class _Run(agents.ModelProvider):
    """Makes the durable copy of each agent that a run meets."""

    def __init__(
        self, settings: Settings, per_tool: Mapping[str, Any], provider: agents.ModelProvider
    ) -> None:
        self.settings, self._per_tool, self._provider = settings, per_tool, provider
        self._copies: dict[int, agents.Agent[Any]] = {}
        self.speaker = ""

    def agent(self, given: agents.Agent[Any]) -> agents.Agent[Any]:
        original = vars(given).get("tarry_original", given)  # as of an earlier `last_agent`
        self.speaker = original.name
        if id(original) not in self._copies:
            model = original.model
            made = self._copies[id(original)] = original.clone(
                tools=[*map(self._tool, original.tools)],
                handoffs=[*map(self._handoff, original.handoffs)],
                mcp_servers=[*map(self._server, original.mcp_servers)],
                **({"model": self.model(model)} if isinstance(model, agents.Model) else {}),
            )
            vars(made)["tarry_original"] = original
        return self._copies[id(original)]

    def get_model(self, model_name: str | None) -> agents.Model:
        return _Model(self._provider.get_model(model_name), self)

    def model(self, given: str | agents.Model | None) -> str | agents.Model | None:
        return _Model(given, self) if isinstance(given, agents.Model) else given

    def _handoff(self, given: Any) -> Any:
        usual = given if isinstance(given, agents.Handoff) else agents.handoff(given)

        async def hand_off(context: Any, arguments: str) -> agents.Agent[Any]:
            return self.agent(await usual.on_invoke_handoff(context, arguments))

        made = copy.copy(usual)
        made.on_invoke_handoff = hand_off
        return made

    def _tool(self, tool: Any) -> Any:
        if isinstance(tool, _HOSTED) or self._per_tool.get(tool.name) is False:
            return tool
        if not isinstance(tool, agents.FunctionTool | agents.CustomTool):
            raise tarry.UsageError(
                f"The tool {tool.name} is a {type(tool).__name__}, which each replay would run "
                "again. Make it a function tool."
            )

        async def invoke(context: Any, arguments: str) -> Any:
            return await self.call(tool.name, lambda: _invoke(tool, context, arguments))

        made = copy.copy(tool)
        if function := getattr(tool, "__wrapped__", None):
            made.on_invoke_tool = _invoker(function, tool.name, *tool.allowed_callers or ())
        else:
            made.on_invoke_tool = invoke
        return copy.copy(made)  # which gives the invoker this tool's error handler

    def _server(self, server: Any) -> Any:
        async def list_tools(*args: Any, **kwargs: Any) -> Any:
            name = step_name(self.speaker, "list_tools", server.name)
            listing = functools.partial(server.list_tools, *args, **kwargs)
            return await tarry.run_step(name, listing, type=list[Tool], reraise=True)

        async def call_tool(name: str, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(server.call_tool, name, *args, **kwargs)
            return await self.call(name, call, CallToolResult)

        made = copy.copy(server)
        made.list_tools, made.call_tool = list_tools, call_tool
        return made

    async def call(
        self, tool: str, function: Callable[[], Any], returns: Any = None, *, blocks: bool = False
    ) -> Any:
        is_typed = returns not in (None, Any) and codec_for(returns).can_store
        returns = returns | str if is_typed else Any

        def in_a_thread() -> Any:
            return _kept(function(), returns)

        async def on_the_loop() -> Any:
            return _kept(await function(), returns)

        # The SDK tells the model of a tool's error, so it is retried only if it asks to be.
        options = {
            "reraise": True,
            "retry_if": lambda error: isinstance(error, tarry.RetryableError),
        }
        options |= {**self.settings.tool_step, **(self._per_tool.get(tool) or {})}
        name, step = step_name(self.speaker, "tool", tool), in_a_thread if blocks else on_the_loop
        return await tarry.run_step(name, step, type=returns, **options)

    async def decide(self, state: agents.RunState[Any], call: agents.ToolApprovalItem) -> None:
        arguments: Any = call.arguments or "{}"
        with suppress(ValueError):
            arguments = json.loads(arguments)
        named = arguments if isinstance(arguments, dict) else {"input": call.arguments}
        answer = await self.settings.approval(call.agent.name, call.name or "", named)
        if answer.approved:
            state.approve(call)
        else:
            state.reject(call, rejection_message=answer.reason or None)


@functools.lru_cache(maxsize=1024)
def _invoker(function: Callable[..., Any], tool: str, *callers: Any) -> Any:
    """The SDK's own, as only that has `needs_approval` judge the arguments that the tool gets."""
    target = function if inspect.isroutine(function) else function.__call__  # type: ignore[operator]
    returns, blocks = result_annotation(target), not inspect.iscoroutinefunction(target)

    @functools.wraps(target)
    async def as_a_step(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, *args, **kwargs)
        return await _current.get().call(tool, call, returns, blocks=blocks)

    made = agents.function_tool(
        as_a_step, name_override=tool, strict_mode=False, allowed_callers=[*callers] or None
    )
    return made.on_invoke_tool


async def _invoke(tool: Any, context: Any, arguments: str) -> Any:
    output = tool.on_invoke_tool(context, arguments)
    output = await output if inspect.isawaitable(output) else output
    origin = isinstance(tool, agents.FunctionTool) and get_function_tool_origin(tool)
    if output is None and origin and origin.type is agents.ToolOriginType.AGENT_AS_TOOL:
        raise tarry.UsageError(
            f"The agent behind {tool.name} cannot wait for an approval, as it runs in one step. "
            f"Call tarry's run() from a function tool, with per_tool={{{tool.name!r}: False}}."
        )
    return output


def _kept(output: Any, returns: Any) -> Any:
    """The output if it would come back from the log, or else what the model is shown of it."""
    with suppress(tarry.FatalError):
        if (codec := codec_for(returns)).decode(codec.encode(output)) == output:
            return output
    if isinstance(output, _RICH_OUTPUT):
        return output.model_dump(exclude_none=True)
    if isinstance(output, list | tuple) and any(isinstance(each, _RICH_OUTPUT) for each in output):
        return [_kept(each, returns) for each in output]
    return str(output)


class _Model(agents.Model):
    def __init__(self, model: agents.Model, run: _Run) -> None:
        self._model, self._run = model, run

    def get_default_model_settings(self) -> agents.ModelSettings | None:
        return self._model.get_default_model_settings()

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return self._model.stream_response(*args, **kwargs)

    async def get_response(self, *args: Any, **kwargs: Any) -> agents.ModelResponse:
        if not tarry.in_workflow():  # an agent that is a tool has been given it
            return await self._model.get_response(*args, **kwargs)

        async def step() -> dict[str, Any]:
            response = await self._respond(args, kwargs)
            return {
                each.name: getattr(response, each.name) for each in fields(response) if each.init
            } | {
                "output": [item.to_dict(mode="json", warnings=False) for item in response.output],
                "usage": serialize_usage(response.usage),
            }

        options = {"reraise": True, "retry_if": _may_pass, **self._run.settings.model_step}
        kept = await tarry.run_step(step_name(self._run.speaker, "model"), step, **options)
        kept["output"] = Response.model_construct(output=kept["output"]).output
        return agents.ModelResponse(**kept | {"usage": deserialize_usage(kept["usage"])})

    async def _respond(self, args: Any, kwargs: Any) -> agents.ModelResponse:
        settings = self._run.settings
        if settings.stream:
            with suppress(NotImplementedError):
                if isinstance(events := self.stream_response(*args, **kwargs), AsyncIterator):
                    return await _overhear(events, settings)
                await events
        response = await self._model.get_response(*args, **kwargs)
        for item in response.output:
            await settings.write(agents.ItemHelpers.extract_text(item) or "")
        return response


async def _overhear(events: AsyncIterator[Any], settings: Settings) -> agents.ModelResponse:
    response, items = None, []
    async for event in events:
        if event.type == "response.output_text.delta":
            await settings.write(event.delta)
        elif event.type == "response.output_item.done":
            items.append(event.item)
        elif event.type == "response.completed":
            response = event.response
        elif event.type in ("response.incomplete", "response.failed", "error"):
            raise agents.ModelBehaviorError(f"The model's stream ended in {event.to_json()}")
    if response is None:
        raise ConnectionError("The model's stream ended before its response was complete.")
    counts = response.usage.to_dict() if response.usage else {}
    usage = deserialize_usage({"requests": 1, **counts})
    return agents.ModelResponse(response.output or items, usage, response.id)


def _may_pass(error: BaseException) -> bool:
    return not (isinstance(error, agents.AgentsException) or is_refusal(error))


class _Session:
    def __init__(self, session: agents.Session) -> None:
        self._session = session
        self.session_id = session.session_id
        self.session_settings = getattr(session, "session_settings", None)

    async def _call(self, method: str, *args: Any) -> Any:
        call = functools.partial(getattr(self._session, method), *args)
        return await tarry.run_step(step_name("session", method), call, type=Any)

    async def get_items(self, limit: int | None = None) -> Any:
        return await self._call("get_items", limit)

    async def add_items(self, items: list[Any]) -> None:
        await self._call("add_items", items)

    async def pop_item(self) -> Any:
        return await self._call("pop_item")

    async def clear_session(self) -> None:
        await self._call("clear_session")
