"""What eventbus stores beside a saga's own row, in the same database."""

import hashlib
import json

import msgspec
from django.db import models

from eventbus.models.base import Table
from eventbus.models.fields import ExactCharField

MAX_KEY_LENGTH = 255


def instance_id(saga: str, key: str) -> int:
    """A signed 64-bit hash, for indexes and locks. It is stored, so it must never change."""
    named = json.dumps([saga, key]).encode()
    return int.from_bytes(hashlib.blake2b(named, digest_size=8).digest(), signed=True)


class SagaEventRow(Table):
    """An event that has reached one instance of a saga."""

    saga = models.CharField(max_length=200)
    key = ExactCharField(max_length=MAX_KEY_LENGTH)
    instance = models.BigIntegerField(db_index=True)
    """The `instance_id` of `saga` and `key`."""
    at = models.DateTimeField()
    event_type = ExactCharField(max_length=255)
    aggregate_type = ExactCharField(max_length=255)
    # For people: shortened and made printable.
    event_id = models.CharField(max_length=255)
    aggregate_id = models.CharField(max_length=255, blank=True)

    class Meta(Table.Meta):
        abstract = True


class KeptEvent(SagaEventRow):
    """An event that came before its saga wanted it. It is deleted by the step that takes it."""

    VERSION = 1

    version = models.SmallIntegerField(default=VERSION)
    document = models.BinaryField()
    """MessagePack: the event's data, headers and position. See `sagas/kept.py`."""
    lane = models.BigIntegerField()
    """A hash of the event's aggregate. A lane's rows wait behind one that has failed."""
    failed_in = models.CharField(max_length=100, null=True)  # noqa: DJ001
    """The state in which its step raised, or "" before the start. Its retries are a delivery."""
    error = models.TextField(blank=True)
    """Empty if the step only asked to wait, as with `Defer`."""
    is_queued = models.BooleanField(default=False)
    """A `SagaRetry` for it is on its way to the saga's subscriber."""

    class Meta(SagaEventRow.Meta):
        indexes = [models.Index(fields=["saga", "at"], name="eventbus_kept_age")]

    @property
    def data(self) -> bytes | None:
        """The event's data, as JSON."""
        found: bytes | None = msgspec.msgpack.decode(self.document)["data"]
        return found


class SagaHistoryEntry(SagaEventRow):
    """What became of one event, or timeout, at one instance of a saga."""

    class Outcome(models.TextChoices):
        # `step` ran.
        HANDLED = "handled"
        # The saga had finished, and had no step for it.
        IGNORED = "ignored"
        # It was kept, and an operator dropped it.
        DISCARDED = "discarded"

    outcome = models.CharField(max_length=10, choices=Outcome)
    step = models.CharField(max_length=255, blank=True)
    from_state = models.CharField(max_length=100, blank=True)
    """Empty before the start."""
    to_state = models.CharField(max_length=100, blank=True)
    data = models.BinaryField(null=True)
    """The event's JSON, if no step has had it."""

    class Meta(SagaEventRow.Meta):
        indexes = [models.Index(fields=["saga", "id"], name="eventbus_saga_recent")]
