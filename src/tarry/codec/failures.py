"""Exceptions as data. One comes back as its own class if that is imported, without running it."""

import traceback
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from itertools import starmap
from types import MemberDescriptorType
from typing import Any

from msgspec import convert, to_builtins

from tarry.codec import annotations, custom, decoding, encoding, homes
from tarry.codec.adapting import Adapter
from tarry.codec.forms import form_of
from tarry.codec.roster import Roster
from tarry.errors import (
    ArgumentError,
    RemoteError,
    SerializationError,
    TarryError,
    WorkflowRunFailedError,
)
from tarry.model.failure import Failure

_TEXT_CHARACTERS = 64_000
_CHAIN_DEPTH = 8
_GROUP_MEMBERS = 32
_set = object.__setattr__  # as an exception may be frozen
_NOTE = "Original traceback:\n"
_RENAMED = {("tarry.codec.signature", "_BadCall"): ArgumentError}  # since format 1
_CLASSES = "__classes__"  # among the attributes: where those of their values are defined
keeps_classes = ContextVar("tarry.keeps_classes", default=True)  # format 1 did not
_inside_an_error = ContextVar("tarry.inside_an_error", default=False)


def capture(error: BaseException, depth: int = 0) -> Failure:
    kind = type(error)
    failure = Failure(kind.__module__, kind.__qualname__, _text(_message(error)), "")
    if depth == 0:
        failure.traceback = _text("".join(traceback.format_exception(error)))
    classes: dict[type, None] = {}
    failure.args = _storable(error.args, kind, classes)
    for name, value in (_slots(error) | vars(error)).items():
        if not name.startswith("__") and (data := _storable(value, kind, classes)):
            failure.attributes[name] = data
    if classes:
        places = [[each.__module__, each.__qualname__] for each in classes]
        failure.attributes[_CLASSES] = encoding.encode(places)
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
        _set(error, "__cause__", cause := restore(failure.cause))
        if isinstance(error, WorkflowRunFailedError):
            error.error = cause
    if failure.traceback:
        _set(error, "__notes__", [_NOTE + failure.traceback.rstrip()])
    return error


def _roster(kind: type, classes: Iterable[type]) -> Roster:
    """With the classes that the exception's own annotations name, which may be local ones."""
    named = [*filter(form_of, annotations.survey(kind).classes[1:]), *classes]
    return Roster(dict.fromkeys(named)) if named else encoding.NO_CLASSES


def _read(data: bytes, roster: Roster) -> Any:
    adapter = Adapter(roster, "an exception", by_alias=False)
    value = adapter.read(data)
    if adapter.bare:
        raise SerializationError("A class in the exception is not imported.")
    return value


def _slots(error: BaseException) -> dict[str, Any]:
    """State outside `__dict__`, such as an OSError's filename or an ImportError's name."""
    return {
        name: value
        for kind in type(error).__mro__
        for name, member in vars(kind).items()
        if type(member) is MemberDescriptorType and name not in ("exceptions", "obj")
        if (value := getattr(error, name, None)) is not None
    }


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except (Exception, SystemExit):
        return f"<unprintable {type(error).__name__}>"


def _text(text: str) -> str:
    if len(text) > _TEXT_CHARACTERS:
        text = f"{text[: _TEXT_CHARACTERS // 2]}…{text[-_TEXT_CHARACTERS // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _storable(value: Any, kind: type, classes: dict[type, None]) -> bytes | None:
    """Notes the classes in the value that a reader must look up."""
    entered = _inside_an_error.set(True)
    try:
        data = (finder := encoding.Encoder(encoding.NO_CLASSES)).encode(value)
        if found := dict.fromkeys(map(type, finder.strangers)):
            roster = _roster(
                kind, (c for c in found if homes.class_at(c.__module__, c.__qualname__))
            )
            if (
                not (keeps_classes.get() and found.keys() <= roster.names.keys())
                or Roster(found).has_secret
            ):
                return None
            _read(data, roster)
    except Exception:
        return None
    finally:
        _inside_an_error.reset(entered)
    if len(data) > _TEXT_CHARACTERS:
        return None
    classes |= found
    return data


def _as_value(error: BaseException) -> Any:
    if _inside_an_error.get():  # errors may refer to each other without end
        raise SerializationError("An exception's attributes cannot hold an exception.")
    # With no traceback, whose line numbers would make a step's input differ after any edit.
    return to_builtins(capture(error, depth=1), builtin_types=(bytes,))


custom.register_serializable(
    BaseException,
    class_id="tarry.Exception",
    serialize=_as_value,
    deserialize=lambda fields: restore(convert(fields, Failure)),
)


def _imported_class(failure: Failure) -> type[BaseException] | None:
    """Looks among the classes that exist, so that stored data never chooses an import."""
    found = None
    classes: list[type[BaseException]] = [BaseException]
    for kind in classes:
        classes += type.__subclasses__(kind)
        if kind.__qualname__ != failure.name:
            continue
        if kind.__module__ == failure.module or (
            found is None and homes.has_moved(kind.__module__, failure.module)
        ):
            found = kind
    return found


def _rebuild(failure: Failure) -> BaseException | None:
    kind: Any = _RENAMED.get((failure.module, failure.name)) or _imported_class(failure)
    if kind is None:
        return None
    try:
        attributes = dict(failure.attributes)
        places = decoding.decode(attributes.pop(_CLASSES)) if _CLASSES in attributes else []
        roster = _roster(kind, filter(None, starmap(homes.class_at, places)))
        if issubclass(kind, BaseExceptionGroup):
            members = [restore(member) for member in failure.members]
            args: tuple[Any, ...] = (failure.message, members)
        else:
            args = (failure.message,)
            with suppress(TarryError):
                args = args if failure.args is None else _read(failure.args, roster)
        # The nearest built-in class sets fields such as errno; the class's own code does not run.
        native: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        if issubclass(kind, BaseExceptionGroup):
            native = BaseExceptionGroup
        error: BaseException = native.__new__(kind, *args)
        native.__init__(error, *args)
        for name, data in attributes.items():
            with suppress(TarryError, AttributeError):
                _set(error, name, _read(data, roster))
        str(error)
    except (Exception, SystemExit):  # the class needs state that could not be stored
        return None
    return error
