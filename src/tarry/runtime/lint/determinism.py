"""Finds, in a workflow and its helpers, the calls that would not replay alike."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from tarry.runtime.lint.references import (
    UNKNOWN,
    Call,
    Instance,
    Reference,
    Unimported,
    attribute,
    is_class,
    references,
)
from tarry.runtime.sites import is_library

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
    "getcwd getpid fork"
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
    ("os", "path.exists path.isfile path.isdir path.getsize path.getmtime", _IN_A_STEP),
    ("glob", "glob iglob", _IN_A_STEP),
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
_RUN_BY_USING_A_CLASS = "__init__ __post_init__ __enter__ __exit__ __aenter__ __aexit__"
_Table = dict[Any, tuple[str, str]]


def scan(workflow: Callable[..., Any]) -> str | None:
    """Describes the first forbidden call in the workflow or in a helper that it names."""
    always, when_bare = _resolve(FORBIDDEN), _resolve(FORBIDDEN_BARE)
    package = str(workflow.__module__).partition(".")[0]
    own = inspect.unwrap(workflow)
    queue, seen = list(_functions(workflow)), set()
    for function, owner in queue:
        if function in seen or not (function is own or _is_users(function, package)):
            continue
        seen.add(function)
        for reference in references(function, owner):
            for target, site, call in (reference, *_implied(reference)):
                if is_class(target) and call is None:  # as in isinstance(), or Payload.wait()
                    continue
                if found := _find(target, always) or (call == Call() and _find(target, when_bare)):
                    return (
                        f"The workflow calls {found[0]} at {site}, which would not replay alike. "
                        f"Use {found[1]}."
                    )
                queue += _functions(target)
    return None


def _resolve(table: list[tuple[str, str, str]]) -> _Table:
    """Code can only name a module that is imported, or import it, which is matched by name."""
    found: _Table = {}
    for module, names, instead in table:
        for name in names.split():
            full = name if module == "builtins" else f"{module}.{name}"
            target = reduce(attribute, name.split("."), sys.modules.get(module, UNKNOWN))
            found[full] = full, instead
            if callable(target):
                found.setdefault(_key(target), (full, instead))
    return found


def _key(target: Any) -> Any:
    # Each look-up of a bound method makes a new object, and users' objects may not be hashable.
    return target if type(target) in (Unimported, BuiltinFunctionType, MethodType) else id(target)


def _find(target: Any, table: _Table) -> tuple[str, str] | None:
    unbound = target.__func__ if type(target) is MethodType else target
    return table.get(_key(target)) or table.get(_key(unbound))


def _implied(reference: Reference) -> Iterator[Reference]:
    """What runs on the reference's behalf."""
    target, site, call = reference
    if type(target) is partial:
        yield Reference(target.func, site, call and Call(None))
    elif call is None:
        return
    elif is_class(target):
        yield from (Reference(each, site, Call()) for each in _default_factories(target, call))
        for name in _RUN_BY_USING_A_CLASS.split():
            method = attribute(Instance(target), name)
            if not _is_generated(method):
                yield Reference(method, site, None)
    elif attribute(target, "find_nondeterminism") is not UNKNOWN:  # a workflow, run in place
        yield Reference(attribute(target, "function"), site, None)
    else:
        yield Reference(attribute(target, "__call__"), site, None)


def _is_generated(method: Any) -> bool:
    """A dataclass's __init__ names every default factory, needed or not."""
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename.startswith(("<string>", "<attrs "))


def _default_factories(cls: type, call: Call) -> Iterator[Any]:
    """Those of a dataclass's or a model's fields that the call leaves out."""
    if call.positional is None:
        return
    given, fields = set(call.keywords), attribute(cls, "__pydantic_fields__")
    if dataclasses.is_dataclass(cls):
        fields = {field.name: field for field in dataclasses.fields(cls)}
        in_order = [name for name, field in fields.items() if field.init and not field.kw_only]
        given.update(in_order[: call.positional])
    for name, field in fields.items() if type(fields) is dict else ():
        if name not in given and getattr(field, "alias", None) not in given:
            yield field.default_factory


def _functions(target: Any, owner: Any = UNKNOWN) -> Iterator[tuple[FunctionType, Any]]:
    kind = type(target)
    if kind is MethodType:
        yield from _functions(target.__func__, target.__self__)
    elif kind is FunctionType or kind.__name__ == "_lru_cache_wrapper":
        if kind is FunctionType:
            yield target, owner
        yield from _functions(getattr(target, "__wrapped__", None), owner)


def _is_users(function: FunctionType, package: str) -> bool:
    own = str(function.__globals__.get("__name__")).partition(".")[0]
    if own == "tarry":
        return False
    return own == package or not is_library(function.__code__.co_filename)
