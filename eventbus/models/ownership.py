"""What the owner of a partition records for the next owner."""

from django.db import models

from eventbus.models.base import Table


class Ownership(Table):
    """Written at each assignment. Only the holder of `token` may change the partition's rows."""

    id = models.UUIDField(primary_key=True)
    """A hash of the group and partition."""
    token = models.UUIDField(null=True)
    """Cleared on a revoke, so an owner that finds one knows that the last exited uncleanly."""
    level = models.BigIntegerField()
    """The commit level at the assignment."""
    deaths = models.IntegerField(default=0)
    """How many owners in a row have exited uncleanly at that level."""


class Handover(Table):
    """A lane whose handler outlived a revoke. Its process renews the lease until it ends."""

    partition_id = models.UUIDField(db_index=True)
    lane = models.TextField()
    expires_at = models.DateTimeField()


class Suspect(Table):
    """A delivery started after an unclean exit. The row remains only if its process dies."""

    identity = models.UUIDField(primary_key=True)
    partition_id = models.UUIDField(db_index=True)
    deaths = models.IntegerField(default=0)


class CommitRecord(Table):
    """A copy of a commit that the broker has accepted, a few seconds old at most."""

    id = models.UUIDField(primary_key=True)
    """A hash of the group and partition."""
    offset = models.BigIntegerField()
    log_id = models.CharField(max_length=100, blank=True)
    """The broker's id for the topic, which a recreated one does not share."""


class KnownHandler(Table):
    """A handler that a subscriber has run."""

    id = models.UUIDField(primary_key=True)
    """A hash of the service, the subscriber and the handler's name."""
    service_id = models.UUIDField(db_index=True)
    subscriber = models.CharField(max_length=200)
    group = models.CharField(max_length=700)
    handler = models.TextField()
    aggregate = models.TextField()
    forgotten = models.BooleanField(default=False)
    """An operator has allowed it to start afresh in another subscriber."""
