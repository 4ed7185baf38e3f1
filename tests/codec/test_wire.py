import collections
import random
import sys
from datetime import UTC, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext

from tarry import LimitError, SerializationError
from tarry.codec import comparing, decoding, wire
from tarry.codec.typed import ANY
from tarry.model import limits
from tests.codec.samples import PLAIN, exactly

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
zones = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=45, seconds=1))])
scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
    *(st.dates(), st.timedeltas(), st.uuids(), st.decimals(allow_nan=False)),
    st.datetimes(timezones=zones) | st.times(timezones=zones),
)
keys = scalars | st.tuples(scalars, scalars) | st.frozensets(scalars, max_size=3)
values = st.recursive(
    keys | st.sets(keys, max_size=4),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(keys, inner)
        | st.dictionaries(st.text(), inner)
    ),
    max_leaves=8,
)
WRAPPERS = {
    "list": lambda inner: [inner],
    "tuple": lambda inner: (inner,),
    "dict": lambda inner: {"k": inner},
    "keyed": lambda inner: {1: inner},
    "frozenset": lambda inner: frozenset({inner}),
}


def nested(wrap, depth, value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


def reordered(value):
    if type(value) is dict:
        return {key: reordered(item) for key, item in reversed(value.items())}
    return type(value)(map(reordered, value)) if type(value) in (list, tuple) else value


@seeded
@given(values)
def test_any_value_comes_back_exactly(value):
    data = ANY.encode(value)
    assert exactly(ANY.decode(data)) == exactly(value)
    assert comparing.digest(data) == comparing.digest(ANY.encode(reordered(value)))


def test_a_digest_ignores_the_order_of_a_set_and_nothing_else():
    one_way, other_way = set(range(0, 17, 8)), set(range(16, -1, -8))
    assert list(one_way) != list(other_way)
    assert ANY.encode(one_way) == ANY.encode(other_way)
    different = [*PLAIN, [1, 2], [2, 1], (1, 2), {1, 2}, {1: 2}, {2: 1}, {"1": 2}]
    assert len({comparing.digest(ANY.encode(value)) for value in different}) == len(different)


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 1, 1, 1, 99])] = chance.randbytes(chance.randint(0, 1))
    return bytes(data)


@pytest.mark.parametrize("read", [decoding.decode, decoding.decode_for_display, comparing.digest])
def test_damaged_bytes_are_read_or_refused_and_import_nothing(read):
    chance, refused = random.Random(1), 0
    intact = [ANY.encode(wrap(value)) for value in PLAIN for wrap in (lambda v: v, lambda v: (v,))]
    intact.append(wire.pack(Ext(5, wire.pack(["this.s", 1]))))
    for data in [intact[-1], *(damaged(chance.choice(intact), chance) for _ in range(10_000))]:
        try:
            read(data)
        except SerializationError:
            refused += 1
    assert 1000 < refused < 10_000
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "data",
    [
        b"\x91" * 200_000 + b"\0",
        b"\xdd\x7f\xff\xff\xff",
        wire.pack(nested(lambda inner: Ext(1, wire.pack([inner])), 3000)),
        wire.pack(Ext(11, b"2026-01-01T00:00:00+00:00 ../no/such/zone")),
        wire.pack(Ext(99, b"")),
    ],
    ids=["deep lists", "a false length", "deep tuples", "a path as a zone", "an unknown type"],
)
def test_bytes_that_no_encoder_wrote_are_refused(data):
    with pytest.raises(SerializationError, match="cannot be read"):
        decoding.decode(data)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_depth_limit_is_exact(wrap):
    deepest = nested(wrap, 100)
    assert ANY.decode(ANY.encode(deepest)) == deepest
    assert comparing.digest(ANY.encode(deepest)) != comparing.digest(ANY.encode(nested(wrap, 99)))
    with pytest.raises(LimitError, match="the limit is 100"):
        ANY.encode(wrap(deepest))


def test_the_size_limit_is_exact():
    largest = bytes(64 * 2**20 - 5)  # MessagePack puts five bytes in front
    assert ANY.decode(ANY.encode(largest)) == largest
    with pytest.raises(LimitError, match="takes 67,108,865 bytes; the limit is 64 MiB"):
        ANY.encode(largest + b"\0")


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(LimitError, match="holds itself"):
        ANY.encode(loop)


def test_shared_references_cannot_spell_an_endless_value(monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", 10_000)
    with pytest.raises(LimitError, match="bytes"):
        ANY.encode(nested(lambda inner: [inner, inner], 90))


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"a": [1, (object(),)]}, "value['a'][1][0] is of type object"),
        ([1j], "value[0] is of type complex"),
        ({"f": print}, "value['f'] is of type builtin_function_or_method"),
        ([type("Text", (str,), {})("a")], "value[0] holds a Text"),
        ({"a": "\ud800"}, "value['a'] holds a lone surrogate"),
        ({"\ud800": 1}, "value holds a lone surrogate"),
        ({"d": collections.defaultdict(lambda: 1)}, "value['d'] is a defaultdict whose factory"),
        ({"g": (n for n in "ab")}, "value['g'] is an iterator"),
        ({(1, object()): 1}, "value (a key)[1] is of type object"),
        ([*[{"n": [1]}] * 9, {"n": [1j]}], "value[9]['n'][0] is of type complex"),
    ],
    ids=lambda each: ascii(each) if isinstance(each, str) else "",
)
def test_anything_else_is_refused_with_the_path_to_it(value, problem):
    with pytest.raises(SerializationError) as refused:
        ANY.encode(value)
    assert problem in str(refused.value)
