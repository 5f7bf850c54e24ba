from django.db import models


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        PAID = "paid"
        CANCELLED = "cancelled"

    class Tenant(models.TextChoices):
        ACME = "acme"
        BIJOU = "bijou"

    id = models.CharField(primary_key=True, max_length=40)
    tenant = models.CharField(max_length=20, choices=Tenant, default=Tenant.ACME)
    email = models.EmailField()
    country = models.CharField(max_length=2)
    product = models.CharField(max_length=100)
    quantity = models.PositiveIntegerField()
    total = models.DecimalField(max_digits=10, decimal_places=2)
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)
    placed_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.id
