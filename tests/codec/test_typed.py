import dataclasses
from datetime import date
from decimal import Decimal
from typing import Any

import pydantic
import pytest

from tarry import SerializationError, TypeValidationError
from tarry.codec.typed import Codec
from tests.codec.samples import ANNOTATED, PLAIN, Box, Cat, Colour, Line, Mode, Size, exactly


@dataclasses.dataclass(frozen=True)
class GiftLine(Line):
    message: str = "enjoy"


@dataclasses.dataclass(frozen=True)
class Lookalike:
    sku: str
    count: int = 1


class Kitten(Cat):
    weeks: int = 3


class Growing(pydantic.BaseModel):
    text: str

    @pydantic.field_validator("text")
    @classmethod
    def add_a_mark(cls, text):
        return text + "!"


class Tidied(pydantic.BaseModel):
    text: str

    @pydantic.field_validator("text")
    @classmethod
    def strip(cls, text):
        return text.strip()


class Secretive(pydantic.BaseModel):
    _key: str = "default"


def with_private_state():
    model = Secretive()
    model._key = "changed"
    return model


def there_and_back(annotation, value):
    codec = Codec(annotation)
    return codec.decode(codec.encode(value))


@pytest.mark.parametrize(("annotation", "value"), ANNOTATED, ids=lambda each: type(each).__name__)
def test_an_annotated_value_comes_back_exactly(annotation, value):
    assert exactly(there_and_back(annotation, value)) == exactly(value)


def test_a_plain_value_comes_back_exactly_under_its_own_type():
    assert [exactly(there_and_back(type(each), each)) for each in PLAIN] == [*map(exactly, PLAIN)]


@pytest.mark.parametrize(
    ("annotation", "given", "received"),
    [
        (int, "3", 3),
        (float, 1, 1.0),
        (Decimal, "1.10", Decimal("1.10")),
        (date, "2026-01-02", date(2026, 1, 2)),
        (tuple[int, ...], [1, "2"], (1, 2)),
        (Colour, "red", Colour.RED),
        (Line, {"sku": "a"}, Line("a")),
        (Tidied, {"text": " a "}, Tidied(text="a")),
    ],
)
def test_a_value_is_converted_to_its_annotation(annotation, given, received):
    assert exactly(there_and_back(annotation, given)) == exactly(received)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, Line("a")),
        (Any, Cat()),
        (Any, [Size.BIG]),
        (Any, {Mode.FAST: 1}),
        (dict, {"colour": Colour.RED}),
        (Box, Box(Line("a"))),
        (Line, GiftLine("a")),
        (list[Cat], [Kitten()]),
        (Line, Line("a", "2")),
        (Growing, Growing(text="a")),
        (Growing, {"text": "a"}),
        (Secretive, with_private_state()),
    ],
    ids=repr,
)
def test_a_value_that_would_come_back_changed_is_refused(annotation, value):
    with pytest.raises(SerializationError, match="would come back"):
        Codec(annotation).encode(value)


def test_a_member_of_a_union_never_comes_back_as_its_lookalike():
    assert there_and_back(Line | Lookalike, Line("a")) == Line("a")
    with pytest.raises(SerializationError, match="Lookalike"):
        Codec(Line | Lookalike).encode(Lookalike("a"))


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (int, "hunter2", "order:"),
        (None, "hunter2", "order:"),
        (list[Line], [Line("a", "hunter2")], "order.0.count:"),
        (Line, {"count": 1, "other": "hunter2"}, "order.sku:"),
    ],
)
def test_a_misfit_is_named_by_its_path_and_not_quoted(annotation, value, path):
    with pytest.raises(TypeValidationError) as refused:
        Codec(annotation).encode(value, "order")
    assert path in str(refused.value) and "hunter2" not in str(refused.value)
    assert refused.value.__cause__ is None
