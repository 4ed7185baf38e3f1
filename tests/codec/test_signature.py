from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import pydantic
import pytest

import tarry

if TYPE_CHECKING:
    from fractions import Fraction


def through(function, *args, **kwargs):
    signature = function.signature
    args, kwargs = signature.decode(signature.encode(args, kwargs))
    return function(*args, **kwargs)


def test_every_kind_of_parameter_is_bound_and_converted(wf):
    @wf.step
    def step(a: int, /, b: int = 2, *rest: int, self: int = 3, **more: int):
        return a, b, rest, self, more

    assert through(step, "1") == (1, 2, (), 3, {})
    assert through(step, "1", "4", "5", self="6", a="7") == (1, 4, (5,), 6, {"a": 7})


def test_annotations_as_text_name_local_and_later_classes(wf):
    @dataclass
    class Local:
        n: int

    @wf.step(name="with options")
    def step(local: Local, later: list[Later], positive: Annotated[int, pydantic.Field(gt=0)] = 1):
        return local, later

    assert through(step, Local(1), [Later(2)]) == (Local(1), [Later(2)])
    with pytest.raises(tarry.TypeValidationError, match="argument positive"):
        through(step, Local(1), [], 0)


def test_a_default_of_none_allows_none(wf):
    @wf.step
    def step(n: int = None):  # noqa: RUF013
        return [n]

    assert through(step, None) == [None]


def test_an_annotation_for_type_checkers_alone_is_no_check(wf):
    @wf.step
    def step(a: Fraction, b: pytest.NoSuchName = 2, c: range[int] = 3):
        return [a, b, c]

    assert through(step, 1) == [1, 2, 3]
    with pytest.raises(tarry.SerializationError, match="Later"):
        through(step, Later(1))


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2), {}), ((1,), {"n": 1}), ((1,), {"m": 1})]
)
def test_arguments_that_do_not_bind_are_a_type_error(wf, args, kwargs):
    @wf.step
    def step(n: int):
        pass

    with pytest.raises(TypeError, match=r"step\(\): ") as refused:
        through(step, *args, **kwargs)
    assert isinstance(refused.value, tarry.TypeValidationError)


@dataclass
class Later:
    n: int
