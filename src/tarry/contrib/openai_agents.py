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
from agents.function_schema import function_schema
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.tool import get_function_tool_origin
from agents.tool_context import ToolContext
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
    stream: bool | str | None = None,
    model_step: _Options | None = None,
    tool_step: _Options | None = None,
    per_tool: Mapping[str, _Options | Literal[False]] | None = None,
    **options: Any,
) -> agents.RunResult:
    """`Runner.run`, whose other options it takes. Outside a workflow, it is only that."""
    stream = _current.get(None) is None if stream is None else stream  # not for a guardrail's run
    settings = Settings(on_approval, approval_timeout, stream, model_step or {}, tool_step or {})
    if not tarry.in_workflow():
        return await agents.Runner.run(agent, input, **options)
    given = options.get("run_config") or {}
    config = agents.RunConfig(**given) if isinstance(given, dict) else given
    if isinstance(input, agents.RunState) or config.sandbox:
        raise tarry.UsageError("In a workflow, an agent takes neither a RunState nor a sandbox.")
    _check(per_tool or {}, agent, settings)
    token = _current.set(durable := _Run(settings, per_tool or {}, config))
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
        if durable.guarded and stream:
            held = [item for item in result.new_items if item.agent.name in durable.guarded]
            text = agents.ItemHelpers.text_message_outputs(held)
            await tarry.run_step(step_name(durable.speaker, "text"), lambda: settings.write(text))
        return result
    finally:
        _current.reset(token)


def _check(per_tool: Mapping[str, Any], agent: agents.Agent[Any], settings: Settings) -> None:
    """Later, the SDK would take a mistake for the tool's own error, and only tell the model."""
    for name, own in per_tool.items():
        settings.for_tool(None, {} if own is False else own)
        is_open = agent.handoffs or agent.mcp_servers  # so more tools may turn up
        if not is_open and all(tool.name != name for tool in agent.tools):
            raise tarry.UsageError(f"per_tool names {name!r}, which is no tool of {agent.name}.")


