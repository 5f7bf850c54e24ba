"""The base of eventbus's models, which send no model signals.

Django has no public way to do that, so this uses `_raw_delete` and `_save_table`.
"""

import os
import socket
from typing import Any, TypeVar

from django.db import models, router, transaction

M = TypeVar("M", bound=models.Model)


class QuietQuerySet(models.QuerySet[M]):
    def delete(self) -> tuple[int, dict[str, int]]:
        """Deletes in one statement, with no signals. No table refers to another."""
        self._for_write = True
        count = self.order_by()._raw_delete(self.db) or 0
        return count, {self.model._meta.label: count}


class Table(models.Model):
    """Saving and deleting send no signals, or a receiver that publishes would trigger itself."""

    objects = QuietQuerySet.as_manager()

    class Meta:
        abstract = True
        default_permissions = ()

    def save_base(
        self,
        raw: bool = False,
        force_insert: Any = False,
        force_update: bool = False,
        using: str | None = None,
        update_fields: Any = None,
    ) -> None:
        using = using or router.db_for_write(type(self), instance=self)
        table = self._meta.concrete_model
        with transaction.mark_for_rollback_on_error(using):
            self._save_table(raw, table, force_insert, force_update, using, update_fields)  # type: ignore[attr-defined]
        self._state.db, self._state.adding = using, False

    def delete(self, using: Any = None, keep_parents: bool = False) -> tuple[int, dict[str, int]]:
        rows = type(self)._default_manager.using(using or self._state.db)
        return rows.filter(pk=self.pk).delete()


def this_process() -> str:
    """The value of a `holder` column. A cutover matches a relay to its consumer by it."""
    return f"{socket.gethostname()[:200]}:{os.getpid()}"
