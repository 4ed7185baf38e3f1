import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import tarry
from tarry.codec import encoding, json_input
from tarry.operating.values import display


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"a": (1, {3, 2})}, {"a": [1, [2, 3]]}),
        ({1: "number", "1": "text"}, [[1, "number"], ["1", "text"]]),
        (b"\xff{", r"b'\xff{'"),
        (float("nan"), "nan"),
        (Decimal("1.10"), "1.10"),
        (datetime(2030, 1, 2, tzinfo=UTC), "2030-01-02T00:00:00+00:00"),
        (tarry.get_run("01A"), {"tarry.Run": "01A"}),
        pytest.param(16**5000, "0x1" + "0" * 5000, id="huge"),
    ],
)
def test_every_stored_value_is_shown_as_strict_json(value, shown):
    assert json.loads(json.dumps(display(encoding.encode(value)), allow_nan=False)) == shown


def test_a_list_neither_decodes_a_huge_value_nor_fails_on_a_damaged_one():
    assert display(encoding.encode("x" * 10**5), brief=True) == "<100,005 bytes>"
    assert display(b"\xc1") == "<1 bytes that cannot be read>"


@pytest.mark.parametrize("text", ["0.1", "0.10000000000000001", "19.90", "1E3", "-0.0", "5e-324"])
def test_a_number_that_a_float_holds_is_read(text):
    assert json_input.parse(text) == float(text)


@pytest.mark.parametrize(
    "text", ["1e-999", "9007199254740993.0", "-Infinity", "1e9999999999999999999999"]
)
def test_a_number_that_would_change_is_refused(text):
    with pytest.raises(tarry.UsageError, match=text):
        json_input.parse(text)
