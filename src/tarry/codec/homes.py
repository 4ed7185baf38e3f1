"""Values that have no annotation, whose classes are found by where they are defined."""

import sys
from itertools import chain, starmap
from typing import Any

from msgspec import msgpack

from tarry.codec import encoding
from tarry.codec.adapting import Adapter
from tarry.codec.forms import form_of
from tarry.codec.roster import Roster


def encode(value: Any, what: str) -> bytes:
    encoder = encoding.Encoder(encoding.NO_CLASSES)
    try:
        data = encoder.encode(value)
    except encoding.UnstorableError as error:
        raise error.refusal(value, what) from None
    if not encoder.strangers:
        return msgpack.encode((data, ()))
    kinds = dict.fromkeys(map(type, encoder.strangers))
    return msgpack.encode((data, [(kind.__module__, kind.__qualname__) for kind in kinds]))


def decode(stored: bytes, what: str) -> Any:
    """An instance whose class is not to be found comes back bare."""
    data, places = msgpack.decode(stored)
    roster = Roster(dict.fromkeys(filter(None, starmap(class_at, places))))
    return Adapter(roster, what, by_alias=False).read(data)


def contents(stored: bytes) -> bytes:
    """The value, without where its classes are."""
    return msgpack.decode(stored)[0]  # type: ignore[no-any-return]


def class_at(module: str, name: str) -> type | None:
    """Looks in the modules that are imported, as stored data never chooses an import."""
    for home in chain([module], (each for each in [*sys.modules] if has_moved(each, module))):
        found: Any = sys.modules.get(home)
        for step in name.split("."):
            found = getattr(found, "__dict__", {}).get(step)
        if isinstance(found, type) and form_of(found):
            return found
    return None


def has_moved(here: str, there: str) -> bool:
    """Whether two module names may be one class's home."""
    if here.startswith("tarry.") and there.startswith("tarry."):  # an earlier release's layout
        return True
    # A file is `__main__` when it is run, and has its own name under `tarry worker`.
    return (
        "__main__" in (here, there) and "." not in here + there and "builtins" not in (here, there)
    )
