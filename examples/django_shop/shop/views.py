from django.db import connection, transaction
from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

import tarry
from shop.models import Order
from shop.workflows import Shipped, fulfil


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(cents=int(request.POST["cents"]))
    run_id = tarry.outbox(connection).start(fulfil, order.pk)
    return JsonResponse({"order": order.pk, "run": run_id}, status=201)


@require_POST
def mark_shipped(request, order_id):
    shipped = Shipped(request.POST["tracking"])
    tarry.outbox(connection).post(shipped, f"order:{order_id}", resume_id="shipped")
    return HttpResponse(status=202)


def show_order(request, order_id):
    order = get_object_or_404(Order, pk=order_id)
    return JsonResponse({"charges": order.charge_set.count(), "tracking": order.tracking})


urlpatterns = [
    path("orders", place_order),
    path("orders/<int:order_id>", show_order),
    path("orders/<int:order_id>/shipped", mark_shipped),
]
