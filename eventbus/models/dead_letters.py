"""Deliveries that are parked in the database, so that the commit can move past them."""

import msgspec
from django.db import models
from django.utils import timezone

from eventbus.core.records import Headers, Record
from eventbus.models.base import Table


class DeadLetter(Table):
    """A delivery that failed for good, or one that waits in the database for its turn."""

    class State(models.TextChoices):
        # Its handler failed for good. An operator changes this to REPLAYED or DISCARDED.
        FAILED = "failed"
        # It waits for its turn: held behind a FAILED row, spilled, or replaying. The
        # partition's owner runs it, then deletes it or changes this to FAILED.
        HELD = "held"
        # An operator asked for a replay. The partition's owner changes this
        # to HELD at its next poll, then runs the row.
        REPLAYED = "replayed"
        # An operator dropped it. The partition's owner deletes the row at its
        # next poll, then runs what was held behind it.
        DISCARDED = "discarded"

    identity = models.UUIDField(unique=True)
    """A hash of the group, record and handler, so that storing a delivery again adds no row."""
    subscriber = models.CharField(max_length=200)
    group = models.CharField(max_length=700)
    handler = models.CharField(max_length=255)
    peers = models.JSONField(default=list)
    """Every handler that wanted the event, so that none gets it twice if it is routed again."""
    state = models.CharField(max_length=10, choices=State)
    holds_lane = models.BooleanField(default=True)
    """While it is FAILED, its lane's later rows wait. False with on_failure="skip"."""
    lane = models.TextField()
    """The lane's key, as JSON."""
    lane_id = models.UUIDField()
    """A hash of the group, partition and lane key."""
    partition_id = models.UUIDField()
    """A hash of the group and partition."""

    topic = models.CharField(max_length=500)
    partition = models.IntegerField()
    offset = models.BigIntegerField()
    index = models.IntegerField(default=0)
    """See `event_index`. `step` is the handler's place among the event's."""
    step = models.IntegerField(default=0)
    timestamp = models.BigIntegerField(default=-1)
    key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    headers = models.BinaryField()
    """A MessagePack array of [name, bytes or nil]."""
    size = models.IntegerField(default=0)
    edited_data = models.BinaryField(null=True)
    """JSON from an operator, which the handler gets in place of the event's data."""

    # For people: shortened and made printable.
    aggregate_id = models.CharField(max_length=255, blank=True)
    event_id = models.CharField(max_length=255, blank=True)
    event_type = models.CharField(max_length=255, blank=True)
    tenant = models.CharField(max_length=255, blank=True, default="", db_default="")
    error_type = models.CharField(max_length=255, blank=True)
    error = models.TextField(blank=True)
    traceback = models.TextField(blank=True)
    attempts = models.IntegerField(default=0)
    stored_at = models.DateTimeField(default=timezone.now)
    failed_at = models.DateTimeField(null=True)
    """It stays set through a replay, which tells a replayed row from a spilled one."""
    retried_at = models.DateTimeField(null=True)
    """When an attempt last failed while it was HELD. An operator may discard such a row too."""

    class Meta(Table.Meta):
        indexes = [
            models.Index(fields=["lane_id", "offset", "index", "step"], name="eventbus_dl_lane"),
            models.Index(fields=["partition_id", "state"], name="eventbus_dl_partition"),
            models.Index(
                fields=["state", "subscriber", "handler", "error_type"], name="eventbus_dl_cause"
            ),
            models.Index(fields=["aggregate_id"], name="eventbus_dl_aggregate"),
            models.Index(fields=["state", "failed_at", "id"], name="eventbus_dl_failed"),
            models.Index(fields=["retried_at"], name="eventbus_dl_retried"),
        ]

    def __str__(self) -> str:
        return f"{self.handler} on {self.topic}[{self.partition}]@{self.offset}"

    @property
    def event_index(self) -> int:
        """The event's place in its record.

        An edited row's `index` is the complement of that. A release that knows no `edited_data`
        then finds no such event and fails the row, where it would have run the original.
        """
        return ~self.index if self.index < 0 else self.index

    @property
    def is_retrying(self) -> bool:
        return self.state == self.State.HELD and self.retried_at is not None

    @property
    def record(self) -> Record:
        """The original record, with nothing shortened."""
        headers: Headers = msgspec.msgpack.decode(self.headers, type=list[tuple[str, bytes | None]])
        key = None if self.key is None else bytes(self.key)
        value = None if self.value is None else bytes(self.value)
        return Record(
            self.topic, self.partition, self.offset, key, value, headers, self.timestamp, self.size
        )


class InboxEntry(Table):
    """Written in a `dedupe=True` handler's transaction, so that a repeated delivery is skipped."""

    id = models.UUIDField(primary_key=True)
    """The delivery's idempotency key."""
    handled_at = models.DateTimeField(db_index=True)
