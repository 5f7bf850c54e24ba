"""Schedules live on the broker. Only those that cannot be read come here."""

from django.db import models

from eventbus.models.base import Table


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

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.topic}[{self.partition}]@{self.offset}"
