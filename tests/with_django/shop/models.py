import uuid

from django.db import models


class Customer(models.Model):
    name = models.CharField(max_length=50, unique=True)
    cents = models.BigIntegerField(default=0)


class OrderQuerySet(models.QuerySet):
    def close(self):
        return self.update(state="closed")


class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE, related_name="orders")
    state = models.CharField(max_length=10, default="due")
    cents = models.BigIntegerField(default=0)
    details = models.JSONField(default=dict)
    price = models.DecimalField(max_digits=10, decimal_places=2, null=True)
    placed = models.DateTimeField(null=True)
    opens = models.TimeField(null=True)
    changed = models.DateTimeField(auto_now=True)

    objects = OrderQuerySet.as_manager()


class GiftOrder(Order):
    note = models.TextField(default="")


class Receipt(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    order = models.ForeignKey(Order, models.CASCADE)
    made = models.DateTimeField(auto_now_add=True)
    copies = models.IntegerField(db_default=2)
