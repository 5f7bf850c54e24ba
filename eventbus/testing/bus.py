"""The test bus: the real outbox, scheduler and engine, on the caller's thread."""

import contextlib
import copy
import unittest
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

from django.conf import settings
from django.test import override_settings
from django.test.testcases import DatabaseOperationForbidden  # type: ignore[attr-defined, unused-ignore]

from eventbus.brokers.base import OutgoingRecord
from eventbus.brokers.selection import overrides
from eventbus.conf import Connection, aliases, get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.core.records import Record
from eventbus.declare.events import Event
from eventbus.models import DeadLetter, OutboxRow
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from eventbus.outbox.channels import channel_of, has_outbox, home_database, outbox_databases
from eventbus.outbox.records import prepare_record
from eventbus.outbox.relay import Relay
from eventbus.outbox.topics import schedule_topics
from eventbus.sagas.definition import declared_sagas
from eventbus.testing.broker import RecordingBroker, event_in
from eventbus.testing.clock import Clock
from eventbus.testing.schedules import Scheduled, Schedules
from eventbus.testing.subscriber import InlineSubscriber
from eventbus.testing.transactions import send_uncommitted

_MOST_ROUNDS = 200
_MICROSECOND = 1e-6


class Bus:
    """Stands in for every connection's broker, and runs handlers on the test's own thread.

    Get one from pytest's `bus` fixture, from `BusMixin`, or with `with Bus() as bus:`. Nothing is
    handled until `deliver`, `deliver_record`, `drain`, `advance` or `replay` is called.

    ```python
    def test_an_order_is_invoiced(bus):
        bus.deliver(OrderPlaced(order_id="o-1", total=100))
        assert Invoice.objects.get().total == 100
    ```

    Args:
        production: A handler's exception leads to retries and a dead letter, and is not raised.
        twice: Every delivery that succeeds is made again, as after a crash.
    """

    # So that a misspelt option is an error, and not a test that checks less than it seems to.
    __slots__ = (
        "_brokers", "_clock", "_events", "_exit", "_records", "_schedules", "_subscribers",
        "_undecoded", "production", "twice",
    )  # fmt: skip

    def __init__(self, *, production: bool = False, twice: bool = False) -> None:
        self.production = production
        """A handler's exception leads to retries and a dead letter, and is not raised."""
        self.twice = twice
        """Every delivery that succeeds is made again, as after a crash."""
        self._brokers: dict[str, RecordingBroker] = defaultdict(RecordingBroker)
        self._clock = Clock()
        self._exit = ExitStack()
        self._records: list[Record] = []
        self._undecoded: list[tuple[Record, Connection]] = []
        self._events: list[Event] = []
        self._schedules: dict[tuple[str, str], Schedules] = {}
        self._subscribers: list[InlineSubscriber] | None = None

    def __enter__(self) -> Self:
        if offline := _without_schema_registry():
            self._exit.enter_context(override_settings(EVENTBUS=offline))
        self._exit.enter_context(self._clock.installed())
        overrides.append(self._broker)
        self._exit.callback(overrides.remove, self._broker)
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    @property
    def published(self) -> list[Event]:
        """What the project has published, fired schedules included, read back from the wire."""
        self._send()
        while self._undecoded:
            self._events.append(event_in(*self._undecoded.pop(0)))
        return self._events

    @property
    def records(self) -> list[Record]:
        """What the project has published, as undecoded records."""
        self._send()
        return self._records

    @property
    def scheduled(self) -> list[Scheduled]:
        """What has yet to fire, soonest first."""
        self._send()
        pending = [each for topic in self._schedules.values() for each in topic.pending()]
        return sorted(pending, key=lambda each: each.at)

    @property
    def dead_letters(self) -> list[DeadLetter]:
        """The deliveries that have failed for good, without those held behind them."""
        found = {
            (row._state.db, row.pk): row
            for alias in aliases()
            for row in dead_letters.stored(alias).filter(state="failed").order_by("pk")
        }
        return list(found.values())

    def deliver(
        self, *events: Event, headers: Mapping[str, str] | None = None, connection: str = "default"
    ) -> None:
        """Handles events as if another service had published them, and drains.

        Args:
            *events: The events, in order. They do not appear in `published`.
            headers: Extra headers for each, such as the tenant's.
            connection: An alias in the `EVENTBUS` setting.
        """
        __tracebackhide__ = True
        on, now = get_connection(connection), self._clock.now()
        records = [prepare_record(e, on, headers, now, check=False).record for e in events]
        self._arrive(records, on)

    def deliver_record(
        self,
        aggregate: str,
        value: bytes | str | None,
        *,
        key: bytes | str | None = None,
        headers: Mapping[str, bytes | str | None] | None = None,
        connection: str = "default",
    ) -> None:
        """Handles a record exactly as a foreign producer writes it, and drains.

        Args:
            aggregate: The aggregate type on whose topic it arrives.
            value: The record's value, or None for a tombstone. Text is sent as UTF-8.
            key: The record's key.
            headers: The record's headers. None are added.
            connection: An alias in the `EVENTBUS` setting.
        """
        __tracebackhide__ = True
        on = get_connection(connection)
        pairs = [(name, _as_bytes(text)) for name, text in (headers or {}).items()]
        self._arrive(
            [OutgoingRecord(on.topic_of(aggregate), _as_bytes(key), _as_bytes(value), pairs)], on
        )

    def drain(self) -> None:
        """Handles all that is ready, and all that follows from it, without moving the clock."""
        __tracebackhide__ = True
        if self._subscribers is None:
            self._subscribers = [
                InlineSubscriber(config, self._broker(config.connection), self._clock, self)
                for config in subscriber_configs()
            ]
        for _ in range(_MOST_ROUNDS):
            self._send()
            worked = False
            for schedules in self._schedules.values():
                worked |= schedules.fire(self._clock.now())
            for subscriber in self._subscribers:
                worked |= subscriber.work()
            if not worked:
                return
        raise AssertionError(
            f"The handlers are still busy after {_MOST_ROUNDS} rounds. Does one of them publish an "
            "event that leads back to itself?"
        )

    def advance(self, delta: timedelta) -> None:
        """Moves the clock, stopping to drain at each retry and schedule on the way.

        Args:
            delta: How far. `django.utils.timezone.now()` moves too, but `time.time()` does not.
        """
        __tracebackhide__ = True
        if not isinstance(delta, timedelta) or delta < timedelta():
            raise ValueError(f"advance() takes a timedelta that is not negative, not {delta!r}.")
        clock = self._clock
        target = clock.skipped + delta.total_seconds()
        self.drain()
        while clock.skipped < target:
            clock.skipped = min([target, *self._due_times()])
            self.drain()

    def replay(self) -> None:
        """Replays every dead letter, as an operator would, and drains."""
        __tracebackhide__ = True
        for alias in aliases():
            actions.replay(dead_letters.stored(alias))
        self.drain()

    def _broker(self, connection: Connection) -> RecordingBroker:
        return self._brokers[connection.url]

    def _arrive(self, records: list[OutgoingRecord], connection: Connection) -> None:
        __tracebackhide__ = True
        self._send()
        for record in records:
            self._broker(connection).inject(record)
        self.drain()

    def _due_times(self) -> list[float]:
        now, skipped = self._clock.now(), self._clock.skipped
        waits = [(at - now).total_seconds() for s in self._schedules.values() for at in s.times()]
        retries = [each.next_retry_at() for each in self._subscribers or ()]
        return [skipped + max(wait, 0) + _MICROSECOND for wait in waits] + retries

    def _send(self) -> None:
        """Takes what has been published to the broker, and notes it."""
        send_uncommitted()
        for connection in map(get_connection, aliases()):
            broker = self._broker(connection)
            # The relay keeps each aggregate's order, but interleaves them.
            places = {id: place for place, id in enumerate(_relay(connection))}
            unread = sorted(broker.unread, key=lambda entry: places.get(entry[0], -1))
            broker.unread = []
            internal = self._schedule_topics(connection)
            internal |= {connection.topic_of(saga.aggregate) for saga in declared_sagas()}
            records = [record for _, record in unread if record.topic not in internal]
            self._records += records
            self._undecoded += [(record, connection) for record in records]

    def _schedule_topics(self, connection: Connection) -> set[str]:
        names = set()
        for name, topic in schedule_topics(connection).items():
            if (key := (connection.url, topic.name)) not in self._schedules:
                self._schedules[key] = Schedules(connection, name, self._broker(connection))
                self._exit.callback(self._schedules[key].close)
            names |= {topic.name, topic.states}
        return names


