"""A Django model with a column of each kind, for Debezium to watch."""

from django.apps.registry import Apps
from django.contrib.postgres.fields import ArrayField, HStoreField, IntegerRangeField
from django.db import models

# Apart from the project's apps, so that no other test meets these tables.
_APPS = Apps()


class Columns(models.Model):
    id = models.BigIntegerField(primary_key=True)
    ref = models.UUIDField()
    status = models.CharField(max_length=20)
    total = models.DecimalField(max_digits=10, decimal_places=2)
    quantity = models.IntegerField()
    ratio = models.FloatField()
    paid = models.BooleanField()
    created = models.DateTimeField()
    due = models.DateField()
    slot = models.TimeField()
    wait = models.DurationField()
    meta = models.JSONField()
    address = models.JSONField()
    labels = HStoreField()
    notes = models.TextField()
    blob = models.BinaryField()
    ip = models.GenericIPAddressField()
    sizes = IntegerRangeField()
    tags = ArrayField(models.TextField())
    counts = ArrayField(models.IntegerField())
    refs = ArrayField(models.UUIDField())
    prices = ArrayField(models.DecimalField(max_digits=10, decimal_places=2))
    extras = ArrayField(models.JSONField())
    gift_note = models.TextField(null=True)  # noqa: DJ001

    class Meta:
        abstract = True
        apps = _APPS
        app_label = "shop"

    def __str__(self):
        return str(self.id)


class Order(Columns):
    """PostgreSQL logs only its key."""

    class Meta(Columns.Meta):
        db_table = "orders"


class AuditedOrder(Columns):
    """It gets `REPLICA IDENTITY FULL`."""

    class Meta(Columns.Meta):
        db_table = "audited"


class Ticket(models.Model):
    """Debezium fills a deleted row's `state` with the column's default."""

    id = models.UUIDField(primary_key=True)
    state = models.CharField(max_length=20, db_default="open")
    tries = models.IntegerField(db_default=3, null=True)
    opened = models.DateTimeField(db_default=models.functions.Now())
    price = models.DecimalField(max_digits=10, decimal_places=2, db_default=5)
    seat = models.IntegerField()

    class Meta:
        apps = _APPS
        app_label = "shop"
        db_table = "tickets"

    def __str__(self):
        return str(self.id)
