"""Exceptions as data. One comes back as its own class if that is imported, without running it."""

import traceback
from contextlib import suppress
from typing import Any

from msgspec import Struct

from tarry.codec import wire
from tarry.errors import RemoteError, TarryError, WorkflowRunFailedError

_TEXT_CHARACTERS = 64_000
_CHAIN_DEPTH = 8
_GROUP_MEMBERS = 32
_NOTE = "Original traceback:\n"


class Failure(Struct, array_like=True):
    module: str
    name: str
    message: str
    traceback: str
    args: bytes | None = None
    attributes: dict[str, bytes] = {}
    cause: "Failure | None" = None
    members: "list[Failure]" = []

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


def capture(error: BaseException, depth: int = 0) -> Failure:
    kind = type(error)
    failure = Failure(kind.__module__, kind.__qualname__, _text(_message(error)), "")
    if depth == 0:
        failure.traceback = _text("".join(traceback.format_exception(error)))
    failure.args = _storable(error.args)
    attributes = dict(vars(error))
    if isinstance(error, OSError) and error.filename is not None:
        attributes["filename"] = error.filename
    for name, value in attributes.items():
        if not name.startswith("__") and (data := _storable(value)):
            failure.attributes[name] = data
    if depth < _CHAIN_DEPTH:
        if error.__cause__ is not None:
            failure.cause = capture(error.__cause__, depth + 1)
        if isinstance(error, BaseExceptionGroup):
            failure.message = _text(error.message)
            members = error.exceptions[:_GROUP_MEMBERS]
            failure.members = [capture(member, depth + 1) for member in members]
    return failure


def restore(failure: Failure) -> BaseException:
    error = _rebuild(failure) or RemoteError(failure.message, name=failure.short_name)
    if failure.cause is not None:
        error.__cause__ = restore(failure.cause)
        if isinstance(error, WorkflowRunFailedError):
            error.error = error.__cause__
    if failure.traceback:
        error.add_note(_NOTE + failure.traceback.rstrip())
    return error


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return f"<unprintable {type(error).__name__}>"


def _text(text: str) -> str:
    if len(text) > _TEXT_CHARACTERS:
        text = f"{text[: _TEXT_CHARACTERS // 2]}…{text[-_TEXT_CHARACTERS // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _storable(value: Any) -> bytes | None:
    with suppress(Exception):
        data, erased = wire.encode(value)
        if not erased and len(data) <= _TEXT_CHARACTERS:
            return data
    return None


def _imported_class(failure: Failure) -> type[BaseException] | None:
    """Looks among the classes that exist, so that stored data never chooses an import."""
    found = None
    classes: list[type[BaseException]] = [BaseException]
    for kind in classes:
        classes += type.__subclasses__(kind)
        if kind.__qualname__ != failure.name:
            continue
        if kind.__module__ == failure.module or (
            found is None and _same_script(kind.__module__, failure.module)
        ):
            found = kind
    return found


def _same_script(here: str, there: str) -> bool:
    """A file is `__main__` when it is run, and has its own name under `tarry worker`."""
    return (
        "__main__" in (here, there) and "." not in here + there and "builtins" not in (here, there)
    )


def _rebuild(failure: Failure) -> BaseException | None:
    kind: Any = _imported_class(failure)
    if kind is None:
        return None
    try:
        if issubclass(kind, BaseExceptionGroup):
            members = [restore(member) for member in failure.members]
            group: BaseException = BaseExceptionGroup.__new__(kind, failure.message, members)
            return group
        args = (failure.message,) if failure.args is None else wire.decode(failure.args)
        # The nearest built-in class sets fields such as errno; the class's own code does not run.
        native: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error: BaseException = native.__new__(kind, *args)
        native.__init__(error, *args)
        for name, data in failure.attributes.items():
            with suppress(TarryError, AttributeError):
                object.__setattr__(error, name, wire.decode(data))
        str(error)
    except Exception:  # the class needs state that could not be stored
        return None
    return error
