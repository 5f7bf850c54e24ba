"""The journal of what happened to each event. `eventbus.store.journal` writes and reads it."""

from django.db import models

from eventbus.models.base import Table


class JournalRow(Table):
    """One `JournalEntry`. Each key is a 64-bit hash of an id and of the journal's name."""

    journal = models.BigIntegerField()
    """A hash of the namespace and the connection's alias."""
    at = models.BigIntegerField()
    """Milliseconds since the epoch."""
    aggregate_key = models.BigIntegerField(null=True)
    event_key = models.BigIntegerField()
    correlation_key = models.BigIntegerField(null=True)
    causation_key = models.BigIntegerField(null=True)
    document = models.BinaryField()

    class Meta(Table.Meta):
        indexes = [
            models.Index(fields=["journal", "at"], name="eventbus_journal_age"),
            models.Index(fields=["aggregate_key", "id"], name="eventbus_journal_aggregate"),
            models.Index(fields=["event_key"], name="eventbus_journal_event"),
            models.Index(fields=["correlation_key", "id"], name="eventbus_journal_correlation"),
            models.Index(fields=["causation_key"], name="eventbus_journal_causation"),
        ]


class JournalGap(Table):
    """A stretch of time in which one process's entries are missing, or may be."""

    class Cause(models.TextChoices):
        # Each writer has such a row, moves `since` as it writes, and deletes the row when it
        # stops cleanly. It counts as a gap only after `expires_at`.
        UNFINISHED = "unfinished"
        # The buffer filled while the database took no writes.
        OUTAGE = "outage"
        # The buffer filled because entries came faster than the database took them.
        OVERLOAD = "overload"

    id = models.UUIDField(primary_key=True)
    journal = models.BigIntegerField()
    cause = models.CharField(max_length=20, choices=Cause)
    holder = models.CharField(max_length=255)
    services = models.TextField()
    """What the process was running, for people."""
    since = models.FloatField()
    """Seconds since the epoch."""
    until = models.FloatField(null=True)
    """For an unfinished one, when another writer first saw that it had expired."""
    missed = models.BigIntegerField(null=True)
    """How many entries were dropped, if that is known."""
    expires_at = models.DateTimeField(null=True)
    """By the database's clock."""
