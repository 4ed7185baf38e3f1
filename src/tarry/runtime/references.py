"""A workflow whose code is not imported."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar, overload

from msgspec import Raw

from tarry.codec import encoding, wire
from tarry.codec.signature import Args, Signature
from tarry.errors import ArgumentError, UsageError
from tarry.runtime.definitions import Workflow, check_name

T = TypeVar("T")


class _AnyNames(Signature):
    """The worker's own signature converts and checks them."""

    def encode(self, args: Args, kwargs: Mapping[str, Any], *, defaults: bool = False) -> bytes:
        if args:
            raise ArgumentError(f"{self.name} is a workflow_ref, so its arguments go by name.")
        fields = {
            name: Raw(encoding.encode(value, f"{self.name}() argument {name}"))
            for name, value in kwargs.items()
        }
        return wire.check_size(wire.pack(fields))

    def encode_as_format_1(self, args: Args, kwargs: Mapping[str, Any]) -> None:
        return None


async def _elsewhere(*args: Any, **kwargs: Any) -> Any:
    raise UsageError("A workflow_ref has no code to call in place. Use tarry.start().")


@overload
def workflow_ref(name: str, namespace: str | None = None, *, type: type[T]) -> Workflow[..., T]: ...
@overload
def workflow_ref(
    name: str, namespace: str | None = None, type: Any = None
) -> Workflow[..., Any]: ...
def workflow_ref(name: str, namespace: str | None = None, type: Any = None) -> Workflow[..., Any]:
    """Stands for the workflow of that name. `type` is that of its result."""
    if namespace is None and isinstance(name, str) and "/" in name:  # as listings spell it
        namespace, _, name = name.partition("/")
    check_name("workflow name", name)
    if namespace is not None:
        check_name("namespace", namespace)
    declared = inspect.Signature(return_annotation=Any if type is None else type)
    reference = Workflow[..., Any](_elsewhere, name, namespace, _AnyNames(declared, name, _itself))
    reference.is_by_name = True
    return reference


def _itself(annotation: Any) -> Any:
    return annotation
