"""Replaying and discarding only mark rows. The consumer that owns the partition does the rest."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from django.db import connections, transaction
from django.db.models import F, Q, QuerySet

from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.router import UNREADABLE
from eventbus.models import DeadLetter
from eventbus.operations.action_log import ActionLog, GrowingEntry, restorable_until
from eventbus.operations.actions import copies
from eventbus.operations.health.dead_letters import FAILING
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.operations.reporting import reports

State = DeadLetter.State
_ROWS_A_BATCH = 500
_BYTES_A_BATCH = 8 << 20


def replay(rows: QuerySet[DeadLetter], log: ActionLog | None = None, details: str = "") -> int:
    """Marks the failing `rows` to run again, each followed by its lane. Returns how many."""
    entry = GrowingEntry(log, "Replayed", "dead letter", details)
    for batch in _locked_batches(rows.filter(FAILING)):
        with batch as locked:
            subscribers = dict(locked.values_list("pk", "subscriber"))
            entry.add_dead_letters(subscribers)
            _with_ids(subscribers, rows.db).update(state=State.REPLAYED, retried_at=None)
    return entry.count


def discard(rows: QuerySet[DeadLetter], log: ActionLog | None = None, details: str = "") -> int:
    """Marks the failing `rows` to be deleted, which releases their lanes. Returns how many.

    If their subscriber no longer exists, it deletes all of `rows` itself, since no consumer will.
    The log keeps a copy of each.
    """
    groups = set(rows.values_list("group", flat=True).distinct())
    groups -= {config.group for config in known_subscribers()}
    gone = [group for group, running in reports.live(groups, rows.db).items() if not running]
    entry, until = GrowingEntry(log, "Discarded", "dead letter", details), restorable_until()
    for batch in _locked_batches(rows.filter(FAILING | Q(group__in=gone))):
        with batch as locked:
            found = list(locked)
            events = [copies.with_copy(row, until) for row in found]
            entry.add(events, (row.subscriber for row in found))
            _with_ids((row.pk for row in found), rows.db).update(state=State.DISCARDED)
            _with_ids((row.pk for row in found if row.group in gone), rows.db).delete()
    return entry.count


def _locked_batches(
    rows: QuerySet[DeadLetter],
) -> Iterator[AbstractContextManager[QuerySet[DeadLetter]]]:
    """Each batch is a short transaction, so that no consumer waits long for a row."""

    @contextmanager
    def locked(ids: list[int]) -> Iterator[QuerySet[DeadLetter]]:
        with transaction.atomic(rows.db):
            batch = rows.filter(pk__in=ids)
            if connections[rows.db].vendor == "sqlite":
                # Writing first takes SQLite's lock in the one way that waits for it.
                batch.update(state=F("state"))
            yield batch.select_for_update().order_by("pk")

    ids: list[int] = []
    room = _BYTES_A_BATCH
    for pk, size in list(rows.order_by("pk").values_list("pk", "size")):
        ids.append(pk)
        room -= size
        if room <= 0 or len(ids) == _ROWS_A_BATCH:
            yield locked(ids)
            ids, room = [], _BYTES_A_BATCH
    if ids:
        yield locked(ids)


def _with_ids(ids: Iterable[int], database: str) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.using(database).filter(pk__in=list(ids))


def without_handler(rows: QuerySet[DeadLetter]) -> list[tuple[str, str]]:
    """The (subscriber, handler) pairs of the failed `rows` that this code cannot run."""
    names = {
        config.name: {n for each in config.handlers for n in each.names}
        for config in subscriber_configs()
    }
    wanted = rows.filter(state=State.FAILED, subscriber__in=names).exclude(handler=UNREADABLE)
    pairs = set(wanted.values_list("subscriber", "handler").distinct())
    return sorted((name, handler) for name, handler in pairs if handler not in names.get(name, ()))
