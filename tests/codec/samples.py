"""Values to store, and a comparison that also sees types."""

import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path, PureWindowsPath
from typing import Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from typing_extensions import TypedDict

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


class Size(enum.IntEnum):
    BIG = 2


class Mode(enum.StrEnum):
    FAST = "fast"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Line:
    sku: str
    count: int = 1


@dataclasses.dataclass
class Tree:
    colour: Colour
    children: "list[Tree]"


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


class Pair(NamedTuple):
    left: int
    right: Line


class Entry(TypedDict):
    line: Line


class Order(pydantic.BaseModel):
    lines: list[Line]
    placed: datetime
    note: bytes = b"\xff"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Account(pydantic.BaseModel, extra="allow"):
    user_name: str = pydantic.Field("nobody", alias="userName")
    hidden: int = pydantic.Field(0, exclude=True)
    password: pydantic.SecretStr
    site: pydantic.HttpUrl


class Strict(pydantic.BaseModel, strict=True):
    colour: Colour
    line: Line


PLAIN = [
    *(None, True, 0, -0.0, 1.0, float("inf"), float("nan"), "", "zażółć\0", b"\0\xff"),
    *(2**63, 2**64, -(2**63) - 1, 7**3000, bytearray(b"ab")),
    *([], (), {}, set(), frozenset(), (1, [2, (3,)]), {1, "a", (2, 3)}, {frozenset({1})}),
    {"z": 1, "a": 2},
    {2: "int", None: "none", (1, 2): "tuple", b"k": "bytes", date(2026, 1, 1): "date", "s": "str"},
    datetime(2026, 5, 4, 3, 2, 1, 123456),
    datetime(2026, 5, 4, 3, 2, 1, 123456, UTC),
    datetime(2026, 5, 4, tzinfo=timezone(-timedelta(hours=3, minutes=30))),
    datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
    datetime(2026, 1, 1, fold=1),
    datetime(2026, 1, 3, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
    datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=1), "Central European")),
    *(time(2, fold=1), ip_address("10.0.0.1"), ip_network("fe80::/64"), ip_interface("10.0.0.1/8")),
    *(deque([7, 8], maxlen=2), defaultdict(list, a=[1]), OrderedDict(b=2), Counter("abb")),
    *(datetime.min, date.max, time(1, 2, 3, 4), time(1, tzinfo=UTC)),
    *(timedelta.max, timedelta(microseconds=-1), Decimal("1.10"), Decimal("-0E+3"), UUID(int=7)),
    *(Path("a/b"), Path("caf\udce9"), PureWindowsPath("c:/a")),
]
ANNOTATED = [
    (Colour, Colour.RED),
    (Size, Size.BIG),
    (Mode, Mode.FAST),
    (Access, Access.READ | Access.WRITE),
    (Line | None, Line("a")),
    (Tree, Tree(Colour.RED, [Tree(Colour.RED, [])])),
    (Box[Line], Box(Line("a"))),
    (Pair, Pair(1, Line("a"))),
    (Entry, {"line": Line("a")}),
    (dict[Colour, tuple[Line, ...]], {Colour.RED: (Line("a"),)}),
    (frozenset[Line], frozenset({Line("a")})),
    (deque[int], deque([1, 2])),
    (list[int | str], [1, "1"]),
    (list[Cat | Dog], [Dog(), Cat()]),
    (Order, Order(lines=[Line("a")], placed=datetime(2026, 1, 1, 1, 1, 1, 1, UTC))),
    (Account, Account(userName="al", hidden=3, password="s3", site="https://a.example", more=(1,))),
    (Strict, Strict(colour=Colour.RED, line=Line("a"))),
    (pydantic.RootModel[list[Line]], pydantic.RootModel[list[Line]]([Line("a")])),
]


def exactly(value):
    """Equal only for values that no program could tell apart, as `==` often cannot."""
    state = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[:2] != "__"}
    if isinstance(value, enum.Enum):
        return type(value), value
    if isinstance(value, dict):
        inside = [exactly(item) for item in value.items()], getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple | deque):
        inside = [exactly(item) for item in value], getattr(value, "maxlen", None)
    elif isinstance(value, set | frozenset):
        inside = sorted(map(exactly, value), key=repr)
    elif isinstance(value, pydantic.BaseModel):
        others = (value.model_extra, getattr(value, "__pydantic_private__", None))
        inside = sorted(value.model_fields_set), exactly(others)
    elif dataclasses.is_dataclass(value):
        inside = [exactly(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, datetime | time):
        inside = repr(value.replace(tzinfo=None)), value.utcoffset(), value.tzname()
        inside += (getattr(value.tzinfo, "key", None),)
    elif hasattr(value, "get_secret_value"):
        inside = exactly(value.get_secret_value())
    else:
        inside, state = repr(value), {}
    return type(value), inside, sorted((name, exactly(item)) for name, item in state.items())
