"""What operators do to sagas: discard or retry a kept event, and delete finished sagas."""

from datetime import datetime

from django.db import transaction
from django.db.models import Exists, OuterRef

from eventbus.models import KeptEvent, SagaHistoryEntry
from eventbus.sagas.definition import SagaDefinition
from eventbus.sagas.instance import SagaInstance
from eventbus.sagas.kept import of_classes, queue_retry
from eventbus.sagas.rows import kept_events
from eventbus.sagas.service import queue_ready_events

_BATCH = 500


def discard_kept(definition: SagaDefinition, key: str, kept_id: int) -> KeptEvent | None:
    """Returns the row, unless a step or an operator has taken it first. Raises `SagaLocked`."""
    with transaction.atomic(definition.database), SagaInstance(definition, key) as instance:
        row = instance.discard(kept_id)
    if row is not None and row.failed_in is not None:
        queue_ready_events(definition, key)
    return row


def retry_kept(definition: SagaDefinition, key: str, kept_id: int) -> KeptEvent | None:
    """Gives a kept event whose step has failed a new round of attempts. Raises `SagaLocked`."""
    with transaction.atomic(definition.database), SagaInstance(definition, key):
        readable = kept_events(definition, key).filter(of_classes(definition.steps_by_event))
        row = readable.filter(pk=kept_id).first()
        if row is not None:
            queue_retry(row, definition)
    return row


def prune_sagas(definition: SagaDefinition, before: datetime) -> int:
    """Deletes the sagas that finished before then, and all history that has no saga any more."""
    using, model = definition.database, definition.model
    sagas = model._base_manager.using(using)
    kept = KeptEvent.objects.filter(saga=definition.name, key=OuterRef("key"))
    old = sagas.filter(
        ~Exists(kept), state__in=definition.states, state_is_final=True, state_entered_at__lt=before
    )
    deleted = 0
    while batch := list(old.values_list("pk", flat=True)[:_BATCH]):
        with transaction.atomic(using):
            # Under the rows' locks, since a late event may have reopened one meanwhile.
            locked = list(old.filter(pk__in=batch).select_for_update().values_list("pk", flat=True))
            sagas.filter(pk__in=locked).delete()
        deleted += len(locked)
    history = SagaHistoryEntry.objects.using(using).filter(saga=definition.name)
    orphans = history.filter(~Exists(sagas.filter(key=OuterRef("key")))).order_by("pk")
    last = 0
    while batch := list(orphans.filter(pk__gt=last).values_list("pk", flat=True)[:_BATCH]):
        history.filter(pk__in=batch).delete()
        last = batch[-1]
    return deleted
