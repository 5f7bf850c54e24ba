"""What processes that share a rate have booked of it."""

from django.db import models

from eventbus.models.base import Table


class SharedRate(Table):
    """One `Rate(shared=True)`, or one tenant's part of it. A row in the past may be deleted."""

    id = models.UUIDField(primary_key=True)
    """A hash of the group, handler and tenant."""
    booked_until = models.DateTimeField()
    """By the database's clock."""
