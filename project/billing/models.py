from django.db import models


class TaxRate(models.Model):
    country = models.CharField(primary_key=True, max_length=2)
    percent = models.DecimalField(max_digits=4, decimal_places=2)

    def __str__(self) -> str:
        return f"{self.country}: {self.percent}%"


class Invoice(models.Model):
    class Status(models.TextChoices):
        OPEN = "open"
        PAID = "paid"
        VOID = "void"

    order_id = models.CharField(max_length=40, unique=True)
    quantity = models.PositiveIntegerField()
    net = models.DecimalField(max_digits=10, decimal_places=2)
    tax = models.DecimalField(max_digits=10, decimal_places=2)
    status = models.CharField(max_length=10, choices=Status, default=Status.OPEN)
    document = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"Invoice for {self.order_id}"
