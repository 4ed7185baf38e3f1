"""From a payload class to a form, and back to an instance."""

import enum
import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal

import pydantic
import pytest

from tarry.codec import encoding, shapes
from tarry.codec.typed import codec_for
from tarry.web.ui import forms
from tarry.web.ui.visit import RefusedFormError


class Speed(enum.Enum):
    SLOW = 1
    FAST = 2


@dataclass
class Address:
    city: str
    floor: int = 0


@dataclass
class Order:
    urgent: bool
    speed: Speed
    size: Literal["s", "m", "l"]
    price: Decimal
    weight: float
    day: date
    at: datetime
    code: str
    address: Address
    coupon: str | None
    gift: bool = True
    tags: list[str] = field(default_factory=list)
    replaces: "Order | None" = None


def schema_of(kind):
    return json.loads(shapes.SCHEMAS[shapes.shape_of(kind)])


def fields_of(kind):
    return forms.fields(schema_of(kind))


def filled(kind, texts):
    form = {each.name: texts.get(each.label, "") for each in fields_of(kind)}
    payload = forms.read(schema_of(kind), form, "payload")
    return codec_for(kind).decode(encoding.encode(payload))


def test_each_type_gets_its_control():
    kinds = {each.label: each.kind for each in fields_of(Order)}
    assert kinds == {
        **dict.fromkeys(["urgent", "speed", "size", "gift"], "choice"),
        **dict.fromkeys(["code", "address.city", "coupon"], "text"),
        **dict.fromkeys(["price", "at"], "spelt"),
        "weight": "number",
        "day": "date",
        "address.floor": "integer",
        "tags": "json",
        "replaces": "json",
    }


def test_a_filled_form_becomes_the_instance_and_blanks_become_defaults():
    texts = {
        "urgent": "false",
        "speed": "2",
        "size": '"m"',
        "price": "0.10",
        "weight": "2.5",
        "day": "2030-01-31",
        "at": "2030-01-31T09:00:00Z",
        "code": "007",
        "address.city": "null",
        "tags": '["a"]',
    }
    day, at = date(2030, 1, 31), datetime(2030, 1, 31, 9, tzinfo=UTC)
    expected = Order(
        False, Speed.FAST, "m", Decimal("0.10"), 2.5, day, at, "007", Address("null"), None
    )
    expected.tags = ["a"]
    order = filled(Order, texts)
    assert order == expected and str(order.price) == "0.10"


def test_a_model_is_filled_by_its_field_names_and_shows_their_descriptions():
    class Vote(pydantic.BaseModel):
        voter_id: int = pydantic.Field(alias="voterId", description="From the roll")

    assert [each.description for each in fields_of(Vote)] == ["From the roll"]
    assert filled(Vote, {"voter_id": "3"}).voter_id == 3


@pytest.mark.parametrize("text", ["1,5", "NaN", "1e999", "0x10", "two"])
def test_a_number_is_never_guessed_at(text):
    @dataclass
    class Weight:
        grams: float

    with pytest.raises(RefusedFormError, match="grams takes a number"):
        filled(Weight, {"grams": text})


def test_a_payload_that_is_no_object_has_no_fields():
    assert fields_of(pydantic.RootModel[list[int]]) is None
