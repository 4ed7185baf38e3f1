"""A payload that only a changed class refuses stalls its run. Any other misfit is skipped."""

import json
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AnyUrl, BaseModel, BeforeValidator, ConfigDict, Field, create_model
from pydantic.functional_validators import AfterValidator

import tarry
from tarry.codec import fitting, narrowing, shapes
from tarry.codec.payloads import payload_codec
from tests.support.deploys import parked, release, seq_of
from tests.support.waiting import result, until_logged, until_status


class Base(BaseModel, tarry.BaseHook):
    pass


class Closed(Base):
    model_config = ConfigDict(extra="forbid")


class Tree(BaseModel):
    branches: list["Tree"]


def payment(base=Base, **fields):
    fields = {name: each if type(each) is tuple else (each, ...) for name, each in fields.items()}
    return create_model("Payment", __base__=base, **fields)


def positive(number):
    assert number > 0
    return number


Positive = Annotated[int, AfterValidator(positive)]
Iban = Annotated[str, AfterValidator(int), Field(json_schema_extra={"format": "iban"})]
Converted = Annotated[int, BeforeValidator(int)]
# The old class, the new one, a payload that only the old accepts, and what `tarry check` says.
TIGHTENED = [
    (payment(a=int), payment(a=int, b=str), {"a": 1}, "payload.b is now required"),
    (payment(a=(int, 0), b=int), payment(a=int, b=int), None, "payload.a is now required"),
    (payment(a=str), payment(a=int), {"a": "x"}, "was string, and is now integer"),
    (payment(a=Any), payment(a=int), {"a": "x"}, "was anything, and is now integer"),
    (payment(a=int | None), payment(a=int), {"a": None}, "was null"),
    (payment(a=str), payment(a=date), {"a": "soon"}, "is now date"),
    (payment(a=str), payment(a=Iban), {"a": "nowhere"}, "is now iban"),
    (payment(a=str), payment(a=AnyUrl), {"a": "nowhere"}, "is now uri"),
    (payment(a=datetime), payment(a=date), {"a": datetime(2030, 1, 2, 3)}, "is now date"),
    (payment(a=bytes), payment(a=str), {"a": b"\xff"}, "was binary"),
    (payment(a=int), payment(a=(int, Field(gt=0))), {"a": -5}, "exclusiveMinimum 0"),
    (payment(a=Decimal), payment(a=(Decimal, Field(ge=0))), {"a": Decimal(-5)}, "minimum 0"),
    (payment(a=int), payment(a=(int, Field(multiple_of=5))), {"a": 7}, "multipleOf 5"),
    (payment(a=Literal["x", "y"]), payment(a=Literal["x"]), {"a": "y"}, "no longer be 'y'"),
    (payment(a=list[str]), payment(a=list[int]), {"a": ["x"]}, "payload.a[0] was string"),
    (payment(a=dict[str, str]), payment(a=dict[str, int]), {"a": {"k": "x"}}, "a[…] was string"),
    (payment(a=int, b=int), payment(Closed, a=int), {"a": 1, "b": 2}, "refuses other fields"),
    (payment(a=Converted), payment(a=Converted, b=int), {"a": 1}, "payload.b is now required"),
    (payment(a=payment(b=int)), payment(a=payment(b=int, c=int)), {"a": {"b": 1}}, "a.c is now"),
]
LOOSENED = [
    (payment(a=int), payment(a=int, b=(str | None, None))),
    (payment(a=int, b=int), payment(a=int)),
    (payment(a=int), payment(a=float | None)),
    (payment(a=int), payment(a=Decimal)),
    (payment(a=int), payment(a=Any)),
    (payment(a=(int, Field(ge=1))), payment(a=(int, Field(ge=0)))),
    (payment(a=Literal["x"]), payment(a=Literal["x", "y"])),
    (payment(a=Literal["x"]), payment(a=str)),
    (payment(a=int), payment(b=(int, Field(validation_alias="a")))),
    (payment(a=tuple[int, str]), payment(a=tuple[int, str], b=(int, 0))),
    (payment(a=Tree), payment(a=Tree, b=(int, 0))),
    (payment(a=str), payment(a=Converted)),
]