def _as_bytes(text: bytes | str | None) -> bytes | None:
    if not isinstance(text, bytes | str | None):
        raise TypeError(f"A record holds bytes, text or None, not {type(text).__name__}.")
    return text.encode() if isinstance(text, str) else text


def _without_schema_registry() -> dict[str, Any] | None:
    """The settings with the default format in place of "registry", which would need a server."""
    changed: dict[str, Any] = {}
    for connection in map(get_connection, aliases()):
        for name, aggregate in connection.aggregates.items():
            if aggregate.format == "registry":
                given = changed.setdefault(
                    connection.alias, copy.copy(settings.EVENTBUS[connection.alias])
                )
                key_type = None if aggregate.key_type == "registry" else aggregate.key_type
                kept = {"TOPIC": aggregate.topic, "KEY_TYPE": key_type}
                given["AGGREGATES"] = {**given["AGGREGATES"], name: kept}
    return {**settings.EVENTBUS, **changed} if changed else None


def _relay(connection: Connection) -> list[str]:
    """Empties every outbox that the test may use. Returns the ids, in the order published."""
    ids: list[str] = []
    for database in outbox_databases(connection):
        with contextlib.suppress(DatabaseOperationForbidden):
            if database == home_database(connection) or has_outbox(database):
                ids += _empty_outbox(connection, database)
    return ids


def _empty_outbox(connection: Connection, database: str) -> list[str]:
    rows = OutboxRow.objects.using(database).filter(channel=channel_of(connection))
    ids = list(rows.order_by("id").values_list("event_id", flat=True))
    if ids and Relay(connection, database).drain() < len(ids) and (stuck := rows.first()):
        raise AssertionError(f"The outbox could not send {stuck}. {stuck.error}")
    return ids


class BusMixin:
    """Gives each test a new `self.bus`, from before its `setUp` until after its cleanups.

    It comes before the test case: `class BillingTests(BusMixin, TestCase)`.
    """

    bus: Bus
    """The bus of the test that is running."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if unittest.TestCase in cls.__mro__[: cls.__mro__.index(BusMixin)]:
            raise TypeError(
                f"BusMixin has no effect after the test case. Write class {cls.__name__}"
                "(BusMixin, TestCase)."
            )

    def run(self, result: Any = None) -> Any:
        """Runs the test inside a new `Bus`.

        Args:
            result: Where unittest collects the outcome.
        """
        with Bus() as self.bus:
            return super().run(result)  # type: ignore[misc]

    def debug(self) -> None:
        """Runs the test inside a new `Bus`, and lets its exception through."""
        with Bus() as self.bus:
            super().debug()  # type: ignore[misc]
