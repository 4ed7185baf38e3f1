"""Starting a workflow whose code is not imported."""

from decimal import Decimal

import pydantic
import pytest

import tarry
from tests.application import shop
from tests.application.shop import Paid, bill
from tests.support.waiting import result, until_status


class Line(pydantic.BaseModel):
    price: Decimal
    note: str = "none"


async def test_arguments_are_converted_and_defaults_apply_in_the_worker(store):
    billing = tarry.Workflows("billing")

    @billing.workflow(aliases=["old"])
    async def invoice(first: Line, second: Line, tax: Decimal = Decimal(2), **labels: int) -> Line:
        return Line(price=first.price + second.price + tax, note=repr(labels))

    given = {"first": Line(price=Decimal("1.10")), "second": {"price": "3"}}
    async with tarry.Worker(billing, store):
        pass
    async with tarry.connect(store):
        typed = await tarry.start(tarry.workflow_ref("invoice", "billing", type=Line), **given)
        plain = await tarry.start(tarry.workflow_ref("billing/old"), tax=0, shop="7", **given)
    async with tarry.Worker(billing, store):
        assert await result(typed) == Line(price=Decimal("6.10"), note="{}")
        assert await result(plain) == {"price": Decimal("4.10"), "note": "{'shop': 7}"}


async def test_it_serves_wherever_a_workflow_is_started(wf, worker):
    by_name = tarry.workflow_ref("bill")

    @wf.workflow
    async def parent() -> str:
        with pytest.raises(tarry.UsageError, match="Did you mean bill"):
            await tarry.start(tarry.workflow_ref("bil"))
        return await (await tarry.start(by_name, order=1)).return_value()

    async with worker([wf, shop.wf]):
        assert await result(await tarry.start(parent)) == "1 EUR"
        keyed = await tarry.start(by_name.with_options(key="k"), order=2)
        assert keyed == await tarry.start(bill.with_options(key="k"), 2)
        assert keyed == await tarry.start(by_name.with_options(key="k"), order=2)
        collect = tarry.workflow_ref("collect").bind(token="t", count=1)
        assert await result(await Paid(3).post("t", start=collect)) == [3]
        nightly = await tarry.schedule("nightly", by_name.bind(order=4), every="1 day")
        assert await result(await nightly.trigger()) == "4 EUR"


async def test_name_that_no_worker_has_had_is_refused_with_the_nearest(store):
    async with tarry.connect(store):
        with pytest.raises(tarry.UsageError, match="Start one that has it"):
            await tarry.start(tarry.workflow_ref("bill"))
    async with tarry.Worker(shop.wf, store):
        for name in ("colect", "shop/collect"):
            typo = tarry.workflow_ref(name)
            for call in (
                tarry.start(typo),
                Paid(1).post("t", start=typo.bind()),
                tarry.schedule("nightly", typo.bind(), every="1 day"),
            ):
                with pytest.raises(tarry.UsageError, match=r"Did you mean collect\?"):
                    await call
        with pytest.raises(tarry.ArgumentError, match="go by name"):
            await tarry.start(tarry.workflow_ref("bill"), 1)
        assert await shop.all_runs() == []


async def test_argument_that_the_workflow_lacks_is_named(store):
    async with tarry.Worker(shop.wf, store):
        run = await tarry.start(tarry.workflow_ref("bill"), order=1, colour="red")
        await until_status(run, "stalled")
        assert "colour" in str((await run.info()).error)