class _Run(agents.ModelProvider):
    """Makes the durable copy of each agent that a run meets."""

    def __init__(
        self, settings: Settings, per_tool: Mapping[str, Any], config: agents.RunConfig
    ) -> None:
        self.settings, self._per_tool, self._provider = settings, per_tool, config.model_provider
        self.guarded: set[str] = set()  # agents whose text waits until guardrails have passed it
        self._guards_all = bool(config.input_guardrails or config.output_guardrails)
        self._options: dict[tuple[str, str], _Options] = {}
        self._output_type: Any = None
        self._copies: dict[int, agents.Agent[Any]] = {}
        self.speaker = ""

    def agent(self, given: agents.Agent[Any]) -> agents.Agent[Any]:
        original = vars(given).get("tarry_original", given)  # as of an earlier `last_agent`
        self.speaker, self._output_type = original.name, original.output_type
        self._guards_all |= bool(original.input_guardrails or original.output_guardrails)
        self.guarded |= {original.name} if self._guards_all else set()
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
        function, own = getattr(tool, "__wrapped__", None), self._per_tool.get(tool.name, {})
        if isinstance(tool, _HOSTED) or (own is False and function):
            return tool
        if own is False:
            raise tarry.UsageError(
                f"The tool {tool.name} cannot be part of the body, as each replay would run it "
                "again. Only one made by function_tool can, if it calls steps or tarry's run()."
            )
        if not isinstance(tool, agents.FunctionTool | agents.CustomTool):
            raise tarry.UsageError(
                f"The tool {tool.name} is a {type(tool).__name__}, which each replay would run "
                "again. Make it a function tool."
            )

        async def invoke(context: Any, arguments: str) -> Any:
            """What an agent in it spends goes by way of the log."""
            apart = copy.copy(context)
            apart.usage = agents.Usage()

            async def work() -> list[Any]:
                output = _kept(await _invoke(tool, apart, arguments), Any)
                return [output, serialize_usage(apart.usage) if apart.usage.requests else None]

            output, spent = await self.call(tool.name, context.tool_call_id, work)
            context.usage.add(deserialize_usage(spent or {}))
            return output

        times_out = {"cancellable": True} if getattr(tool, "timeout_seconds", None) else {}
        self._options[self.speaker, tool.name] = times_out | self.settings.for_tool(function, own)
        if function and "tarry_invoker" not in vars(tool):
            vars(tool)["tarry_invoker"] = _invoker(function, tool)
        made = copy.copy(tool)
        made.on_invoke_tool = vars(tool)["tarry_invoker"] if function else invoke
        return copy.copy(made)  # which gives the invoker this tool's error handler

    def _server(self, server: Any) -> Any:
        async def list_tools(*args: Any, **kwargs: Any) -> Any:
            name = step_name(self.speaker, "list_tools", server.name)
            listing = functools.partial(server.list_tools, *args, **kwargs)
            return await tarry.run_step(name, listing, type=list[Tool], reraise=True)

        async def call_tool(name: str, arguments: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(server.call_tool, name, arguments, *args, **kwargs)
            return await self.call(name, arguments, call, CallToolResult)

        made = copy.copy(server)
        made.list_tools, made.call_tool = list_tools, call_tool
        return made

    async def call(
        self,
        tool: str,
        key: Any,
        function: Callable[[], Any],
        returns: Any = Any,
        *,
        blocks: bool = False,
    ) -> Any:
        if returns is None and isinstance(self._output_type, type):  # it may be the final output
            returns = self._output_type | list[Any] | dict[str, Any]
        is_typed = returns not in (None, Any) and codec_for(returns).can_store
        returns = returns | str if is_typed else Any

        def in_a_thread() -> Any:
            return _kept(function(), returns)

        async def on_the_loop() -> Any:
            return _kept(await function(), returns)

        # The SDK tells the model of a tool's error, so it is retried only if it asks to be.
        options: dict[str, Any] = {
            "key": key,
            "reraise": True,
            "retry_if": lambda error: isinstance(error, tarry.RetryableError),
        }
        own = self._options.get((self.speaker, tool))
        options |= own or self.settings.for_tool(None, self._per_tool.get(tool) or {})
        name, step = step_name(self.speaker, "tool", tool), in_a_thread if blocks else on_the_loop
        return await tarry.run_step(name, step, type=returns, **options)

    async def decide(self, state: agents.RunState[Any], call: agents.ToolApprovalItem) -> None:
        arguments: Any = call.arguments or "{}"
        with suppress(ValueError):
            arguments = json.loads(arguments)
        named = arguments if isinstance(arguments, dict) else {"input": call.arguments}
        who = call.agent.name, call.name or "", call.call_id or ""
        answer, _ = await self.settings.approval(*who, named)
        if answer.approved:
            state.approve(call)
        else:
            state.reject(call, rejection_message=answer.reason or None)


def _invoker(function: Callable[..., Any], tool: Any) -> Any:
    """The SDK's own, as only that has `needs_approval` judge the arguments that the tool gets."""
    target = function if inspect.isroutine(function) else function.__call__  # type: ignore[operator]
    returns, blocks = result_annotation(target), not inspect.iscoroutinefunction(target)
    schema = function_schema(target, use_docstring_info=False, strict_json_schema=False)
    name, is_added = tool.name, not schema.takes_context

    @functools.wraps(target)
    async def as_a_step(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, *args[is_added:], **kwargs)
        return await _current.get().call(name, args[0].tool_call_id, call, returns, blocks=blocks)

    if is_added:  # the context has the call's id
        first = inspect.Parameter("tarry_context", inspect.Parameter.POSITIONAL_ONLY)
        declared = schema.signature.replace(
            parameters=[first, *schema.signature.parameters.values()]
        )
        vars(as_a_step)["__signature__"] = declared
        as_a_step.__annotations__ = {first.name: ToolContext, **target.__annotations__}

    made = agents.function_tool(
        as_a_step, name_override=name, strict_mode=False, allowed_callers=tool.allowed_callers
    )
    return made.on_invoke_tool


async def _invoke(tool: Any, context: Any, arguments: str) -> Any:
    output = tool.on_invoke_tool(context, arguments)
    output = await output if inspect.isawaitable(output) else output
    origin = isinstance(tool, agents.FunctionTool) and get_function_tool_origin(tool)
    if output is None and origin and origin.type is agents.ToolOriginType.AGENT_AS_TOOL:
        raise tarry.UsageError(
            f"The agent behind {tool.name} cannot wait for an approval, as it runs in one step. "
            "Write a function tool that calls tarry's run(), and give it False in per_tool."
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
        if not (settings := self._run.settings).stream or self._run.guarded:
            return await self._model.get_response(*args, **kwargs)
        usual = kwargs.get("model_settings")  # a plain request would have its usage told
        counting = {"model_settings": agents.ModelSettings(include_usage=True).resolve(usual)}
        with suppress(NotImplementedError):
            if isinstance(
                events := self.stream_response(*args, **kwargs | counting), AsyncIterator
            ):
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
        elif event.type == "response.incomplete":
            raise agents.ModelBehaviorError(
                f"Its response is incomplete: {event.response.incomplete_details}"
            )
        elif event.type in ("response.failed", "error"):
            raise ConnectionError(
                f"The model failed: {getattr(getattr(event, 'response', 0), 'error', event)}"
            )
    if response is None:
        raise ConnectionError("The model's stream ended before its response was complete.")
    counts = response.usage.to_dict() if response.usage else {}
    usage = deserialize_usage({"requests": 1, **counts})
    return agents.ModelResponse(
        response.output or items, usage, None if response.id == FAKE_RESPONSES_ID else response.id
    )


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
