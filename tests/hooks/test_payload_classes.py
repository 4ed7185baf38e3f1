"""Payloads keep all that their class gives them, and their class has the last word."""

from dataclasses import dataclass, field
from typing import Annotated, Generic

import pydantic
import pytest

import tarry
from tarry.codec import decoding
from tarry.codec.payloads import payload_codec
from tests.codec.samples import Line, T, exactly
from tests.codec.test_typed import ENCODED, Growing
from tests.support.waiting import result


@dataclass
class Reply(tarry.BaseHook, Generic[T]):
    value: T


@dataclass(frozen=True, slots=True)
class Frozen(Generic[T], tarry.BaseHook):
    value: T


@dataclass
class LineReply(Reply[Line]):
    pass


class Wrapped(tarry.BaseHook, pydantic.BaseModel, Generic[T]):
    value: T


class Patch(tarry.BaseHook, pydantic.BaseModel):
    name: str = None
    email: str | None = pydantic.Field(None, alias="eMail")
    _source: str = "api"

    @pydantic.model_validator(mode="after")
    def sets_one(self):
        assert len(self.model_fields_set) == 1
        return self


@dataclass
class Job(tarry.BaseHook):
    count: int
    tries: int = field(default=0, init=False)


@dataclass
class Bounded(tarry.BaseHook):
    count: int = pydantic.Field(gt=0)


@dataclass
class Loose(tarry.BaseHook):
    note: str = None
    tags: list[str] = ()


class Shouted(tarry.BaseHook, pydantic.BaseModel):
    code: Annotated[str, pydantic.AfterValidator(str.upper)] = "none"


def changed(payload, **attributes):
    for name, value in attributes.items():
        setattr(payload, name, value)
    return payload


CASES = {
    "generic": (Reply[Line], Reply[Line](Line("a"))),
    "inferred": (Reply[Line], Reply(Line("a"))),
    "frozen": (Frozen[list[Line]], Frozen[list[Line]]([Line("a")])),
    "inherited": (LineReply, LineReply(Line("a"))),
    "model": (Wrapped[Line], Wrapped[Line](value=Line("a"))),
    "encoded": (Wrapped[type(ENCODED)], Wrapped[type(ENCODED)](value=ENCODED)),
    "unset": (Patch, changed(Patch(eMail=None), _source="import")),
    "not in init": (Job, changed(Job(1), tries=2)),
    "invalid defaults": (Loose, Loose()),
    "unvalidated default": (Shouted, Shouted()),
}


@pytest.mark.parametrize(("declared", "payload"), CASES.values(), ids=CASES)
async def test_a_payload_arrives_exactly(wf, worker, declared, payload):
    seen = []

    @wf.workflow
    async def take() -> None:
        taken = await declared.wait("t")
        await tarry.sleep(0.001)
        seen.append(exactly(taken))

    async with worker():
        run = await tarry.start(take)
        await payload.resume("t", wait=20)
        await result(run)
    assert seen[-1] == exactly(payload)


@pytest.mark.parametrize(
    "payload",
    [
        Reply[Line](7),
        Bounded(0),
        Wrapped[int].model_construct(value="many"),
        changed(Wrapped[int](value=1), value="2"),
        Wrapped[Growing](value=Growing(text="a")),
    ],
    ids=["generic", "bound", "constructed", "assigned", "altered"],
)
async def test_a_payload_that_its_own_class_would_not_take_is_refused(sqlite_store, payload):
    async with tarry.connect(sqlite_store):
        with pytest.raises((tarry.TypeValidationError, tarry.SerializationError)):
            await payload.post("t")


def test_a_namesake_without_the_validator_does_not_get_past_it():
    def signup(**validators):
        bases = (tarry.BaseHook, pydantic.BaseModel)
        return pydantic.create_model("Signup", __base__=bases, __validators__=validators, email=str)

    lower = pydantic.field_validator("email")(lambda cls, email: email.lower())
    Sent, Taken = signup(), signup(lower=lower)
    payload, _ = payload_codec(Taken).admit(payload_codec(Sent).encode(Sent(email="ANN@shop")))
    assert (type(payload), payload.email) == (Taken, "ann@shop")


async def test_a_hook_without_type_arguments_takes_only_what_needs_none(wf, worker):
    @wf.workflow
    async def take():
        return (await Reply.wait("t")).value

    async with worker():
        run = await tarry.start(take)
        with pytest.raises(tarry.TypeValidationError, match=r"Reply\[YourClass\].wait"):
            await Reply(Line("a")).resume("t", wait=20)
        await Reply([1]).resume("t")
        assert await result(run) == [1]


def test_a_secret_is_masked_though_its_class_dumps_it():
    class Login(tarry.BaseHook, pydantic.BaseModel):
        photo: pydantic.Base64Bytes
        key: Annotated[pydantic.SecretStr, pydantic.PlainSerializer(lambda s: s.get_secret_value())]

    data = payload_codec(Login).encode(sent := Login(photo="/w==", key="hunter2"))
    assert payload_codec(Login).admit(data)[0] == sent
    assert "hunter2" not in repr(decoding.decode_for_display(data))
