"""Draws an annotation together with values that fit it."""

import dataclasses
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import count
from typing import Annotated, Any

import pydantic
import typing_extensions

from tests.codec.samples import ANNOTATED, PLAIN, Box

_names = (f"Drawn{number}" for number in count())


def draw(chance, depth=3):
    """An annotation, and a function that draws a value of it."""
    return chance.choice(_NESTING if depth and chance.random() < 0.8 else _LEAVES)(
        chance, depth - 1
    )


def _size(chance, depth):
    """Sometimes enough items to be stored in columns."""
    return chance.choice([0, 1, 2, 9] if depth < 2 else [1, 2, 12])


def _plain(chance, depth):
    kind = type(chance.choice(PLAIN))
    return kind, lambda: chance.choice([each for each in PLAIN if type(each) is kind])


def _anything(chance, depth):
    return Any, lambda: chance.choice(PLAIN)


def _sample(chance, depth):
    annotation, value = chance.choice(ANNOTATED)
    return annotation, lambda: value


def _usual(chance, depth):
    return chance.choice(
        [
            (int, lambda: chance.randrange(10**6)),
            (str, lambda: str(chance.random())),
            (Decimal, lambda: Decimal(chance.randrange(999)) / 100),
            (datetime, lambda: datetime.fromtimestamp(chance.random() * 1e9, UTC)),
            (Annotated[int, pydantic.Field(ge=0)], lambda: chance.randrange(9)),
        ]
    )


def _sequence(chance, depth):
    item, make = draw(chance, depth)
    annotation, kinds = chance.choice(
        [
            (list[item], [list]),
            (tuple[item, ...], [tuple]),
            (deque[item], [deque, lambda items: deque(items, 20)]),
            (Sequence[item], [list, tuple]),
            (Iterable[item], [list, tuple]),
        ]
    )
    return annotation, lambda: chance.choice(kinds)([make() for _ in range(_size(chance, depth))])


def _mapping(chance, depth):
    (key, make_key), (item, make) = _usual(chance, 0), draw(chance, depth)
    kinds = [dict, dict, OrderedDict, lambda items: defaultdict(list, items)]
    return chance.choice([dict, Mapping])[key, item], lambda: chance.choice(kinds)(
        {make_key(): make() for _ in range(_size(chance, depth))}
    )


def _optional(chance, depth):
    item, make = draw(chance, depth)
    return typing.Optional[item], lambda: chance.choice([None, make(), make()])  # noqa: UP045


def _box(chance, depth):
    item, make = draw(chance, depth)
    return Box[item], lambda: Box(make())


def _fields(chance, depth):
    return {name: draw(chance, depth) for name in "abc"[: chance.randint(1, 3)]}


def _typed_dict(chance, depth):
    fields = _fields(chance, depth)
    maker = chance.choice([typing.TypedDict, typing_extensions.TypedDict])
    cls = maker(next(_names), {name: each for name, (each, _) in fields.items()})
    more = chance.choice([{}, {"undeclared": (1,)}])
    return cls, lambda: more | {name: make() for name, (_, make) in fields.items()}


def _dataclass(chance, depth):
    fields = _fields(chance, depth)
    ignored = ("tries", int, dataclasses.field(default=0, init=False, compare=False))
    cls = dataclasses.make_dataclass(
        next(_names),
        [*((name, each) for name, (each, _) in fields.items()), ignored],
        slots=chance.random() < 0.3,
    )

    def make_one():
        made = cls(*(make() for _, make in fields.values()))
        made.tries = chance.randrange(2)
        return made

    return cls, make_one


def _model(chance, depth):
    fields = _fields(chance, depth)
    namespace = {
        "__annotations__": dict.fromkeys(fields, pydantic.SkipValidation[Any]),
        "_seen": pydantic.PrivateAttr(0),
        **dict.fromkeys(fields),
    }
    cls = type(next(_names), (pydantic.BaseModel,), namespace, extra="allow")
    # Set afterwards, as pydantic refuses some of these annotations in a model.
    for name, (annotation, _) in fields.items():
        cls.model_fields[name].annotation = annotation

    def make_one():
        given = {name: make() for name, (_, make) in fields.items() if chance.random() < 0.7}
        made = cls(**given, **chance.choice([{}, {"other": Decimal(1)}]))
        made._seen = chance.randrange(2)
        return made

    return cls, make_one


def _lookalikes(chance, depth):
    classes = [pydantic.create_model(next(_names), n=(int, 0)) for _ in range(2)]
    return classes[0] | classes[1], lambda: chance.choice(classes)(**chance.choice([{}, {"n": 0}]))


_LEAVES = [_plain, _anything, _sample, _usual, _usual, _lookalikes]
_NESTING = [_sequence, _sequence, _mapping, _optional, _box, _typed_dict, _dataclass, _model]
