"""Which of a function's code it only hands to `run_step`, and so never runs itself."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType


def takes_steps(target: object) -> bool:
    """`run_step`, an integration, or a helper that passes its argument on to one."""
    if type(target) is not FunctionType:
        return False
    module = str(target.__globals__.get("__name__"))
    if module.startswith("tarry."):
        return module.startswith(("tarry.runtime.closures", "tarry.contrib."))
    return "run_step" in _names(target.__code__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in _nested(code):
        yield from _names(inner)


def _nested(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def is_within(place: dis.Positions | None, calls: list[dis.Positions]) -> bool:
    if place is None or place.col_offset is None:
        return False
    start = place.lineno, place.col_offset
    return any(
        (call.lineno, call.col_offset) <= start < (call.end_lineno, call.end_col_offset)
        for call in calls
        if call.col_offset is not None
    )


def loaded_by(step: dis.Instruction, code: CodeType) -> list[str]:
    """The local names whose values it reads. From Python 3.13, one may stand for two."""
    names = list(step.argval) if type(step.argval) is tuple else [step.argval]
    if step.opname == "LOAD_DEREF":
        return names
    if "LOAD_FAST" not in step.opname or "CLEAR" in step.opname:
        return []
    cells = (*code.co_cellvars, *code.co_freevars)  # these are only passed to a closure
    return [name for name in names[step.opname.startswith("STORE") :] if name not in cells]


def run_by_the_body(code: CodeType, calls: list[dis.Positions]) -> list[CodeType]:
    """Its nested functions, but for those that nothing but these calls leads to."""
    if not calls:
        return _nested(code)
    names = {inner: inner.co_name for inner in _nested(code)}
    given: set[object] = set()
    used: set[object] = set()
    last = None  # the function that is on top of the stack
    for step in dis.get_instructions(code):
        reached = given if is_within(step.positions, calls) else used
        reached.update(loaded_by(step, code))
        if isinstance(step.argval, CodeType):
            last = step.argval
            if reached is given and last.co_name == "<lambda>":
                given.add(last)
        elif "FUNCTION" not in step.opname:
            if last is not None and step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
                names[last] = step.argval[0] if type(step.argval) is tuple else step.argval
            last = None
    used.update(names.keys() - _reached(given, names))
    return _reached(used, names)


def _reached(roots: set[object], names: dict[CodeType, str]) -> list[CodeType]:
    found = [inner for inner, name in names.items() if inner in roots or name in roots]
    for outer in found:
        found += [each for each in names if names[each] in outer.co_freevars and each not in found]
    return found
