from django.db import models


class Entry(models.Model):
    order_id = models.CharField(primary_key=True, max_length=40)
    text = models.TextField()

    class Meta:
        verbose_name_plural = "entries"

    def __str__(self) -> str:
        return self.order_id
