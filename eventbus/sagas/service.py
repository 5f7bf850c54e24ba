"""What `consume` does for a saga besides running its handlers."""

import threading
from collections.abc import Iterator
from functools import partial

from django.db.models import Exists, OuterRef, Q

from eventbus.brokers import broker_for
from eventbus.brokers.base import TopicSpec
from eventbus.database.retrying import Attempts, close_connections
from eventbus.database.waits import short_transaction
from eventbus.models import KeptEvent
from eventbus.outbox.topics import SCHEDULE_PARTITIONS, create_if_missing, event_specs
from eventbus.sagas.definition import SagaDefinition
from eventbus.sagas.kept import of_classes, queue_retry

_LOOK_EVERY = 60.0
_RETRY_EVERY = 2.0
_TIMEOUT = 10.0


class SagaService:
    """Creates a saga's topic, and finds kept events that have a step but no event to set them off.

    A deploy leaves such events when it adds a step, and so does a migration that changes states.
    """

    def __init__(self, definition: SagaDefinition) -> None:
        self.name = f'The saga "{definition.name}"'
        self._definition = definition
        self._stopping = threading.Event()
        self._has_run = False

    def run(self) -> None:
        definition, attempts, has_topic = self._definition, Attempts(self.name), False
        spec = topic_spec(definition)
        create = partial(create_if_missing, broker_for(definition.connection), spec, _TIMEOUT)
        while not self._stopping.is_set():
            if not has_topic:
                has_topic = attempts.make("topic", f'create its topic "{spec.name}"', create)
            has_looked = attempts.make(
                "kept", "look at its kept events", partial(queue_ready_events, definition)
            )
            close_connections()
            self._has_run = has_topic and has_looked
            self._stopping.wait(_LOOK_EVERY if self._has_run else _RETRY_EVERY)

    def stop(self) -> None:
        self._stopping.set()

    def is_idle(self) -> bool:
        return self._has_run


def topic_spec(definition: SagaDefinition) -> TopicSpec:
    """As `TOPICS` declares it, if it does."""
    connection = definition.connection
    name = connection.topic_of(definition.aggregate)
    default = TopicSpec(name=name, partitions=SCHEDULE_PARTITIONS)
    return next((spec for spec in event_specs(connection) if spec.name == name), default)


def queue_ready_events(definition: SagaDefinition, key: str | None = None) -> None:
    """Asks the saga's subscriber, once, to run the kept events that have a step now."""
    using = definition.database
    rows = KeptEvent.objects.using(using).filter(saga=definition.name)
    if key is not None:
        rows = rows.filter(key=key)
    queued = rows.filter(instance=OuterRef("instance"), lane=OuterRef("lane"), is_queued=True)
    waiting = rows.filter(~Exists(queued))
    for condition in _having_a_step(definition):
        for pk in list(waiting.filter(condition).order_by("pk").values_list("pk", flat=True)):
            with short_transaction(using):
                # Another process may be looking too.
                if rows.filter(pk=pk, is_queued=False).update(is_queued=True):
                    queue_retry(rows.get(pk=pk), definition)


def _having_a_step(definition: SagaDefinition) -> Iterator[Q]:
    """For each event class, `SagaDefinition.step_for` as a condition on kept events."""
    sagas = definition.model._base_manager.filter(key=OuterRef("key"))
    for cls, steps in definition.steps_by_event.items():
        wanted = Q(state__in=[state for step in steps for state in step.options.states or ()])
        if any(step.options.states is None for step in steps):
            wanted |= Q(state__in=definition.states, state_is_final=False)
        condition = Q(Exists(sagas.filter(wanted)))
        if any(step.options.starts for step in steps):
            condition |= ~Q(Exists(sagas))
        yield condition & of_classes([cls])
