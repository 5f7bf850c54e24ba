"""Replaying and discarding only mark rows. The consumer that owns the partition does the rest."""

from django.db.models import QuerySet

from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.router import UNREADABLE
from eventbus.models import DeadLetter
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.operations.reporting import reports

State = DeadLetter.State


def replay(rows: QuerySet[DeadLetter]) -> int:
    """Marks the failed `rows` to run again, each followed by its lane. Returns how many."""
    return rows.filter(state=State.FAILED).update(state=State.REPLAYED)


def discard(rows: QuerySet[DeadLetter]) -> int:
    """Marks the failed `rows` to be deleted, which releases their lanes. Returns how many.

    If their subscriber no longer exists, it deletes all of `rows` itself, since no consumer will.
    """
    groups = set(rows.values_list("group", flat=True).distinct())
    groups -= {config.group for config in known_subscribers()}
    gone = [group for group, running in reports.live(groups, rows.db).items() if not running]
    deleted = rows.filter(group__in=gone).delete()[0]
    return deleted + rows.filter(state=State.FAILED).update(state=State.DISCARDED)


def without_handler(rows: QuerySet[DeadLetter]) -> list[tuple[str, str]]:
    """The (subscriber, handler) pairs of the failed `rows` that this code cannot run."""
    names = {
        config.name: {n for each in config.handlers for n in each.names}
        for config in subscriber_configs()
    }
    wanted = rows.filter(state=State.FAILED, subscriber__in=names).exclude(handler=UNREADABLE)
    pairs = set(wanted.values_list("subscriber", "handler").distinct())
    return sorted((name, handler) for name, handler in pairs if handler not in names.get(name, ()))
