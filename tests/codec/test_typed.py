import dataclasses
import functools
import re
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from ipaddress import IPv4Address
from types import MappingProxyType
from typing import Annotated, Any, Generic, NotRequired, Protocol, TypedDict
from uuid import uuid4

import numpy
import pydantic
import pytest
import typing_extensions
from openai.types.chat import ChatCompletionMessageParam

from tarry import SerializationError, TypeValidationError, register_serializable
from tarry.codec import decoding
from tarry.codec.typed import Codec
from tests.codec.samples import ANNOTATED, PLAIN, Box, Cat, Colour, Line, Mode, Size, T, exactly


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


class Aliased(pydantic.BaseModel):
    amount_cents: int = pydantic.Field(0, alias="amountCents")


class Feed(pydantic.BaseModel):
    names: Iterable[str]


class Message(TypedDict):
    turn: int
    replies: NotRequired[Iterable["Message"]]


@dataclasses.dataclass
class Thread:
    first: Message


@dataclasses.dataclass
class Priced:
    price: Decimal


@dataclasses.dataclass
class Doubled:
    n: int
    tries: int = dataclasses.field(default=0, init=False, compare=False)

    def __post_init__(self):
        self.n *= 2
        self.pattern = re.compile(str(self.tries))


class Guarded(pydantic.BaseModel):
    _lock = pydantic.PrivateAttr(default_factory=threading.Lock)


class Encoded(pydantic.BaseModel, use_enum_values=True):
    data: pydantic.Base64Bytes
    parsed: pydantic.Json[dict]
    colour: Colour
    address: pydantic.IPvAnyAddress
    database: pydantic.PostgresDsn
    size: pydantic.ByteSize
    key: pydantic.SecretBytes


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


def tried_twice():
    job = Doubled(2)
    job.n, job.tries = 7, 0
    job.note = ["set later"]
    return job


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


