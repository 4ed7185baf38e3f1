"""Classes that users teach the codec."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from tarry.errors import UsageError
from tarry.model import limits

T = TypeVar("T")


class Custom(NamedTuple):
    class_id: str
    serialize: Callable[[Any], Any]
    deserialize: Callable[[Any], Any]


BY_CLASS: dict[type, Custom] = {}
BY_ID: dict[str, Custom] = {}


def for_class(cls: type) -> Custom | None:
    """A registration covers no subclass, but for the one that stores every exception."""
    if cls not in BY_CLASS and issubclass(cls, BaseException):
        return BY_CLASS.get(BaseException)
    return BY_CLASS.get(cls)


def register_serializable(
    cls: type[T],
    *,
    class_id: str | None = None,
    serialize: Callable[[T], Any] | None = None,
    deserialize: Callable[[Any], T] | None = None,
) -> None:
    """Lets instances of `cls` be stored, under `class_id` (by default the class's own name)."""
    if not isinstance(cls, type):
        raise UsageError(f"Only a class can be serializable, not {cls!r:.80}.")
    is_enum = issubclass(cls, enum.Enum)
    serialize = serialize or getattr(cls, "_workflow_serialize", _value_of if is_enum else None)
    deserialize = deserialize or getattr(cls, "_workflow_deserialize", cls if is_enum else None)
    if serialize is None or deserialize is None:
        raise UsageError(
            f"{cls.__qualname__} needs the methods _workflow_serialize and _workflow_deserialize, "
            "or serialize= and deserialize=."
        )
    class_id = limits.check_name("class_id", cls.__qualname__ if class_id is None else class_id)
    _refuse_namesake(cls, class_id)
    BY_CLASS[cls] = BY_ID[class_id] = Custom(class_id, serialize, deserialize)


def _value_of(member: Any) -> Any:
    return member.value


def _refuse_namesake(cls: type, class_id: str) -> None:
    """A module that is loaded again, or also as `__main__`, defines the same class anew."""
    for other, custom in BY_CLASS.items():
        modules = {other.__module__, cls.__module__} - {"__main__"}
        is_same_class = other.__qualname__ == cls.__qualname__ and len(modules) <= 1
        if custom.class_id == class_id and not is_same_class:
            raise UsageError(
                f"{other.__module__}.{other.__qualname__} is already stored as {class_id!r}. "
                f"Give {cls.__qualname__} another class_id."
            )


@overload
def serializable(cls: type[T], /) -> type[T]: ...
@overload
def serializable(*, class_id: str | None = None) -> Callable[[type[T]], type[T]]: ...
def serializable(cls: type[T] | None = None, /, *, class_id: str | None = None) -> Any:
    """`register_serializable` as a class decorator."""

    def register(target: type[T]) -> type[T]:
        register_serializable(target, class_id=class_id)
        return target

    return register if cls is None else register(cls)
