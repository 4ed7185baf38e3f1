"""A deploy changes the class of a value that is already stored."""

import asyncio
import dataclasses
import uuid
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import pydantic
import pytest
from typing_extensions import TypedDict

import tarry
from tarry.codec import comparing
from tarry.codec.typed import Codec
from tests.codec.samples import exactly
from tests.support.waiting import result, until_logged

ADDED = {
    "remark": (str | None, None),
    "tags": (list[str], dataclasses.field(default_factory=list)),
    "roles": (list[str], dataclasses.field(default_factory=lambda: ["guest"])),
    "rate": (float, 0),
    "fee": (Decimal, dataclasses.field(default_factory=lambda: Decimal(0))),
    "memo": (str, None),
    "labels": (list[str], ()),
}


def payment(kind, *added, name="Payment", **others):
    """A payload class, as one release has it."""
    fields = {"cents": (int, dataclasses.MISSING), "note": (str, "")} | others
    fields |= {each: ADDED[each] for each in added}
    namespace = {"__annotations__": {key: hint for key, (hint, _) in fields.items()}}
    for key, (_, default) in fields.items():
        if isinstance(default, dataclasses.Field):
            make = pydantic.Field if kind == "model" else dataclasses.field
            namespace[key] = make(default_factory=default.default_factory)
        elif default is not dataclasses.MISSING:
            namespace[key] = default
    if kind == "model":
        return type(name, (tarry.BaseHook, pydantic.BaseModel), namespace)
    return dataclasses.dataclass(kw_only=True)(type(name, (tarry.BaseHook,), namespace))


@pytest.fixture(params=["model", "dataclass"])
def kind(request):
    return request.param


def release(Payment):
    wf = tarry.Workflows()

    @wf.step
    async def book(payments: dict[str, list[Payment]]) -> Payment:
        return payments["all"][0]

    @wf.workflow
    async def audit(payment: Payment) -> int:
        return payment.cents + (await Payment.wait("audit")).cents

    @wf.workflow
    async def order(first: Payment) -> int:
        hook = Payment.wait("pay")
        paid = await book({"all": [await hook, first, *[Payment(cents=0)] * 9]})
        child = await tarry.start(audit, paid)
        await paid.resume("audit", wait=20)
        total = await child.return_value()
        return total + (await hook).cents

    return wf, order


@pytest.mark.parametrize("rolls_back", [False, True])
async def test_runs_go_on_and_repeats_match_when_fields_with_defaults_are_added(
    worker, kind, rolls_back
):
    Before, After = [payment(kind), payment(kind, *ADDED)][:: -1 if rolls_back else 1]
    wf, order = release(Before)
    async with worker(wf):
        run = await tarry.start(order.with_options(key="k"), Before(cents=1))
        await Before(cents=2).resume("pay", "first", wait=20)
        await until_logged(run, "awaited_run_ended")
    wf, order = release(After)
    async with worker(wf):
        assert await tarry.start(order.with_options(key="k"), After(cents=1)) == run
        with pytest.raises(tarry.EntityConflictError):
            await tarry.start(order.with_options(key="k"), After(cents=1, note="other"))
        await After(cents=2).resume("pay", "first")
        await After(cents=10).resume("pay")
        assert await result(run) == 14


@pytest.mark.parametrize("note", ["", "large " * 9000], ids=["small", "large"])
@pytest.mark.parametrize("where", ["held", "inbox", "log"])
async def test_a_repeat_is_compared_with_the_stored_payload_wherever_that_is(
    wf, store, worker, kind, where, note
):
    Before, After = payment(kind), payment(kind, *ADDED)

    @wf.workflow
    async def collect() -> None:
        async for _ in Before.wait("pay"):
            pass

    if where != "held":
        async with worker():
            await until_logged(run := await tarry.start(collect), "hook_created")
    async with worker() if where == "log" else tarry.connect(store):
        for n in range(3):
            await Before(cents=n, note=note).post("pay", str(n))
        if where == "log":
            await until_logged(run, "hook_received", 3)
        await After(cents=1, note=note).post("pay", "1")
        for other in ({"cents": 2}, {"cents": 1, "remark": "new"}, {"cents": 1, "tags": ["new"]}):
            with pytest.raises(tarry.HookResumeConflictError):
                await After(note=note, **other).post("pay", "1")


def test_a_changed_default_is_another_value(kind):
    classes = [payment(kind, urgent=(bool, default)) for default in (False, True)]
    assert not comparing.same(*(Codec(each).encode(each(cents=1)) for each in classes))


