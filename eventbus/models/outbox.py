"""Events that are committed but not yet on the broker, and who is sending them."""

from django.db import models

from eventbus.models.base import Table


class OutboxRow(Table):
    """One record, ready to send. It is deleted once the broker has confirmed it."""

    VERSION = 1

    class State(models.IntegerChoices):
        READY = 0
        # A lane has at most one failed or discarded row, and its held rows wait for that one.
        FAILED = 1
        HELD = 2
        # An operator's wish, until the relay has taken note of it.
        DISCARDED = 3

    version = models.SmallIntegerField(default=VERSION)
    channel = models.CharField(max_length=255)
    """The namespace and the connection's alias: which relay sends it."""
    lane = models.BigIntegerField()
    """A hash of the channel, topic and aggregate id. A lane is sent in the order of `id`."""
    state = models.SmallIntegerField(choices=State, default=State.READY)

    topic = models.CharField(max_length=500)
    key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    headers = models.BinaryField()
    """A MessagePack array of [name, bytes or nil]."""
    schedule_id = models.BinaryField(null=True)
    """Of a schedule or a cancellation: it picks the partition, in place of the key."""
    event_id = models.CharField(max_length=255)
    event_type = models.CharField(max_length=255)
    created_at = models.DateTimeField()

    attempts = models.IntegerField(default=0)
    error = models.TextField(blank=True)
    refused = models.BooleanField(default=False)
    """The broker answered, and said no."""
    retry_at = models.DateTimeField(null=True)
    """Of a failed row; null while the broker's answer is still awaited."""

    class Meta(Table.Meta):
        indexes = [
            models.Index(fields=["channel", "state", "id"], name="eventbus_outbox_queue"),
            models.Index(fields=["lane", "state"], name="eventbus_outbox_lane"),
        ]

    def __str__(self) -> str:
        return f"{self.event_type} {self.event_id} for {self.topic}"


class RelayLease(Table):
    """Only the holder of `token` sends the channel's rows, and only until `expires_at`."""

    channel = models.CharField(max_length=255, primary_key=True)
    token = models.UUIDField(null=True)
    holder = models.CharField(max_length=255, blank=True)
    """For people: its host and process id."""
    expires_at = models.DateTimeField()
    """By the database's clock."""


class MalformedSchedule(Table):
    """A record of a schedule topic that the scheduler set aside, whole, with the cause."""

    id = models.UUIDField(primary_key=True)
    """Of the record's place and content: replaying the topic adds no row."""
    topic = models.CharField(max_length=500)
    partition = models.IntegerField()
    offset = models.BigIntegerField()
    key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    cause = models.TextField()
    found_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.topic}[{self.partition}]@{self.offset}"
