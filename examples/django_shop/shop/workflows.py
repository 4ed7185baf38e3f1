from dataclasses import dataclass

from django.db import connection, transaction

import tarry
from shop.models import Charge, Order

wf = tarry.Workflows()


@dataclass
class Shipped(tarry.BaseHook):
    tracking: str


@wf.step
@transaction.atomic
def charge(order_id: int) -> int:
    order = Order.objects.get(pk=order_id)
    return tarry.once(
        connection, "charge", lambda: Charge.objects.create(order=order, cents=order.cents).pk
    )


@wf.step
async def record_tracking(order_id: int, tracking: str) -> None:
    await Order.objects.filter(pk=order_id).aupdate(tracking=tracking)


@wf.workflow
async def fulfil(order_id: int) -> None:
    await charge(order_id)
    async with Shipped.wait(f"order:{order_id}") as hook:
        shipped = await hook
    await record_tracking(order_id, shipped.tracking)
