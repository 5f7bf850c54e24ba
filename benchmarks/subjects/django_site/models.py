from django.db import models


class Invoice(models.Model):
    order_id = models.CharField(max_length=20)
    total = models.IntegerField()

    def __str__(self) -> str:
        return self.order_id
