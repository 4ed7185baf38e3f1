import enum
import json
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

import tarry
from tarry.codec import shapes, typed_in
from tarry.codec.typed import codec_for


class Size(enum.IntEnum):
    SMALL = 1


class Card(BaseModel):
    kind: Literal["card"]
    last4: str = Field(pattern=r"^\d{4}$")


class Cash(BaseModel):
    model_config = ConfigDict(extra="allow")
    kind: Literal["cash"]


class Order(BaseModel, tarry.BaseHook):
    price: Decimal = Decimal(0)
    count: int = Field(1, gt=0, le=9)
    name: str = Field("a", min_length=1)
    due: date | None = None
    within: timedelta | None = None
    size: Size = Size.SMALL
    point: tuple[int, date] | None = None
    paid: Annotated[Card | Cash, Field(discriminator="kind")] | None = None
    stock: dict[str, int] = {}
    anything: Any = None


SAMPLES = {
    "price": [19.99, "19.90", "1e3", "n/a", "1,5", None],
    "count": [9, "3", 0, 10, 1.5],
    "name": ["b", "", 5],
    "due": ["2030-01-02", None, "01/02/2030"],
    "within": [60, "PT1M", "soon"],
    "size": [1, 2],
    "point": [[1, "2030-01-02"], [1], [1, "x"], "ab"],
    "paid": [
        *({"kind": "card", "last4": last4} for last4 in ("4242", "42")),
        *({"kind": "cash", "tip": 1}, {"kind": "card"}, {"kind": "cheque"}, 5),
    ],
    "stock": [{"a": 1}, {"a": "many"}, []],
    "anything": [{"a": [None]}],
}


def accepts(check, *arguments):
    try:
        check(*arguments)
    except tarry.TypeValidationError:
        return False
    return True


@pytest.mark.parametrize("field", SAMPLES)
def test_the_schema_gives_the_verdict_that_the_class_would(field):
    schema = json.loads(shapes.SCHEMAS[shapes.shape_of(Order)])
    for value in SAMPLES[field]:
        by_class = accepts(codec_for(Order).converter.validate, {field: value}, "payload")
        assert accepts(typed_in.checked, {field: value}, schema) == by_class, value
