"""Reads from a function's bytecode which objects it names and calls, without running any of it."""

import builtins
import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeGuard

from tarry.runtime.lint import handed

UNKNOWN = object()
_PATH_ONLY_METHODS = {"read_text", "read_bytes", "write_text", "write_bytes"}
_PLUMBING = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")


class Unimported(str):
    """The dotted name of something that the code imports as it runs."""


class Instance(NamedTuple):
    """Some object of this class."""

    cls: type


class Call(NamedTuple):
    positional: int | None = 0  # None when the arguments are spread with * or **
    keywords: tuple[str, ...] = ()


class Reference(NamedTuple):
    target: Any
    site: str
    call: Call | None  # None where it is only named


def is_class(value: Any) -> TypeGuard[type]:
    return issubclass(type(value), type)  # isinstance() would wake a lazy proxy


def attribute(owner: Any, name: str) -> Any:
    """What `owner.name` is. A method, or a property's getter, comes bound to its owner."""
    if type(owner) is Unimported:
        return Unimported(f"{owner}.{name}")
    if type(owner) is ModuleType:
        return vars(owner).get(name, UNKNOWN)
    with suppress(Exception):
        if is_class(owner):
            return getattr(owner, name)
        cls = owner.cls if type(owner) is Instance else type(owner)
        found = inspect.getattr_static(cls if type(owner) is Instance else owner, name)
        if found is not inspect.getattr_static(cls, name, UNKNOWN):
            return found
        method = found.fget if type(found) is property else found
        return MethodType(method, owner) if type(method) is FunctionType else getattr(cls, name)
    return UNKNOWN


def references(function: FunctionType, owner: Any = UNKNOWN) -> Iterator[Reference]:
    """For a method, `owner` is its `self` or `cls`."""
    code, outer, local = function.__code__, vars(builtins) | function.__globals__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            local[name] = cell.cell_contents
    with suppress(Exception):  # from Python 3.14, annotations are evaluated here
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            hint = function.__annotations__.get(name)
            hint = outer.get(hint) if type(hint) is str else hint
            if is_class(hint):
                local[name] = Instance(hint)
    if owner is not UNKNOWN and code.co_argcount:
        local[code.co_varnames[0]] = owner
    return _Reader(code, outer, local).read()


class _Reader:
    def __init__(self, code: CodeType, outer: dict[str, Any], local: dict[str, Any]) -> None:
        self.code, self.outer, self.local = code, outer, local
        self.steps = [each for each in dis.get_instructions(code) if each.opname not in _PLUMBING]
        self.module: Any = UNKNOWN

    def read(self) -> Iterator[Reference]:
        """All but what the code only gives to steps."""
        found = [*self._own()]
        given = [place for place, each in found if each.call and handed.takes_steps(each.target)]
        for place, each in found:
            if each.call is not None or not handed.is_within(place, given):
                yield each
        for inner in handed.run_by_the_body(self.code, given):
            shared = {name: self.local.get(name, UNKNOWN) for name in inner.co_freevars}
            yield from _Reader(inner, self.outer, shared).read()

    def _own(self) -> Iterator[tuple[dis.Positions, Reference]]:
        # A call starts at the same place in the source as what it calls, and `a / b` as `a` does.
        starting_at: dict[tuple[int | None, int | None], Any] = {}
        value = UNKNOWN
        for index, step in enumerate(self.steps):
            op, place = step.opname, step.positions or dis.Positions()
            start = place.lineno, place.col_offset
            site = f"{self.code.co_filename}:{place.lineno or self.code.co_firstlineno}"
            left = UNKNOWN if place.col_offset is None else starting_at.get(start, UNKNOWN)
            if op in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
                if left is not UNKNOWN:
                    yield place, Reference(left, site, self._call(index))
                value = starting_at[start] = Instance(left) if is_class(left) else UNKNOWN
            elif op == "BINARY_OP" and step.argrepr == "/":
                cls = left.cls if type(left) is Instance else type(left)
                value = starting_at[start] = Instance(cls) if issubclass(cls, Path) else UNKNOWN
            elif op.startswith("IMPORT"):
                value = self._imported(index)
            elif loaded := self._load_or_store(step, value):
                starting_at[start], value = loaded[0], loaded[-1]
                known = (each for each in loaded if each is not UNKNOWN)
                yield from ((place, Reference(each, site, None)) for each in known)
            else:
                value = UNKNOWN

    def _load_or_store(self, step: dis.Instruction, value: Any) -> list[Any]:
        """What the instruction loads."""
        op = step.opname
        names = list(step.argval) if type(step.argval) is tuple else [step.argval]
        if op in ("LOAD_GLOBAL", "LOAD_NAME"):
            return [self.outer.get(names[0], UNKNOWN)]
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            found = UNKNOWN if value is UNKNOWN else attribute(value, names[0])
            is_call = op == "LOAD_METHOD" or "NULL|self" in step.argrepr
            if value is UNKNOWN and is_call and names[0] in _PATH_ONLY_METHODS:
                found = getattr(Path, names[0])
            return [found]
        if op.startswith(("STORE_FAST", "STORE_DEREF")):
            self.local[names[0]] = value
        return [self.local.get(name, UNKNOWN) for name in handed.loaded_by(step, self.code)]

    def _call(self, index: int) -> Call:
        step, before = self.steps[index], self.steps[index - 1]
        if step.opname == "CALL_FUNCTION_EX":
            return Call(None)
        named = step.opname == "CALL_KW" or before.opname == "KW_NAMES"
        keywords = self.code.co_consts[before.arg or 0] if named else ()
        return Call(step.argval - len(keywords), keywords)

    def _imported(self, index: int) -> Any:
        name = self.steps[index].argval
        if self.steps[index].opname == "IMPORT_FROM":
            return attribute(self.module, name)
        level, wanted = (step.argval for step in self.steps[index - 2 : index])
        try:
            name = resolve_name("." * level + name, self.outer.get("__package__"))
        except ImportError:
            self.module = UNKNOWN
        else:
            name = name if wanted else name.partition(".")[0]
            self.module = sys.modules.get(name) or Unimported(name)
        return self.module
