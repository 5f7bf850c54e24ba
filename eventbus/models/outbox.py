"""Events that are committed but not yet on the broker, and the relay that sends them."""

from django.db import models

from eventbus.models.base import Table


class OutboxRow(Table):
    """One record, ready to send. It is deleted once the broker has confirmed it."""

    VERSION = 1

    class State(models.IntegerChoices):
        # The relay sends it, then deletes it or changes this to FAILED.
        READY = 0
        # The broker has not taken it. The relay retries until it can delete
        # the row, unless an operator changes this to DISCARDED.
        FAILED = 1
        # It waits behind its lane's one FAILED or DISCARDED row. The relay
        # changes this to READY when it deletes that row.
        HELD = 2
        # An operator dropped it. The relay deletes the row.
        DISCARDED = 3

    version = models.SmallIntegerField(default=VERSION)
    channel = models.CharField(max_length=255)
    """The namespace and the connection's alias: which relay sends it."""
    lane = models.BigIntegerField()
    """A hash of the channel, topic and aggregate id. A lane is sent in the order of `id`."""
    turn_key = models.BigIntegerField(null=True)
    """Hashes of the channel, topic and tenant. In a backlog, different keys take turns.

    It is null in the rows of earlier releases, which are sent by age alone.
    """
    state = models.SmallIntegerField(choices=State, default=State.READY)

    topic = models.CharField(max_length=500)
    key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    headers = models.BinaryField()
    """A MessagePack array of [name, bytes or nil]."""
    schedule_id = models.BinaryField(null=True)
    """Set on a schedule or a cancellation. It picks the partition, in place of the key."""
    event_id = models.CharField(max_length=255)
    event_type = models.CharField(max_length=255)
    created_at = models.DateTimeField()

    attempts = models.IntegerField(default=0)
    error = models.TextField(blank=True)
    refused = models.BooleanField(default=False)
    """The broker rejected the record, as opposed to not answering."""
    retry_at = models.DateTimeField(null=True)
    """When a failed row is sent again. Null while the broker's answer is still awaited."""

    class Meta(Table.Meta):
        indexes = [
            models.Index(fields=["channel", "state", "id"], name="eventbus_outbox_queue"),
            models.Index(fields=["lane", "state"], name="eventbus_outbox_lane"),
            # With the state first, planners would take it for queries that the others serve better.
            models.Index(fields=["turn_key", "state", "id"], name="eventbus_outbox_turns"),
        ]

    def __str__(self) -> str:
        return f"{self.event_type} {self.event_id} for {self.topic}"


class RelayLease(Table):
    """Only the holder of `token` sends the channel's rows, and only until `expires_at`."""

    channel = models.CharField(max_length=255, primary_key=True)
    token = models.UUIDField(null=True)
    holder = models.CharField(max_length=255, blank=True)
    """The holder's host and process id, for display."""
    expires_at = models.DateTimeField()
    """By the database's clock."""


class MalformedSchedule(Table):
    """A copy of a schedule record that the scheduler could not read, with the cause."""

    id = models.UUIDField(primary_key=True)
    """A hash of the record's position and content, so that reading it again adds no row."""
    topic = models.CharField(max_length=500)
    partition = models.IntegerField()
    offset = models.BigIntegerField()
    key = models.BinaryField(null=True)
    value = models.BinaryField(null=True)
    cause = models.TextField()
    found_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.topic}[{self.partition}]@{self.offset}"
