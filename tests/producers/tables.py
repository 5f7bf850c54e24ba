"""Django models with a column of each kind, and the changes that Debezium watches.

Only a `Site`'s processes import this.
"""

from uuid import UUID

from django.apps.registry import Apps
from django.contrib.postgres.fields import ArrayField, HStoreField, IntegerRangeField
from django.db import connection, models

from tests.producers.rows import VALUES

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


LARGE = {
    "meta": {"a": "x" * 4000},
    "labels": {"a": "x" * 4000},
    "notes": "x" * 4000,
    "blob": b"x" * 4000,
    "tags": ["a"] * 900,
    "counts": [1] * 900,
    "refs": [UUID(int=1)] * 900,
}
_ROW = VALUES | {"address": {"post_code": 8001}, "sizes": (1, 10)}


def create_tables():
    """With two rows for the snapshot."""
    with connection.schema_editor() as editor:
        for model in (Order, AuditedOrder, Ticket):
            editor.create_model(model)
        editor.execute("ALTER TABLE audited REPLICA IDENTITY FULL")
        for table in ("orders", "audited"):
            for column in LARGE:  # Uncompressed, so that these values are kept out of the row.
                editor.execute(f"ALTER TABLE {table} ALTER {column} SET STORAGE EXTERNAL")
    for model in (Order, AuditedOrder):
        model.objects.bulk_create([model(id=id, **_ROW) for id in (1, 2)])


def make_changes():
    for model in (Order, AuditedOrder):
        model.objects.filter(id=2).delete()
        model.objects.create(id=3, **_ROW | LARGE)
        model.objects.filter(id=3).update(status="paid")
    Ticket.objects.create(id=UUID(int=3), state="sold", seat=4).delete()