@pytest.mark.parametrize(
    "changes",
    [
        {"remark": (str, "")},
        {"name": "Renamed"},
        {"cents": (Decimal, dataclasses.MISSING)},
        {"name": "Renamed", "cents": (Decimal, dataclasses.MISSING)},
    ],
    ids=["added", "renamed", "retyped", "renamed and retyped"],
)
def test_unset_fields_stay_unset_through_any_change(changes):
    made = {"id": (uuid.UUID, dataclasses.field(default_factory=uuid.uuid4))}
    Before, After = payment("model", **made), payment("model", **made, **changes)
    given = Before(cents=1)
    (back,) = Codec(list[After]).decode(Codec(list[Before]).encode([given]))
    assert (type(back), back.id, back.model_fields_set) == (After, given.id, {"cents"})
    assert type(back.cents) is After.model_fields["cents"].annotation


def test_a_field_is_added_without_running_the_other_fields_validators_again():
    encoded = {"data": (pydantic.Base64Bytes, dataclasses.MISSING)}
    Before, After = payment("model", **encoded), payment("model", "remark", **encoded)
    back = Codec(After).decode(Codec(Before).encode(Before(cents=1, data="/w==")))
    assert exactly(back) == exactly(After(cents=1, data="/w=="))


def test_an_attribute_that_the_class_now_sets_is_made_for_stored_values():
    Before = payment("dataclass")

    @dataclasses.dataclass
    class Payment:
        cents: int
        note: str = ""

        def __post_init__(self):
            self.cents += 1
            self.label = f"{self.note}!"

    back = Codec(Payment).decode(Codec(Before).encode(Before(cents=1, note="a")))
    assert vars(back) == {"cents": 1, "note": "a", "label": "a!"}


@pytest.mark.parametrize("how", ["taken", "left at close", "carried", "sent before the wait"])
async def test_what_a_factory_gives_a_payload_is_fixed(wf, worker, kind, how):
    Sent = payment(kind)
    Ticket = payment(kind, id=(uuid.UUID, dataclasses.field(default_factory=uuid.uuid4)))
    filed = []

    @wf.step
    async def send() -> None:
        await Sent(cents=1).resume("desk")

    @wf.step
    async def file(id: uuid.UUID) -> None:
        filed.append(id)

    @wf.workflow
    async def desk(is_continued: bool = False) -> uuid.UUID:
        if is_continued and how == "sent before the wait":
            await send()
        hook = Ticket.wait("desk")
        if not is_continued and how == "left at close":
            await hook.get_conflict()
            _, (ticket,) = await asyncio.gather(Sent(cents=1).resume("desk"), hook.close())
        else:
            if not is_continued and how != "sent before the wait":
                await send()
            if not is_continued and how != "taken":
                await tarry.continue_as_new(True)
            ticket = await hook
        await file(ticket.id)
        await tarry.sleep(0.01)
        return ticket.id

    async with worker():
        assert [await result(await tarry.start(desk))] == filed


def model(name, config=None, **fields):
    bases = (tarry.BaseHook, pydantic.BaseModel)
    return pydantic.create_model(name, __base__=bases, __cls_kwargs__=config, **fields)


def across(before, value, after):
    return Codec(after).decode(Codec(before).encode(value))


CENTS = Annotated[int, pydantic.AfterValidator(lambda dollars: 100 * dollars)]


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    "changes",
    [
        {"to": model("Renamed", cents=CENTS)},
        {"to": model("Renamed", cents=CENTS, note=(str, ""))},
        {"state": Literal["new", "paid"]},
        {"count": int | None},
        {"count": Decimal},
        {"count": None},
        {"rate": (Decimal, pydantic.Field("1.5", validate_default=True))},
    ],
    ids=["renamed", "renamed and grown", "option", "widened", "retyped", "removed", "validated"],
)
def test_no_change_makes_a_validator_act_twice_on_another_field(changes, count):
    fields = {"cents": CENTS, "to": model("To", cents=CENTS), "state": Literal["new"], "count": int}
    Before = model("Order", **fields)
    After = model("Order", **{name: each for name, each in (fields | changes).items() if each})
    given = Before(cents=1, to={"cents": 2}, state="new", count=3)
    back = across(list[Before], [given] * count, list[After])
    assert [(type(each), each.cents, each.to.cents) for each in back] == [(After, 100, 200)] * count


