"""Changes a pydantic-core schema so that validation keeps what it would lose and does not convert.

That is a `TypedDict`'s other keys, a dict's kind and a deque's bound. A model validates itself, so
its schema is left alone.
"""

import copy
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tarry.codec import wire
from tarry.model import limits

Handler = Callable[[Any], Any]
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_SPECIAL_DICTS = (defaultdict, OrderedDict, Counter)
_HOLD_SCHEMAS = {
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "choices"),
    *("fields", "steps", "lax_schema", "strict_schema", "python_schema", "arguments_schema"),
}
_LOSSY = ("dict", "typed-dict", "generator", "json-or-python")
MEMBER = "member of a union: "  # begins its step in the path of a misfit
_OWN = " (keeping)"  # marks a definition's changed copy, as a model may use the original


def keeping(schema: Any, check_dataclass: Callable[[Any], Any]) -> Any:
    """`check_dataclass` gets each instance that pydantic lets pass unseen."""

    def dataclass(given: Any, handler: Handler) -> Any:
        valid = handler(given)
        return check_dataclass(given) if valid is given else valid

    def changed(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(map(changed, node))
        if not isinstance(node, dict):
            return node
        kind = node.get("type")
        if not isinstance(kind, str):  # fields or choices, by name
            return {name: changed(each) for name, each in node.items()}
        node = dict(node)
        ref = node.pop("ref", None)
        if not hasattr(node.get("cls"), "__pydantic_validator__"):
            node |= {key: changed(node[key]) for key in node.keys() & _HOLD_SCHEMAS}
            if kind == "typed-dict" and node.get("extra_behavior") != "forbid":
                node["extra_behavior"] = "allow"
            if kind == "definition-ref":
                node["schema_ref"] += _OWN
            if kind == "definitions":
                node["definitions"] = [*node["definitions"], *changed(node["definitions"])]
            if kind == "union":
                node["choices"] = [
                    each if isinstance(each, tuple) else (each, f"{MEMBER}{place}")
                    for place, each in enumerate(node["choices"])
                ]
                node = _around(node, _with_rewinding)
            if kind == "dataclass" or kind in _LOSSY:
                node = _around(node, dataclass if kind == "dataclass" else _kept)
        return node if ref is None else node | {"ref": ref + _OWN}

    return changed(schema)


def _around(schema: Any, function: Callable[[Any, Handler], Any]) -> Any:
    return {
        "type": "function-wrap",
        "function": {"type": "no-info", "function": function},
        "schema": schema,
    }


def _kept(given: Any, handler: Handler) -> Any:
    valid = handler(given)
    if is_lazy(valid):
        valid = drained(valid)
        valid = type(given)(valid) if type(given) in _COLLECTIONS else valid
    if type(given) is type(valid) is deque:
        return deque(valid, given.maxlen)
    if type(valid) is dict and isinstance(given, dict):
        kept = copy.copy(given) if type(given) in _SPECIAL_DICTS else {}
        kept.clear()
        for key in given if given.keys() == valid.keys() and _are_text(valid) else valid:
            kept[key] = valid[key]
        return kept
    return valid


def _are_text(mapping: dict[Any, Any]) -> bool:
    return all(type(key) is str for key in mapping)


def is_lazy(value: Any) -> bool:
    return type(value).__name__ == "ValidatorIterator"


def drained(lazy: Any) -> list[Any]:
    items = [*islice(lazy, limits.VALUE_BYTES + 1)]
    if len(items) > limits.VALUE_BYTES:
        raise wire.too_large(len(items))
    return items


class Rewinding(Iterator[Any]):
    """An iterator that gives all of its items to each member of a union."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items: list[Any] = _rewinding(drained(items))
        self._rest = iter(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __next__(self) -> Any:
        return next(self._rest)


def _with_rewinding(given: Any, handler: Handler) -> Any:
    return handler(_rewinding(given))


def _rewinding(value: Any) -> Any:
    """The value itself, if it holds no iterator."""
    kind = type(value)
    if kind not in (list, tuple, dict):
        return Rewinding(value) if isinstance(value, Iterator) and kind is not Rewinding else value
    old = [*(value.values() if kind is dict else value)]
    new = [*map(_rewinding, old)]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if kind is dict else kind(new)
