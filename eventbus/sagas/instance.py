"""One instance of a saga, locked, and what an event, a timeout or a retry does to it.

    inbox -> lock -> kept events -> the step -> kept events -> commit
                         ^ your methods, each followed by a save and a history entry

Kept events come first too, so that none that has a step by now is overtaken.
"""

import inspect
from collections.abc import Iterable
from typing import Self

from django.db import connections, transaction
from django.db.models import QuerySet

from eventbus import clock
from eventbus.core.work import Delivery
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import Event
from eventbus.executors.arguments import Arguments
from eventbus.executors.failures import MAX_TEXT, failure_of
from eventbus.formats.context import event_id
from eventbus.formats.payloads import decoder_for
from eventbus.models import KeptEvent, SagaHistoryEntry
from eventbus.sagas import kept, rows
from eventbus.sagas.definition import SagaDefinition, SagaStep
from eventbus.sagas.events import SagaTimeout
from eventbus.sagas.model import Saga
from eventbus.text import printable
from eventbus.tracing.context import step_database

_Outcome = SagaHistoryEntry.Outcome
_ABOUT_EVENT = ("event_type", "event_id", "aggregate_type", "aggregate_id")


class UnknownToThisRelease(Exception):
    """Other code wrote what this code cannot run. It is retried, since a deploy may be rolling."""


