"""What the console shows of a saga: its instances by state, its kept events, its transitions."""

import contextlib
from dataclasses import dataclass
from datetime import datetime

from django.db import DatabaseError
from django.db.models import Count, Q, QuerySet

from eventbus import clock
from eventbus.models import KeptEvent, SagaHistoryEntry
from eventbus.sagas.definition import SagaDefinition, declared_sagas
from eventbus.sagas.model import Saga

RECENT_STEPS = 10_000
"""How many of a saga's latest history entries its diagram is drawn from."""


@dataclass(frozen=True)
class StateCount:
    state: str
    count: int = 0
    is_final: bool = False
    is_declared: bool = True
    oldest_key: str | None = None
    oldest_at: datetime | None = None
    """When that instance entered the state."""


@dataclass(frozen=True)
class SeenTransition:
    source: str
    """Empty for the start."""
    target: str
    step: str
    count: int


@dataclass(frozen=True)
class KeptCounts:
    all: int
    unmatched: int
    failed: int


def instances(saga: SagaDefinition) -> QuerySet[Saga]:
    rows: QuerySet[Saga] = saga.model._base_manager.using(saga.database)
    return rows


def state_counts(saga: SagaDefinition) -> list[StateCount]:
    """In the order declared. A state that holds both open and finished sagas comes twice."""
    groups = instances(saga).order_by().values_list("state", "state_is_final")
    found = []
    for state, is_final, count in groups.annotate(size=Count("*")).order_by("state_is_final"):
        rows = instances(saga).filter(state=state, state_is_final=is_final)
        oldest = rows.order_by("state_entered_at").values_list("key", "state_entered_at").first()
        found.append(StateCount(state, count, is_final, state in saga.states, *oldest or ()))
    found += [StateCount(state) for state in {*saga.states} - {each.state for each in found}]
    places = {state: place for place, state in enumerate(saga.states)}
    return sorted(found, key=lambda each: places.get(each.state, len(places)))


def seen_transitions(saga: SagaDefinition) -> list[SeenTransition]:
    rows = SagaHistoryEntry.objects.using(saga.database).filter(saga=saga.name)
    older = rows.order_by("-pk").values_list("pk", flat=True)[RECENT_STEPS : RECENT_STEPS + 1]
    steps = rows.filter(pk__gt=max(older, default=0), outcome=SagaHistoryEntry.Outcome.HANDLED)
    groups = steps.values_list("from_state", "to_state", "step").annotate(seen=Count("pk"))
    return [SeenTransition(*group) for group in groups.order_by("-seen", "step")]


def all_kept(saga: SagaDefinition) -> QuerySet[KeptEvent]:
    """Oldest first."""
    return KeptEvent.objects.using(saga.database).filter(saga=saga.name).order_by("at", "pk")


def unmatched_before(saga: SagaDefinition) -> datetime:
    return clock.for_database(clock.now() - saga.model.unmatched_after)


def is_unmatched(saga: SagaDefinition) -> Q:
    return Q(at__lt=unmatched_before(saga), failed_in=None)


def kept_counts(saga: SagaDefinition) -> KeptCounts:
    counts = all_kept(saga).aggregate(
        all=Count("pk"),
        unmatched=Count("pk", filter=is_unmatched(saga)),
        failed=Count("pk", filter=~Q(error="")),
    )
    return KeptCounts(**counts)


def unmatched_counts() -> dict[str, int]:
    """By saga, for those that have any. The page of sagas reports one that cannot be read."""
    counts = {}
    for saga in declared_sagas():
        with contextlib.suppress(DatabaseError):
            counts[saga.name] = all_kept(saga).filter(is_unmatched(saga)).count()
    return {name: count for name, count in counts.items() if count}
