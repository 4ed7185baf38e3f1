"""A closure with its variables as they are now, for a step that runs it later."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any

from tarry.errors import UsageError


def bound(function: Callable[..., Any]) -> Callable[..., Any]:
    """Also binds the functions that it captured from beside it, such as a helper in a loop."""
    if type(function) is partial:
        return partial(bound(function.func), *function.args, **function.keywords)
    if type(function) is FunctionType and function.__closure__:
        return _copy(function, {})
    return function


def _copy(function: FunctionType, cells: dict[int, CellType]) -> FunctionType:
    code = function.__code__
    if assigned := _assigned(code):
        raise UsageError(
            f"The function at {code.co_filename}:{code.co_firstlineno} assigns the nonlocal "
            f"{assigned!r} in a step, which no replay would do. Return the value instead."
        )
    for cell in function.__closure__ or ():
        if id(cell) not in cells:
            own = cells[id(cell)] = CellType()
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            own.cell_contents = _copy(value, cells) if _is_beside(value, function) else value
    closure = tuple(cells[id(cell)] for cell in function.__closure__ or ())
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy


def _is_beside(value: object, function: FunctionType) -> bool:
    if type(value) is not FunctionType or not value.__closure__:
        return False
    return len({each.__qualname__.rpartition("<locals>")[0] for each in (value, function)}) == 1


@lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> str | None:
    return next(_assignments(code, {*code.co_freevars}), None)


def _assignments(code: CodeType, outer: set[str]) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _assignments(step.argval, outer & {*step.argval.co_freevars})