class SagaInstance:
    """Enter it in a transaction on the saga's database. That takes the lock, or soon raises."""

    def __init__(self, definition: SagaDefinition, key: str) -> None:
        self._definition = definition
        self._key = key
        self._row = rows.SagaRow(definition, key)
        self._using = self._row.using
        self._saga: Saga | None = None
        self._is_fresh = True
        """False once a step has had `_saga`, whose fields may then hold F() expressions."""
        self._may_have_kept = False
        self._ready: list[KeptEvent] = []
        """The kept events that have a step in the present state, oldest first."""

    def __enter__(self) -> Self:
        self._saga, self._may_have_kept = self._row.lock()
        self._token = step_database.set(self._using)
        return self

    def __exit__(self, *exception: object) -> None:
        step_database.reset(self._token)

    def receive(self, event: Event, delivery: Delivery) -> None:
        """Runs the event's step, or keeps the event, or notes that it has come too late."""
        self._offer_kept()
        cls, aggregate = type(event), event.__wire__.aggregate or ""
        about, step = _about(aggregate, delivery), self._step_for(cls)
        if self._ready and kept.lane_of(aggregate, delivery) in {row.lane for row in self._ready}:
            # An earlier event of its aggregate has failed, and is being retried.
            self._keep(delivery, about)
        elif step is not None:
            self._run(step, about, self._argument(step, event, delivery))
            self._offer_kept()
        elif self._saga is not None and self._saga.state_is_final:
            self._note(_Outcome.IGNORED, about, delivery.message.data)
        elif self._saga is not None or not self._definition.ignores_missing(cls):
            self._keep(delivery, about)

    def time_out(self, timeout: SagaTimeout, delivery: Delivery) -> None:
        """Does nothing if the state that set the timeout has been left since."""
        if not self._awaits(timeout):
            return
        self._offer_kept()
        if not self._awaits(timeout):
            return
        if (step := self._definition.timeouts.get(timeout.state)) is None:
            raise UnknownToThisRelease(
                f'{self._definition.model.__name__} has a timeout for "{timeout.state}", but no '
                f'step for it. Keep an @on_timeout("{timeout.state}") method, even an empty one, '
                "until the last of them has fired."
            )
        self._run(step, _about(self._definition.aggregate, delivery))
        self._offer_kept()

    def retry(self, kept_id: int) -> None:
        """Offers the kept events again. If this one's step fails once more, its error is raised."""
        row = self._kept().filter(pk=kept_id)
        row.update(is_queued=False)
        self._offer_kept(retried=kept_id)
        if all(each.pk != kept_id for each in self._ready):
            row.update(failed_in=None, error="")

    def discard(self, kept_id: int) -> KeptEvent | None:
        """Drops a kept event, and runs no step. Returns its row, unless that was already gone."""
        row = self._kept().filter(pk=kept_id).first()
        if row is not None:
            self._drop(row, _Outcome.DISCARDED)
        return row

    @property
    def _state(self) -> str:
        return "" if self._saga is None else self._saga.state

    def _awaits(self, timeout: SagaTimeout) -> bool:
        saga = self._saga
        pending = saga and (saga.state, saga.state_timeout_id)
        return pending == (timeout.state, timeout.timeout_id)

    def _step_for(self, event: type[Event]) -> SagaStep | None:
        if (saga := self._saga) is None:
            return self._definition.step_for(event, None, is_final=False)
        return self._definition.step_for(event, saga.state, saga.state_is_final)

    def _argument(self, step: SagaStep, event: Event, delivery: Delivery) -> object:
        takes_envelope, _ = step.annotation
        if not takes_envelope:
            return event
        handler = self._definition.handlers[event.__wire__.aggregate or ""]
        return Arguments(handler, self._definition.connection.tenant_header).envelope(delivery)

    def _run(self, step: SagaStep, about: dict[str, str], *arguments: object) -> None:
        definition, from_state = self._definition, self._state
        saga = self._saga if self._is_fresh else self._row.load()
        if saga is None:
            saga = definition.model(key=self._key, state=definition.states[0])
        self._saga, self._is_fresh = saga, False
        if step.options.event is None:
            saga.state_timeout_at = saga.state_timeout_id = None
        state, entered_at = saga.state, saga.state_entered_at
        _require_finished(step, step.method(saga, *arguments), definition)
        if saga.key != self._key or (saga.pk is None and not saga._state.adding):
            raise ConfigurationError(
                "E307",
                f"{definition.model.__name__}.{step.name} deleted its saga, or changed its key.",
                "End a saga with finish(), and delete old ones with `eventbus prune --sagas`.",
            )
        if saga.state != state and saga.state_entered_at is entered_at:
            # It assigned to `state`, which must be checked and cancel the timeout all the same.
            saga.goto(saga.state)
        self._row.save(saga, self._entry(_Outcome.HANDLED, about, step.name[:255], from_state))

    def _note(self, outcome: str, about: dict[str, str], data: bytes | None) -> None:
        self._row.add_history({**self._entry(outcome, about, "", self._state), "data": data})

    def _entry(self, outcome: str, about: dict[str, str], step: str, before: str) -> dict[str, str]:
        states = {"from_state": before, "to_state": self._state}
        return {**about, **states, "outcome": str(outcome), "step": step}

    # Kept events

    def _keep(self, delivery: Delivery, about: dict[str, str]) -> None:
        KeptEvent(
            saga=self._definition.name,
            key=self._key,
            instance=self._row.instance,
            at=clock.for_database(),
            document=kept.document_of(delivery),
            lane=kept.lane_of(about["aggregate_type"], delivery),
            **about,
        ).save(using=self._using, force_insert=True)

    def _kept(self) -> QuerySet[KeptEvent]:
        return rows.kept_events(self._definition, self._key)

    def _kept_of(self, events: Iterable[type[Event]]) -> QuerySet[KeptEvent]:
        return self._kept().filter(kept.of_classes(events))

    def _drop(self, row: KeptEvent, outcome: str) -> None:
        self._note(outcome, _about_kept(row), row.data)
        row.delete()

    def _offer_kept(self, retried: int | None = None) -> None:
        """Runs the oldest kept event that has a step, again and again, until none has.

        That leaves in `_ready` only the events whose step has failed, and those behind them.
        """
        definition = self._definition
        if self._saga is not None and self._state not in definition.states:
            raise UnknownToThisRelease(
                f'{self._saga} is in the state "{self._state}", which is not in its `states`. If '
                "that state was removed, put it back, or move its sagas to another."
            )
        if not self._may_have_kept:
            return
        wanted: list[type[Event]] | None = None
        while True:
            before, wanted = wanted, list(filter(self._step_for, definition.steps_by_event))
            if wanted != before:
                self._ready = list(self._kept_of(wanted).defer("document"))
            if (row := self._next_ready(retried)) is None:
                break
            row.refresh_from_db(self._using, ["document"])
            if row.failed_in == self._state:
                self._run_kept(row)
            else:
                self._try_kept(row)
            if row.pk == retried:
                retried = None
        if self._saga is not None and self._saga.state_is_final and not self._ready:
            # An event that this release does not know stays: the next may have a step for it.
            for row in self._kept_of(definition.steps_by_event):
                self._drop(row, _Outcome.IGNORED)

    def _next_ready(self, retried: int | None) -> KeptEvent | None:
        failed_lanes: set[int] = set()
        for row in self._ready:
            if row.lane in failed_lanes:
                continue
            if row.pk == retried or row.failed_in != self._state:
                return row
            failed_lanes.add(row.lane)
        return None

    def _try_kept(self, row: KeptEvent) -> None:
        """A failure undoes this step alone, and hands the event to a delivery of its own."""
        connection, ready = connections[self._using], list(self._ready)
        try:
            with transaction.atomic(self._using):
                self._run_kept(row)
                if connection.vendor == "postgresql":
                    # At the commit, a broken foreign key would fail the event that came with it.
                    connection.check_constraints()
        except Exception as error:
            self._saga, self._is_fresh = self._row.load(), True
            policy = self._definition.handlers[row.aggregate_type].policy
            failure = failure_of(error, policy.retry)
            self._ready, row.failed_in = ready, self._state
            text = "" if failure.deferred else f"{failure.kind}: {failure.text}"
            row.error = printable(text, MAX_TEXT)
            row.save(using=self._using, update_fields=["failed_in", "error"])
            kept.queue_retry(row, self._definition)

    def _run_kept(self, row: KeptEvent) -> None:
        cls = self._definition.event_classes[row.aggregate_type, row.event_type]
        delivery, step = kept.delivery_of(row, self._definition), self._step_for(cls)
        assert step is not None
        try:
            argument = self._argument(step, decoder_for(cls)(delivery.message), delivery)
            kept.context_of(delivery).run(self._run, step, _about_kept(row), argument)
        except Exception as error:
            error.add_note(f"This was the kept event {row.event_type!r} {row.event_id!r}.")
            raise
        row.delete()
        self._ready.remove(row)


def _about(aggregate: str, delivery: Delivery) -> dict[str, str]:
    message = delivery.message
    texts = (
        message.type,
        event_id(delivery.record, message, delivery.index),
        aggregate,
        message.aggregate_id or "",
    )
    return {name: printable(text, 255) for name, text in zip(_ABOUT_EVENT, texts, strict=True)}


def _about_kept(row: KeptEvent) -> dict[str, str]:
    return {name: getattr(row, name) for name in _ABOUT_EVENT}


def _require_finished(step: SagaStep, result: object, definition: SagaDefinition) -> None:
    if result is None:
        return
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise not_a_plain_method(definition, step)


def not_a_plain_method(definition: SagaDefinition, step: SagaStep) -> ConfigurationError:
    return ConfigurationError(
        "E305",
        f"{definition.model.__name__}.{step.name} is a coroutine or a generator, which cannot run "
        "in the step's transaction.",
        "Make it a plain method, and publish an event for work that is slow.",
    )
