"""Finds, in a workflow's bytecode, the calls that would not replay alike."""

import builtins
import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tarry.runtime.sites import LIBRARIES

_IN_A_STEP = "a step"
_RANDOM = (
    "random uniform randint randrange choice choices sample shuffle getrandbits randbytes gauss "
    "normalvariate lognormvariate expovariate triangular betavariate gammavariate seed SystemRandom"
)
_PATH_IO = (
    "open read_text read_bytes write_text write_bytes iterdir glob rglob mkdir unlink touch "
    "exists is_file is_dir stat cwd"
)
_OS_IO = (
    "system popen open listdir scandir walk stat remove unlink rename replace mkdir makedirs rmdir "
    "getpid fork"
)
# Module, the names in it, and what to use instead. docs/determinism.md lists the same.
FORBIDDEN = [
    ("time", "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns", "tarry.now()"),
    ("time", "process_time process_time_ns thread_time clock_gettime", "tarry.now()"),
    ("time", "sleep", "await tarry.sleep()"),
    ("datetime", "datetime.now datetime.utcnow datetime.today date.today", "tarry.now()"),
    ("random", _RANDOM, "tarry.random()"),
    ("uuid", "uuid1 uuid4 uuid6 uuid7", "tarry.uuid4()"),
    ("secrets", "token_bytes token_hex token_urlsafe choice randbelow randbits", _IN_A_STEP),
    ("os", f"urandom {_OS_IO}", _IN_A_STEP),
    ("builtins", "open input", _IN_A_STEP),
    ("pathlib", " ".join(f"Path.{name}" for name in _PATH_IO.split()), _IN_A_STEP),
    ("shutil", "copy copy2 copyfile copytree move rmtree", _IN_A_STEP),
    ("tempfile", "mkstemp mkdtemp TemporaryFile NamedTemporaryFile TemporaryDirectory", _IN_A_STEP),
    ("subprocess", "run call check_call check_output Popen", _IN_A_STEP),
    ("socket", "socket create_connection getaddrinfo gethostbyname gethostname", _IN_A_STEP),
    ("threading", "Thread Timer", _IN_A_STEP),
    ("sqlite3", "connect", _IN_A_STEP),
    ("urllib.request", "urlopen", _IN_A_STEP),
    ("requests", "get post put patch delete head request Session", _IN_A_STEP),
    ("httpx", "get post put patch delete head request Client AsyncClient", _IN_A_STEP),
]
# These read the clock or the system's entropy only when they are given nothing.
FORBIDDEN_BARE = [
    ("random", "Random", "tarry.random(), or give it a seed"),
    ("time", "localtime gmtime ctime asctime", "tarry.now()"),
]
_PATH_ONLY_METHODS = {"read_text", "read_bytes", "write_text", "write_bytes"}
_NOTHING = object()


def scan(workflow: Callable[..., Any]) -> str | None:
    """Describes the first forbidden call in the workflow or in a helper that it names."""
    always, when_bare = _resolve_all(FORBIDDEN), _resolve_all(FORBIDDEN_BARE)
    package = workflow.__module__.partition(".")[0]
    functions = [inspect.unwrap(workflow)]
    for function in functions:
        for used, site, bare in _references(function.__code__, _names_of(function)):
            for forbidden, name, instead in always + when_bare if bare else always:
                if _is(used, forbidden):
                    return (
                        f"The workflow calls {name} at {site}, which would not replay alike. "
                        f"Use {instead}."
                    )
            for helper in _helpers(used):
                if helper not in functions and _is_users(helper, package):
                    functions.append(helper)
    return None


def _resolve_all(table: list[tuple[str, str, str]]) -> list[tuple[Any, str, str]]:
    found = []
    for module, names, instead in table:
        for name in names.split():
            # Code can only name a module that is imported, or import it, which is matched by name.
            full = name if module == "builtins" else f"{module}.{name}"
            found.append((full, full, instead))
            target: Any = sys.modules.get(module, _NOTHING)
            for part in name.split("."):
                target = _attribute(target, part)
            if callable(target):
                found.append((target, full, instead))
    return found


class _Unimported(str):
    """The dotted name of something that the code imports as it runs."""


def _is(used: Any, forbidden: Any) -> bool:
    if isinstance(forbidden, str):
        return type(used) is _Unimported and used == forbidden
    # Each look-up of a bound method makes a new object.
    return used is forbidden or (inspect.isroutine(used) and used == forbidden)


def _attribute(owner: Any, name: str) -> Any:
    if type(owner) is _Unimported:
        return _Unimported(f"{owner}.{name}")
    if type(owner) is ModuleType:
        return vars(owner).get(name, _NOTHING)
    with suppress(Exception):
        if issubclass(type(owner), type):
            return getattr(owner, name)
        return inspect.getattr_static(owner, name)  # runs no property and wakes no proxy
    return _NOTHING


def _helpers(used: Any) -> Iterator[FunctionType]:
    kind = type(used)
    if issubclass(kind, type):
        for method in ("__init__", "__post_init__"):
            yield from _helpers(inspect.getattr_static(used, method, None))
    elif kind is FunctionType:
        yield used
        yield from _helpers(getattr(used, "__wrapped__", None))
    elif kind in (staticmethod, classmethod) or kind.__name__ == "method":
        yield from _helpers(used.__func__)
    elif kind is partial:
        yield from _helpers(used.func)
    elif kind.__name__ == "_lru_cache_wrapper":
        yield from _helpers(used.__wrapped__)


def _is_users(function: FunctionType, package: str) -> bool:
    own = str(function.__globals__.get("__name__")).partition(".")[0]
    if own == "tarry" or own in sys.stdlib_module_names:
        return False
    return own == package or not function.__code__.co_filename.startswith(LIBRARIES)


def _names_of(function: FunctionType) -> dict[str, Any]:
    names = vars(builtins) | function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            names[name] = cell.cell_contents
        except ValueError:
            names.pop(name, None)
    return names


def _references(code: CodeType, outer: dict[str, Any]) -> Iterator[tuple[Any, str, bool]]:
    """Each object that the code names: where, and whether it is called with no arguments."""
    own = {*code.co_varnames, *code.co_cellvars}
    names = {name: value for name, value in outer.items() if name not in own}
    skipped = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")
    instructions = [each for each in dis.get_instructions(code) if each.opname not in skipped]
    value = module = _NOTHING
    for this, following in zip(instructions, instructions[1:], strict=False):  # noqa: RUF007
        op, argument = this.opname, this.argval
        name = argument[-1] if "FAST" in op and isinstance(argument, tuple) else argument
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in op:
            if op.startswith("STORE_FAST") and value is not _NOTHING:
                names[argument[0]] = value
            value = names.get(name, _NOTHING)
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            value = _attribute(value, name)
            if value is _NOTHING and name in _PATH_ONLY_METHODS:
                value = _Unimported(f"pathlib.Path.{name}")
        elif op == "IMPORT_NAME":
            bound = name if following.opname == "IMPORT_FROM" else name.partition(".")[0]
            value = module = sys.modules.get(bound) or _Unimported(bound)
        elif op == "IMPORT_FROM":
            value = _attribute(module, name)
        else:
            if op in ("STORE_FAST", "STORE_DEREF") and value is not _NOTHING:
                names[name] = value
            value = _NOTHING
        if value is not _NOTHING and not op.startswith("IMPORT"):
            line = this.positions.lineno if this.positions else code.co_firstlineno
            bare = following.opname == "CALL" and following.argval == 0
            yield value, f"{code.co_filename}:{line}", bare
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _references(constant, names)
