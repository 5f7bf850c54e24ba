from django.db import models

from eventbus.models.base import Table


class InboxEntry(Table):
    """Proof that a delivery's transaction committed."""

    id = models.UUIDField(primary_key=True)
    """The delivery's idempotency key."""
    handled_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.id)
