"""What a framework in this process, such as Django, needs around every step."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple

from tarry.runtime.current import StepInfo


class Framework(NamedTuple):
    around_plain: Callable[[StepInfo], AbstractContextManager[None]]  # in its thread or process
    around_async: Callable[[StepInfo], AbstractAsyncContextManager[None]]  # on the worker's loop
    set_up: str  # "module:function", for a child process to call before it imports a step


FRAMEWORKS: list[Framework] = []
