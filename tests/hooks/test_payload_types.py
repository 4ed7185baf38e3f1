"""A payload that does not fit its hook never harms the run."""

import enum
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest

import tarry
from tarry.codec import encoding, fitting, shapes
from tarry.codec.typed import codec_for
from tests.hooks.support import Note, life, outcome, received, started
from tests.support.waiting import result, until_logged


@dataclass
class Amount(tarry.BaseHook):
    cents: int


class Positive(pydantic.BaseModel, tarry.BaseHook):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def _check(cls, cents):
        if cents <= 0:
            raise RuntimeError("only the class can know this")
        return cents


def charging(wf, payload_type):
    @wf.workflow
    async def charge() -> list[int]:
        hook = payload_type.wait("a")
        return [(await hook).cents, (await hook).cents]

    return charge


async def test_the_sender_is_told_when_a_misfit_can_be_known(wf, worker):
    charge = charging(wf, Amount)
    async with worker():
        run = await started(charge)
        with pytest.raises(tarry.TypeValidationError, match="cents"):
            await Amount("many").resume("a", "id")
        with pytest.raises(tarry.TypeValidationError, match=r"Amount.*cents is missing"):
            await Note().resume("a", "id")
        await Positive(cents=1).resume("a", "id")
        await Amount(2).resume("a")
        assert await result(run) == [1, 2]
        assert len(await received(run)) == 2


async def test_otherwise_the_run_records_a_skip_warns_once_and_waits_on(wf, worker, warned):
    charge = charging(wf, Positive)
    async with worker():
        await Note("held, so never checked").post("a")
        run = await started(charge)
        await Amount(-1).resume("a")
        await Amount(1).resume("a")
        await until_logged(run, "hook_received", 3)
    async with worker():
        await Amount(2).resume("a")
        assert await result(run) == [1, 2]
        assert [event.skipped for event in await received(run)] == [True, True, False, False]
    assert len(warned("payload_skipped")) == 2


async def test_an_asker_is_told_that_its_payload_was_skipped(wf, worker):
    @wf.workflow
    async def flow() -> None:
        hook = Positive.wait("a")
        async for amount in hook:
            hook.reply(amount, amount.cents)

    async with worker():
        await started(flow)
        for _ in range(2):
            with pytest.raises(tarry.TypeValidationError, match="skipped"):
                await Amount(-1).ask("a", timeout=20, resume_id="id")
        assert await Amount(1).ask("a", timeout=20) == 1


async def test_replay_obeys_a_skip_though_the_payload_now_fits(worker):
    strict, lenient = tarry.Workflows(), tarry.Workflows()
    charge, _ = charging(strict, Positive), charging(lenient, Amount)
    async with worker(strict):
        run = await started(charge)
        await Amount(-1).resume("a")
        await until_logged(run, "hook_received")
    async with worker(lenient):
        await Amount(-2).resume("a")
        await Amount(3).resume("a")
        assert await result(run) == [-2, 3]


async def test_a_payload_that_fitted_and_no_longer_does_is_a_divergence(worker):
    strict, lenient = tarry.Workflows(), tarry.Workflows()
    charge, _ = charging(lenient, Amount), charging(strict, Positive)
    async with worker(lenient):
        run = await started(charge)
        await Amount(-1).resume("a")
        await until_logged(run, "hook_received")
    async with worker(strict):
        await Amount(1).resume("a")
        assert isinstance(await outcome(run), tarry.ReplayDivergenceError)
        assert await life(run) == ["created a", "received a", "received a", "failed"]


class Colour(enum.Enum):
    RED = "red"


class AnyCase(enum.Enum):
    RED = "red"

    @classmethod
    def _missing_(cls, value):
        return cls.RED if value == "RED" else None


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.IntFlag):
    READ = 1


class Point(NamedTuple):
    x: int


class Loose(pydantic.BaseModel, coerce_numbers_to_str=True):
    x: str


class Lower(pydantic.BaseModel, extra="forbid"):
    x: int = pydantic.Field(0, alias="X")


class Cat(pydantic.BaseModel):
    x: Literal[1]


class Dog(pydantic.BaseModel):
    x: Literal[2]


ANNOTATIONS = [
    *(int, float, bool, str, bytes, None, Any, Decimal, UUID, date, datetime, complex),
    *(Colour, AnyCase, Level, Access, Point, Loose, Lower, Amount, Positive),
    *(list[int], set[str], tuple[int, ...], tuple[int, str], dict[str, int], dict[int, Any]),
    *(int | None, list[Amount] | str, Literal["red", "1"], Literal[1, 2], Literal[1, "red"]),
    pydantic.SkipValidation[int],
    pydantic.Json[int],
    pydantic.RootModel[list[int]],
    list[pydantic.OnErrorOmit[int]],
    Annotated[Cat | Dog, pydantic.Field(discriminator="x")],
    Annotated[int, pydantic.BeforeValidator(lambda _: 0)],
    Annotated[int, pydantic.WithJsonSchema({"type": "string"})],
    Annotated[str, pydantic.Field(coerce_numbers_to_str=True)],
]
VALUES = [
    *(None, True, 0, 1, 2**70, 1.0, 1.5, "", "1", "red", "RED", "yes", b"1", b"red", Decimal(1)),
    *(date(2020, 1, 1), UUID(int=1), [], [1], ["red"], (1, "1"), {1}, {}, {1: 1}),
    *({"x": 1}, {"x": "1"}, {"X": 1}, {"cents": "1"}, [{"cents": 1}], [{}]),
]


def refuses(check, *args):
    try:
        check(*args)
    except tarry.TypeValidationError:
        return True
    return False


@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=lambda each: str(ANNOTATIONS.index(each)))
def test_the_store_never_refuses_what_the_hooks_class_would_take(annotation):
    payload_type = make_dataclass("Payload", [("value", annotation)], bases=(tarry.BaseHook,))
    schema = shapes.SCHEMAS[shapes.shape_of(payload_type)]
    payloads = [(value, encoding.encode({"value": value})) for value in VALUES]
    assert [
        value
        for value, payload in payloads
        if refuses(fitting.check_stored, payload, schema)
        and not refuses(codec_for(payload_type).decode, payload)
    ] == []


@pytest.mark.parametrize(
    ("annotation", "value", "problem"),
    [
        (int, "many", "payload.value is not a valid integer"),
        (int | None, [], "payload.value is not a valid integer"),
        (
            Annotated[int, pydantic.Field(0, ge=0, description="A count")],
            "",
            "payload.value is not a valid integer",
        ),
        (Level, 2, "payload.value is not one of [1]"),
        (Colour, "blue", "payload.value is not one of ['red']"),
        (list[Amount], [{"cents": 1}, {}], "payload.value[1].cents is missing"),
        (list[int], "12", "payload.value is not a list"),
        (Amount, 1, "payload.value is not an object"),
        (Lower, {"y": 1}, "payload.value has no field 'y'; it has x"),
    ],
)
def test_a_refusal_names_the_path_to_the_misfit(annotation, value, problem):
    payload_type = make_dataclass("Payload", [("value", annotation)], bases=(tarry.BaseHook,))
    schema = shapes.SCHEMAS[shapes.shape_of(payload_type)]
    with pytest.raises(tarry.TypeValidationError) as refusal:
        fitting.check_stored(encoding.encode({"value": value}), schema)
    assert str(refusal.value) == f"The hook takes Payload, but {problem}."
