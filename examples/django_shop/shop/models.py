from django.db import models


class Order(models.Model):
    cents = models.PositiveIntegerField()
    tracking = models.TextField(default="")


class Charge(models.Model):
    order = models.ForeignKey(Order, on_delete=models.PROTECT)
    cents = models.PositiveIntegerField()