ENCODED = Encoded(
    data="/w==",
    parsed='{"a": 1}',
    colour=Colour.RED,
    address="::1",
    database="postgres://u:p@a,b/db",
    size="1KiB",
    key=b"k",
)


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    "value",
    [
        *(Growing(text="a"), with_private_state(), tried_twice(), ENCODED, Aliased()),
        *(Aliased(amountCents=0), Aliased.model_construct(amount_cents="unchecked")),
        Page[Line](items=[Line("a")]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_instance_keeps_what_its_class_would_not_make_again(value, count):
    values = [value] * count
    assert exactly(there_and_back(list[type(value)], values)) == exactly(values)


@pytest.mark.parametrize("count", [1, 20])
def test_converted_values_are_not_refused_for_how_their_copies_are_stored(count):
    class Visit(pydantic.BaseModel):
        at: datetime

        @functools.cached_property
        def year(self):
            return self.at.year

    known = Visit(at="2026-01-01T00:00:00Z")
    assert known.year == 2026
    given = (known, *[{"at": "2026-01-01T00:00:00Z"}] * count)
    assert there_and_back(list[Visit], given) == [known] * (count + 1)


def test_state_that_can_be_neither_stored_nor_made_again_is_refused_by_name():
    changed = Doubled(1)
    changed.pattern = re.compile("another")
    with pytest.raises(SerializationError, match=r"value\[0\] has an attribute pattern"):
        Codec(list[Doubled]).encode([changed])
    with pytest.raises(SerializationError, match="attribute _lock"):
        Codec(Guarded).encode(Guarded())


def test_a_registered_array_passes_inside_other_values():
    class Array(numpy.ndarray):
        pass

    @dataclasses.dataclass
    class Sample:
        weights: Array = None
        scale: float = 1.0

    register_serializable(
        Array, serialize=Array.tolist, deserialize=lambda items: numpy.array(items).view(Array)
    )
    (back,) = there_and_back(list[Sample], (Sample(numpy.arange(3).view(Array), 2),))
    assert (type(back.weights), back.weights.tolist(), repr(back.scale)) == (
        Array,
        [0, 1, 2],
        "2.0",
    )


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
        (Growing, {"text": "a"}, Growing(text="a")),
        (pydantic.Base64Bytes, "/w==", b"\xff"),
        (pydantic.Json[list[int]], "[1]", [1]),
        (Aliased, {"amountCents": "19"}, Aliased(amountCents=19)),
        (Aliased, {"amount_cents": 19}, Aliased(amountCents=19)),
        (list[Aliased], [{}], [Aliased()]),
        (Priced, Priced(5), Priced(Decimal(5))),
        (Iterable[int], (n for n in "12"), [1, 2]),
        (Iterable[int], ("1", 2), (1, 2)),
        (Iterable[Line], [{"sku": "a"}], [Line("a")]),
        (Sequence[int], deque(["1"], maxlen=3), deque([1], maxlen=3)),
        (deque[int], deque(["1"], maxlen=3), deque([1], maxlen=3)),
        (dict[str, int], defaultdict(int, a="1"), defaultdict(int, a=1)),
        (Mapping[str, int], MappingProxyType({"a": 1}), {"a": 1}),
        (Message, {"more": (1,), "turn": "2"}, {"more": (1,), "turn": 2}),
        (dict[int, Message], {"1": {"turn": "2", "more": 3}}, {1: {"turn": 2, "more": 3}}),
        (
            Message,
            {"turn": "1", "replies": iter([{"turn": 2}])},
            {"turn": 1, "replies": [{"turn": 2}]},
        ),
        (Thread, {"first": {"turn": "1"}}, Thread({"turn": 1})),
        (Feed, Feed(names=["a"]), Feed.model_construct(names=["a"])),
        (IPv4Address, "10.0.0.1", IPv4Address("10.0.0.1")),
        (pydantic.SecretStr, "a", pydantic.SecretStr("a")),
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
        (Annotated[str, pydantic.AfterValidator(lambda text: f"{text}{uuid4()}")], "a"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_value_that_would_come_back_changed_is_refused(annotation, value):
    with pytest.raises(SerializationError, match="would come back"):
        Codec(annotation).encode(value)


def test_a_member_of_a_union_never_comes_back_as_its_lookalike():
    assert there_and_back(Line | Lookalike, Line("a")) == Line("a")
    assert there_and_back(Line | Lookalike, Lookalike("a")) == Lookalike("a")


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (int, "hunter2", "order:"),
        (None, "hunter2", "order:"),
        (list[Line], [Line("a", "hunter2")], "order.0.count:"),
        (Iterable[int], [1, "hunter2"], "order.1:"),
        (Line, {"count": 1, "other": "hunter2"}, "order.sku:"),
    ],
)
def test_a_misfit_is_named_by_its_path_and_not_quoted(annotation, value, path):
    with pytest.raises(TypeValidationError) as refused:
        Codec(annotation).encode(value, "order")
    assert path in str(refused.value) and "hunter2" not in str(refused.value)
    assert refused.value.__cause__ is None


def _after(function, annotation):
    return Annotated[annotation, pydantic.AfterValidator(function)]


class Renamed(TypedDict):
    cents: Annotated[int, pydantic.Field(alias="amount")]


@dataclasses.dataclass
class Loose:
    count: int
    note: str = None
    tags: list[str] = ()
    mode: str = Mode.FAST


class Crossed(pydantic.BaseModel):
    id: int = pydantic.Field(0, alias="_id")
    external: int = pydantic.Field(0, alias="id")


class Turn(typing_extensions.TypedDict):
    turn: int


class Dated(Turn):
    on: date


class Chat(pydantic.BaseModel):
    first: Turn


class Named(Protocol):
    name: str


@pytest.mark.parametrize(
    ("annotation", "given", "received"),
    [
        (
            _after(lambda rows: sorted(rows, key=lambda row: row["turn"]), list[Message]),
            [{"turn": 2, "more": "b"}, {"turn": 1, "other": "a"}],
            [{"turn": 1, "other": "a"}, {"turn": 2, "more": "b"}],
        ),
        (_after(lambda row: {"turn": row["turn"]}, Message), {"turn": 1, "key": 2}, {"turn": 1}),
        (
            tuple[Message, _after(lambda row: {k: n for k, n in row.items() if n}, dict[str, int])],
            [{"turn": 1}, {"turn": 1, "none": 0}],
            ({"turn": 1}, {"turn": 1}),
        ),
        (Renamed, {"amount": "5"}, {"cents": 5}),
        (list[int] | list[str], (each for each in "ab"), ["a", "b"]),
        (dict[str, list[int]] | dict[str, list[str]], {"k": iter(["a"])}, {"k": ["a"]}),
        (Iterable[int] | Iterable[Line], [{"sku": "a"}], [Line("a")]),
        (Loose, Loose(1.0), Loose(1, mode="fast")),
        (Crossed, {"id": 7}, Crossed.model_validate({"id": 7})),
        (
            tuple[Turn, Chat],
            [{"turn": 1, "more": 2}, {"first": {"turn": 1, "more": 2}}],
            ({"turn": 1, "more": 2}, Chat(first={"turn": 1})),
        ),
        (Turn | Dated, {"turn": 1, "on": "2026-01-02"}, {"turn": 1, "on": date(2026, 1, 2)}),
        (Aliased | dict, {"other": 1}, {"other": 1}),
        (Page, Page[int](items=[1]), Page(items=[1])),
        (list[Named | int], ["3"], ["3"]),
        (pydantic.BaseModel | dict[str, int], {"a": 1}, {"a": 1}),
    ],
)
def test_conversion_neither_undoes_a_validator_nor_loses_an_item(annotation, given, received):
    assert exactly(there_and_back(annotation, given)) == exactly(received)


def test_an_array_that_the_class_makes_is_made_again():
    @dataclasses.dataclass
    class Grid:
        side: int

        def __post_init__(self):
            self.cells = numpy.arange(self.side)

    grid = Grid(3)
    assert there_and_back(Grid, grid).cells.tolist() == [0, 1, 2]
    grid.cells[0] = 9
    with pytest.raises(SerializationError, match="attribute cells"):
        Codec(Grid).encode(grid)


@dataclasses.dataclass
class Unfinished:
    total: int = dataclasses.field(init=False)


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (pydantic.BaseModel, Cat(), "holds a Cat"),
        (Unfinished, Unfinished(), "total"),
        (dict[str, Any] | int, {"a": (n for n in "a")}, r"\['a'\] is an iterator"),
        (
            list[ChatCompletionMessageParam],
            [{"role": "tool", "content": "1"}],
            r"\(value\.0\.tool_call_id: Field required\)",
        ),
    ],
)
def test_a_refusal_names_the_true_cause(annotation, value, cause):
    with pytest.raises((SerializationError, TypeValidationError), match=cause):
        Codec(annotation).encode(value)


def test_a_secret_is_masked_where_the_input_is_what_is_stored():
    key = Annotated[pydantic.SecretStr, pydantic.BeforeValidator(lambda text: text.strip())]
    data = Codec(key).encode(" hunter2 ")
    assert Codec(key).decode(data).get_secret_value() == "hunter2"
    assert "hunter2" not in repr(decoding.decode_for_display(data))
