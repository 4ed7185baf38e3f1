"""What the integrations with agent frameworks share: approvals, and where text goes."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tarry
from tarry.errors import UsageError
from tarry.model import durations, limits
from tarry.runtime.definitions import check_defaults

__all__ = ["Approval", "ApprovalRequest"]

_WORTH_A_RETRY = (408, 409, 425, 429)


@dataclass
class Approval(tarry.BaseHook):
    """The answer to an `ApprovalRequest`. The model is told the reason for a refusal."""

    approved: bool
    reason: str = ""


@dataclass(frozen=True)
class ApprovalRequest:
    """A tool call that waits for an `Approval` on its token."""

    token: str
    agent: str
    tool: str
    arguments: dict[str, Any]


OnApproval = Callable[[ApprovalRequest], Any]


@dataclass(frozen=True)
class Settings:
    on_approval: OnApproval | None = None
    approval_timeout: tarry.Duration | None = None
    stream: bool | str = True
    model_step: Mapping[str, Any] = field(default_factory=dict)
    tool_step: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.on_approval is None or callable(self.on_approval)):
            raise UsageError(f"on_approval takes a function, not {self.on_approval!r:.80}.")
        if not isinstance(self.stream, bool):
            limits.check_name("stream namespace", self.stream)
        self._seconds_to_approve()
        check_defaults("model_step", self.model_step)
        check_defaults("tool_step", self.tool_step)

    def _seconds_to_approve(self) -> float | None:
        limit = self.approval_timeout
        return None if limit is None else durations.length_in_seconds("approval_timeout", limit)

    async def write(self, text: str) -> None:
        if text and self.stream:
            namespace = None if self.stream is True else self.stream
            await tarry.get_writable(namespace=namespace).write(text)

    def for_tool(self, function: object, own: Mapping[str, Any]) -> dict[str, Any]:
        """A tool whose function is a step keeps that step's options."""
        of_step = function.options if isinstance(function, tarry.Step) else {}
        return {**self.tool_step, **of_step, **check_defaults("A tool's own setting", own)}

    async def approval(
        self, agent: str, tool: str, call_id: str, arguments: dict[str, Any]
    ) -> tuple[Approval, dict[str, Any]]:
        """With the arguments that were shown, which a default may since have changed."""
        async with Approval.wait(
            metadata={"agent": agent, "tool": tool, "arguments": arguments}
        ) as hook:
            request = ApprovalRequest(hook.token, agent, tool, arguments)
            name = step_name(agent, "ask", tool)
            shown = await tarry.run_step(name, lambda: self._announce(request), key=call_id)
            try:
                async with asyncio.timeout(self._seconds_to_approve()):
                    return await hook, shown
            except TimeoutError:
                in_time = await hook.close()  # its sender has been told that it counts
                return [*in_time, Approval(False, "Nobody approved this in time.")][0], shown

    async def _announce(self, request: ApprovalRequest) -> dict[str, Any]:
        await tarry.get_writable(namespace="approvals").write(request)
        if self.on_approval is not None:
            told = await asyncio.to_thread(self.on_approval, request)  # it may block
            if inspect.isawaitable(told):
                await told
        return request.arguments


def step_name(*parts: str) -> str:
    return re.sub(r"[/\s]", "_", ":".join(parts))


def is_refusal(error: BaseException) -> bool:
    """Whether a provider has said that the request itself is at fault."""
    status = getattr(error, "status_code", None)
    return isinstance(status, int) and 400 <= status < 500 and status not in _WORTH_A_RETRY
