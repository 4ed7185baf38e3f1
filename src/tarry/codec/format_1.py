"""Inputs as format 1 encoded them, to compare with its logs.

It stored a value's bare contents after one pass through pydantic, and so lost some of them.
"""

import dataclasses
import enum
from collections import deque
from typing import Any

from tarry.codec import annotations, custom, decoding, encoding, failures
from tarry.codec.typed import Codec


def encode(codec: Codec, value: Any, what: str) -> bytes:
    entered = failures.keeps_classes.set(False)
    try:
        contents = decoding.decode(encoding.encode(_bare(value), what))
        valid = codec.converter.validate(contents, what, by_alias=False)
        return encoding.encode(_bare(valid), what)
    finally:
        failures.keeps_classes.reset(entered)


def _bare(value: Any) -> Any:
    kind = type(value)
    if custom.for_class(kind):
        return value
    if annotations.is_model(kind):
        fields = {name: getattr(value, name) for name in annotations.fields_of(kind)}
        is_root = value.__pydantic_root_model__
        return _bare(value.root if is_root else fields | (value.__pydantic_extra__ or {}))
    if dataclasses.is_dataclass(kind):
        return _bare({name: getattr(value, name) for name in annotations.fields_of(kind)})
    if isinstance(value, enum.Enum):
        return _bare(value.value)
    if isinstance(value, dict):
        return {_bare(key): _bare(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(_bare, value))
    if kind.__module__.startswith("pydantic"):
        return _bare(getattr(value, "get_secret_value", value.__str__)())
    return value
