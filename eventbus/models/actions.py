"""What operators have done, and copies of the events that they discarded or edited."""

from django.db import models

from eventbus.models.base import Table


class OperatorAction(Table):
    """One entry of the action log."""

    class Via(models.TextChoices):
        CONSOLE = "console"
        COMMAND = "command"

    scope = models.UUIDField()
    """A hash of the namespace, the service and the connection's alias."""
    at = models.DateTimeField(db_index=True)
    by = models.CharField(max_length=255)
    """The admin's user, or a command's `user@host`."""
    via = models.CharField(max_length=10, choices=Via)
    subscriber = models.CharField(max_length=200, blank=True)
    summary = models.CharField(max_length=255)
    details = models.TextField(blank=True)

    class Meta(Table.Meta):
        indexes = [models.Index(fields=["scope", "id"], name="eventbus_action_scope")]

    def __str__(self) -> str:
        return self.summary


class AffectedEvent(Table):
    """An event that an action applied to. Its text is shortened and made printable."""

    action_id = models.BigIntegerField(db_index=True)
    aggregate_id = models.CharField(max_length=255, blank=True, db_index=True)
    event_id = models.CharField(max_length=255, blank=True, db_index=True)
    event_type = models.CharField(max_length=255, blank=True)
    handler = models.CharField(max_length=255, blank=True)
    copy = models.BinaryField(null=True)
    """Its row from before a discard or an edit, as a `RowCopy`."""
    restorable_until = models.DateTimeField(null=True, db_index=True)
    """Set by a discard. `copy` is cleared after this time."""
    restored_at = models.DateTimeField(null=True)
    edited_data = models.BinaryField(null=True)
    """What an edit put in place of the data in `copy`."""


class Rebuild(Table):
    """A consumer group's latest rebuild, from which its progress is worked out."""

    group_id = models.UUIDField(primary_key=True)
    document = models.BinaryField()
    """A `RebuildRecord`."""