def test_what_is_made_from_a_field_that_was_altered_twice_is_refused():
    Before = payment("dataclass")

    @dataclasses.dataclass
    class Payment:
        cents: int
        note: str = ""

        def __post_init__(self):
            self.cents *= 100
            self.label = str(self.cents)

    with pytest.raises(tarry.SerializationError, match="cannot be given its label"):
        across(Before, Before(cents=1), Payment)


def test_a_member_of_a_union_never_becomes_its_sibling():
    Rejected, Approved = model("Rejected", by=int), model("Approved", by=int)

    def read_as(changed):
        return across(Rejected | Approved, Approved(by=1), Rejected | changed)

    for annotation in (int | None, Decimal):
        assert type(read_as(Changed := model("Approved", by=annotation))) is Changed
    with pytest.raises(tarry.TypeValidationError, match="why"):
        read_as(model("Approved", by=int, why=str))
    for annotation in (int, Decimal):
        with pytest.raises(tarry.SerializationError, match="any of Rejected, Accepted"):
            read_as(model("Accepted", by=annotation))


def test_a_renamed_member_of_a_union_is_known_by_its_tag():
    Cat, Dog, Hound = (
        model(name, kind=Literal[kind], age=int)
        for name, kind in (("Cat", "cat"), ("Dog", "dog"), ("Hound", "dog"))
    )
    assert across(Cat | Dog, Dog(kind="dog", age=1), Cat | Hound) == Hound(kind="dog", age=1)


def test_a_validated_default_is_no_difference():
    added = {"rate": (Decimal, pydantic.Field("1.5", validate_default=True))}
    Before, After = model("Fee", cents=int), model("Fee", cents=int, **added)
    stored = Codec(Before).encode(Before(cents=1))
    assert comparing.same(stored, Codec(After).encode(After(cents=1)))
    assert not comparing.same(stored, Codec(After).encode(After(cents=1, rate=2)))


def test_a_named_tuple_keeps_its_fields_apart_when_their_order_changes():
    Before = NamedTuple("Place", [("north", int), ("east", int)])  # noqa: UP014

    class Place(NamedTuple):
        east: int
        north: int
        up: int = 0

    assert across(Before, Before(north=1, east=2), Place) == Place(north=1, east=2)


@pytest.mark.parametrize("rolls_back", [False, True])
async def test_a_payload_that_forbids_extras_may_gain_a_field(wf, worker, rolls_back):
    fields = [{"cents": int}, {"cents": int, "note": (str, "")}][:: -1 if rolls_back else 1]
    Taken, Sent = (model("Payment", {"extra": "forbid"}, **each) for each in fields)

    @wf.workflow
    async def take() -> int:
        return (await Taken.wait("pay")).cents

    async with worker():
        run = await tarry.start(take)
        await Sent(cents=2).resume("pay", wait=20)
        assert await result(run) == 2


def test_a_typed_dict_that_has_changed_inside_a_model_is_validated():
    def order(price):
        return model("Order", price=price)

    Before = order(TypedDict("Price", {"amount": str}))
    given = Before(price={"amount": "1.5"})
    retyped, remade = TypedDict("Price", {"amount": Decimal}), model("Price", amount=str)
    assert across(Before, given, order(retyped)).price == {"amount": Decimal("1.5")}
    assert across(Before, given, order(remade)).price == remade(amount="1.5")
    with pytest.raises(tarry.TypeValidationError, match="currency"):
        across(Before, given, order(TypedDict("Price", {"amount": str, "currency": str})))


def test_a_field_is_renamed_by_way_of_an_alias():
    Before, After = model("Fee", old=int), model("Fee", new=(int, pydantic.Field(0, alias="old")))
    assert across(Before, Before(old=1), After).new == 1


def test_a_member_that_a_union_has_lost_is_not_taken_for_another():
    Approved, Rejected = model("Approved", note=(str, "")), model("Rejected", why=str)
    with pytest.raises(tarry.SerializationError, match="holds a Rejected"):
        across(Approved | Rejected, Rejected(why="no"), Approved | model("Later", days=int))


def test_a_decorated_steps_result_does_not_turn_into_a_dict():
    Before, After = model("Fee", cents=int), model("Fee", cents=int, currency=str)
    with pytest.raises(tarry.TypeValidationError, match="currency"):
        Codec(After, is_binding=False).decode(Codec(Before).encode(Before(cents=1)))
