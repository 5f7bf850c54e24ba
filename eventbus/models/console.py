"""The tables through which consumers report to operators, and operators control consumers."""

import uuid
from typing import TypeVar

import msgspec
from django.db import models

from eventbus.models.base import Table

T = TypeVar("T")

_GROUPS = uuid.UUID("0b6f3c52-7d0e-4b8a-9c41-5e2a8d17f6b3")


def group_id(group: str) -> uuid.UUID:
    """The key of a consumer group in these tables. It is stored, so it must never change."""
    return uuid.uuid5(_GROUPS, group)


def decode(document: bytes | memoryview, kind: type[T]) -> T | None:
    """Decodes a `document` column. Returns None for another version's, as during a deploy."""
    try:
        return msgspec.json.decode(bytes(document), type=kind)
    except msgspec.DecodeError:
        return None


class Presence(Table):
    """One process's latest `ProcessReport` on one subscriber. It is valid until `expires_at`."""

    id = models.UUIDField(primary_key=True)
    group_id = models.UUIDField()
    expires_at = models.DateTimeField()
    """By the database's clock."""
    document = models.BinaryField()


class LastReading(Table):
    """A consumer group's latest `LagSample`."""

    group_id = models.UUIDField(primary_key=True)
    taken_at = models.FloatField()
    """Seconds since the epoch."""
    subscription = models.BooleanField(default=False)
    """The group belongs to a `subscribe()` call, so other processes know of it only from here."""
    document = models.BinaryField()


class Sample(Table):
    """One point of a chart. A group has a fixed number of slots, which are overwritten in turn."""

    id = models.UUIDField(primary_key=True)
    """A hash of the group, the step and the slot."""
    group_id = models.UUIDField()
    step = models.IntegerField()
    """Seconds between this chart's points."""
    at = models.FloatField()
    lag = models.BigIntegerField()
    """The highest within the step, with the deliveries that wait in the database."""
    arrived = models.BigIntegerField()
    handled = models.BigIntegerField()
    """Like `arrived`, a running total: only differences mean anything."""

    class Meta(Table.Meta):
        indexes = [models.Index(fields=["group_id", "step"], name="eventbus_sample_chart")]


class Control(Table):
    """What an operator asks of running consumers. They ignore a kind that they do not know."""

    class Kind(models.TextChoices):
        # It lasts until an operator resumes, which deletes the row.
        PAUSE = "pause"
        # The partition's owner moves to `offset`, then deletes the row.
        SEEK = "seek"
        # The partition's owner clears its events from the inbox, moves to `offset`, then
        # deletes the row.
        REBUILD = "rebuild"
        # The partition's owner stores one aggregate's events from `offset` on as rows, and
        # deletes this one in the same transaction.
        RERUN = "rerun"
        # A dead letter was restored. The partition's owner starts to watch for its replay, then
        # deletes the row.
        RESTORE = "restore"

    group_id = models.UUIDField(db_index=True)
    kind = models.CharField(max_length=10, choices=Kind)
    topic = models.CharField(max_length=500, blank=True)
    """Empty for a pause of the whole subscriber."""
    partition = models.IntegerField(null=True)
    offset = models.BigIntegerField(null=True)
    forward_only = models.BooleanField(default=False, db_default=False)
    """The seek skips what is unfinished below `offset`, and repeats nothing."""
    asked_by = models.CharField(max_length=255, blank=True)
    asked_at = models.FloatField()
    document = models.BinaryField(null=True)
    """For a rebuild or a rerun, a `RepairRequest`."""


class Console(LastReading):
    """The admin's entry for the console, and the holder of its permissions."""

    class Meta:
        proxy = True
        verbose_name_plural = "console"
        default_permissions = ()
        permissions = [
            ("view_console", "Can view the console"),
            ("view_payloads", "Can read event payloads and tracebacks"),
            ("operate", "Can pause, seek, replay and discard"),
        ]