def schema(kind):
    return shapes.SCHEMAS[shapes.shape_of(kind)]


@pytest.mark.parametrize(("old", "new", "fields", "problem"), TIGHTENED)
def test_a_tightened_class_is_noticed(old, new, fields, problem):
    assert problem in narrowing.first_problem(json.loads(schema(old)), json.loads(schema(new)))
    if fields is not None:
        sent = payload_codec(old).encode(old(**fields))
        with pytest.raises(tarry.TypeValidationError):
            payload_codec(new).admit(sent)
        assert fitting.is_newly_refused(sent, schema(old), schema(new))
        assert not fitting.is_newly_refused(sent, schema(new), schema(new))


@pytest.mark.parametrize(("old", "new"), LOOSENED)
def test_a_class_that_accepts_as_much_is_not_reported(old, new):
    assert narrowing.first_problem(json.loads(schema(old)), json.loads(schema(new))) is None


def takes(kind, count=1):
    async def body():
        async with kind.wait("t") as hook:
            return [(await hook).a for _ in range(count)]

    return release(body)


async def test_a_payload_that_only_the_new_class_refuses_stalls_the_run(deploy, cli):
    old, new = payment(a=int), payment(a=int, currency=str)
    run = await parked(deploy, takes(old, 3))
    assert "1 waiting hook" in (await cli("check", cli.app(takes(new, 3)), code=1)).stdout
    await cli("check", cli.app(takes(payment(a=int, note=(str, "")), 3)))
    async with deploy(takes(new, 3), "v2"):
        await new(a=1, currency="EUR").resume("t")
        await until_logged(run, "hook_received")
        await old(a=2).resume("t")
        await until_status(run, "stalled")
        await old(a=3).resume("t")
    assert "currency" in str((await run.info()).error)
    async with deploy(takes(old, 3), "v1"):
        assert await result(run) == [1, 2, 3]


@dataclass
class Anything(tarry.BaseHook):
    a: Any
    b: Any = 0


async def test_no_sender_stalls_a_run_with_what_the_old_class_refused_too(deploy):
    old = payment(a=Positive, b=(int, Field(0, ge=0)))
    new = payment(a=Positive, b=(int, Field(0, ge=0, le=9)), note=(str, ""))
    await Anything("posted early").post("t")
    run = await parked(deploy, takes(old))
    async with deploy(takes(new), "v2"):
        for misfit in (Anything(-1), Anything(1, -1)):
            await misfit.resume("t")
        await Anything(7).resume("t")
        assert await result(run) == [7]
    received = [event for event in await run.events() if event.type == "hook_received"]
    assert [event.skipped for event in received] == [True, True, True, False]


async def test_a_payload_that_the_store_logged_without_a_verdict_is_not_swallowed(deploy):
    def after_a_rewind(kind):
        async def body():
            hook = kind.wait("t")
            await Anything.wait("gate")
            return (await hook).a

        return release(body)

    old, new = payment(a=int), payment(a=int, currency=str)
    run = await parked(deploy, after_a_rewind(old))
    async with deploy(after_a_rewind(old), "v1"):
        await old(a=5).resume("t")
        await until_logged(run, "hook_received")
    await run.pause()
    await run.rewind(await seq_of(run, "hook_received"))
    async with deploy(after_a_rewind(new), "v2"):
        await until_status(run, "stalled")
    async with deploy(after_a_rewind(old), "v1"):
        await Anything(0).resume("gate")
        assert await result(run) == 5


async def test_another_class_for_a_carried_token_skips_the_old_classs_payloads(deploy):
    first, second = payment(a=int), payment(a=int, b=int)

    async def body(is_first=True):
        hook = (first if is_first else second).wait("t")
        if is_first:
            await Anything.wait("gate")
            await tarry.continue_as_new(False)
        return (await hook).a

    run = await parked(deploy, release(body))
    async with deploy(release(body), "v2"):
        await first(a=1).resume("t")
        await Anything(0).resume("gate")
        await until_logged(run, "hook_carried")
        await second(a=2, b=2).resume("t")
        assert await result(run) == 2
