"""Deliveries that the database answers for, so that the commit can move past them."""

import msgspec
from django.db import models
from django.utils import timezone

from eventbus.core.records import Headers, Record
from eventbus.models.base import Table


class DeadLetter(Table):
    """A delivery that failed for good, or one that waits in the database for its turn."""

    class State(models.TextChoices):
        FAILED = "failed"
        HELD = "held"
        # An operator's wishes, until the partition's owner has taken note of them.
        REPLAYED = "replayed"
        DISCARDED = "discarded"

    identity = models.UUIDField(unique=True)
    """Of the group, record and handler: storing a delivery again adds no row."""
    subscriber = models.CharField(max_length=200)
    group = models.CharField(max_length=700)
    handler = models.CharField(max_length=255)
    peers = models.JSONField(default=list)
    """Every handler that wanted the event, so that none gets it twice if it is read anew."""
    state = models.CharField(max_length=10, choices=State)
    holds_lane = models.BooleanField(default=True)
    lane = models.TextField()
    """The lane's key, as JSON."""
    lane_id = models.UUIDField()
    """Of the group, partition and lane key."""
    partition_id = models.UUIDField()
    """Of the group and partition."""

    topic = models.CharField(max_length=500)
    partition = models.IntegerField()
    offset = models.BigIntegerField()
    index = models.IntegerField(default=0)
    step = models.IntegerField(default=0)
    timestamp = models.BigIntegerField(default=-1)
    key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    headers = models.BinaryField()
    """A MessagePack array of [name, bytes or nil]."""
    size = models.IntegerField(default=0)

    # For people: shortened and made printable.
    aggregate_id = models.CharField(max_length=255, blank=True)
    event_id = models.CharField(max_length=255, blank=True)
    event_type = models.CharField(max_length=255, blank=True)
    error_type = models.CharField(max_length=255, blank=True)
    error = models.TextField(blank=True)
    traceback = models.TextField(blank=True)
    attempts = models.IntegerField(default=0)
    stored_at = models.DateTimeField(default=timezone.now)
    failed_at = models.DateTimeField(null=True)

    class Meta(Table.Meta):
        indexes = [
            models.Index(fields=["lane_id", "offset", "index", "step"], name="eventbus_dl_lane"),
            models.Index(fields=["partition_id", "state"], name="eventbus_dl_partition"),
            models.Index(
                fields=["state", "subscriber", "handler", "error_type"], name="eventbus_dl_cause"
            ),
            models.Index(fields=["aggregate_id"], name="eventbus_dl_aggregate"),
        ]

    def __str__(self) -> str:
        return f"{self.handler} on {self.topic}[{self.partition}]@{self.offset}"

    @property
    def record(self) -> Record:
        """The original, whole."""
        headers: Headers = msgspec.msgpack.decode(self.headers, type=list[tuple[str, bytes | None]])
        key = None if self.key is None else bytes(self.key)
        value = None if self.value is None else bytes(self.value)
        return Record(
            self.topic, self.partition, self.offset, key, value, headers, self.timestamp, self.size
        )


class InboxEntry(Table):
    """Proof that a delivery's transaction committed."""

    id = models.UUIDField(primary_key=True)
    """The delivery's idempotency key."""
    handled_at = models.DateTimeField(db_index=True)
