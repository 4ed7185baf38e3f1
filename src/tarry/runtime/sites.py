"""Places in the user's code, for error messages."""

import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from inspect import unwrap
from types import FrameType
from typing import Any

_MACHINERY = ("tarry", "asyncio", "contextlib")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + "/", "<frozen ")
_CONDUITS = ("anyio", "threading", "concurrent", "multiprocessing")
UNKNOWN = "an unknown line"


@lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    is_installed = "/site-packages/" in filename or "/dist-packages/" in filename
    return is_installed or filename.startswith(_STANDARD_LIBRARY)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return package_of(frame) not in _MACHINERY


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """From that frame out to the body's loop."""
    while frame is not None and frame.f_code.co_qualname != "Loop._run_ready":
        yield frame
        frame = frame.f_back


def caller(main: Any = None) -> str:
    """The user's line. If the task has none, a library's, with the line where `main` waits."""
    site = UNKNOWN
    for frame in filter(_is_users, stack(sys._getframe(1))):
        if not is_library(name := frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        if site == UNKNOWN and package_of(frame) not in _CONDUITS:
            site = f"{name}:{frame.f_lineno}"
    return site if main is None else f"{site}, under {innermost(_awaiting(main))}"


def _awaiting(coro: Any) -> Iterator[tuple[FrameType, int]]:
    while (frame := getattr(coro, "cr_frame", None)) is not None:
        yield frame, frame.f_lineno
        coro = coro.cr_await


def innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The last of the user's lines in a traceback, outside libraries if any is."""
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
    own = [each for each in lines if not is_library(each[0])] or lines
    return "{}:{}".format(*own[-1]) if own else UNKNOWN


def describe_stack(frame: FrameType | None) -> str:
    """The innermost function, and the innermost one that is no library's, if that is another."""
    places: list[str] = []
    while frame is not None:
        code = frame.f_code
        is_own = _is_users(frame) and not is_library(code.co_filename)
        if is_own or not places:
            places.append(f"{code.co_qualname} ({code.co_filename}:{frame.f_lineno})")
        if is_own:
            break
        frame = frame.f_back
    return ", called from ".join(places)


def waiting_at(coro: Any) -> str:
    return innermost(_awaiting(coro))


def defined_at(function: Callable[..., Any]) -> str:
    code = unwrap(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"
