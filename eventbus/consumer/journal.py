"""What a subscriber records in the journal: each event, and what each handler did with it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from eventbus.consumer.config import SubscriberConfig
from eventbus.core.commands import Command, Park, ReportFailure, ReportSuperseded
from eventbus.core.records import Record
from eventbus.core.work import Delivery, Failure, Outcome, Progress
from eventbus.formats.base import Message
from eventbus.formats.context import event_id
from eventbus.store.journal.entries import (
    MAX_ERROR,
    EntryKind,
    EventFacts,
    JournalEntry,
    decoded_facts,
    facts_of,
)
from eventbus.store.journal.writer import Journal
from eventbus.text import printable

_LOOK_EVERY = 0.9
_FIRST_DEFERRALS = 10
"""Of one delivery, these are all recorded, and then only the 16th, the 32nd and so on."""


class DeliveryRecorder:
    """The loop shows it what executors report and what the engine commands. It never waits.

    It only queues references. The journal's thread turns them into entries.
    """

    def __init__(self, config: SubscriberConfig) -> None:
        self._connection = config.connection
        self._subscriber = config.name
        self._aggregates = {topic: each[0].aggregate for topic, each in config.topics.items()}
        self._batch_handlers = {each.name for each in config.handlers if each.policy.batch}
        self._recorded: dict[int, int] = {}
        """For each open run that has reported progress, how many of its successes are recorded."""
        self._waiting: set[Delivery] = set()
        self._next_look = 0.0
        self._journal = Journal(config.connection, config.name)

    def reported(self, reports: Iterable[Outcome | Progress]) -> None:
        for report in reports:
            self._record_report(report)

    def commanded(self, command: Command) -> None:
        match command:
            case ReportFailure():
                self._failed(command)
            case ReportSuperseded():
                self._note(EntryKind.SUPERSEDED, command.deliveries)
            case Park() if command.waiting:
                self._note(EntryKind.HELD, command.waiting)

    def waiting(self, find: Callable[[], Sequence[Delivery]]) -> None:
        """`find` gives all that wait behind a stuck event. Each is recorded only once."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY
        deliveries = find()
        if fresh := [each for each in deliveries if each not in self._waiting]:
            self._note(EntryKind.WAITING, fresh)
        self._waiting = set(deliveries)

    def passed_over(self, record: Record, message: Message | None, index: int) -> None:
        """The router calls it, on the loop's thread or on the store thread."""
        now = time.time()

        def describe() -> Iterator[JournalEntry]:
            facts = self._facts(record, message, index)
            yield JournalEntry(EntryKind.PASSED_OVER, now, facts, self._subscriber)

        self._journal.note(describe, 1, record.size)

    def close(self) -> None:
        self._journal.close()

    def _record_report(self, report: Outcome | Progress) -> None:
        run, done = report.run, report.done
        recorded = self._recorded.pop(run.number, 0)
        if done > recorded:
            finished = run.deliveries[recorded:done]
            describe = partial(self._successes, finished, time.time())
            self._journal.note(describe, len(finished), _size(finished))
        if isinstance(report, Outcome):
            return
        self._recorded[run.number] = max(done, recorded)
        is_batch = run.handler in self._batch_handlers
        running = run.deliveries if is_batch else run.deliveries[done : done + 1]
        if failure := report.retried:
            self._note_failure(EntryKind.RETRYING, running, failure, 0, failure.retry_after)
        elif report.hung:
            self._note(EntryKind.RUNNING, running)

    def _failed(self, report: ReportFailure) -> None:
        deliveries, failure = report.deliveries, report.failure
        if failure.deferred:
            kind = EntryKind.DEFERRED
            count = deliveries[0].deferrals
            if count > _FIRST_DEFERRALS and count.bit_count() > 1:
                return
        elif len(deliveries) > 1:
            kind = EntryKind.SPLIT
        else:
            kind = EntryKind.FAILED if report.wait is None else EntryKind.RETRYING
        self._note_failure(kind, deliveries, failure, report.attempt, report.wait)

    def _note_failure(
        self,
        kind: EntryKind,
        deliveries: Sequence[Delivery],
        failure: Failure,
        attempt: int,
        wait: float | None,
    ) -> None:
        self._note(
            kind,
            deliveries,
            attempt=attempt,
            seconds=deliveries[0].seconds,
            error="" if failure.requested else printable(str(failure), MAX_ERROR),
            due=time.time() + wait if wait else None,
            batch=len(deliveries) if deliveries[0].handler in self._batch_handlers else 0,
            stored=deliveries[0].stored,
        )

    def _note(self, kind: EntryKind, deliveries: Sequence[Delivery], **fields: Any) -> None:
        fields = {"at": time.time(), "subscriber": self._subscriber, **fields}
        noted = list(deliveries)

        def describe() -> Iterator[JournalEntry]:
            for each in noted:
                facts = self._facts(each.record, each.message, each.index)
                yield JournalEntry(kind, event=facts, handler=each.handler, **fields)

        self._journal.note(describe, len(noted), _size(noted), is_failure="error" in fields)

    # On the journal's thread

    def _successes(self, deliveries: Sequence[Delivery], now: float) -> Iterator[JournalEntry]:
        batch = len(deliveries) if deliveries[0].handler in self._batch_handlers else 0
        for each in deliveries:
            yield JournalEntry(
                EntryKind.DUPLICATE if each.is_duplicate else EntryKind.DONE,
                now,
                self._facts(each.record, each.message, each.index),
                self._subscriber,
                each.handler,
                each.attempt,
                each.seconds,
                batch=batch,
                stored=each.stored,
            )

    def _facts(self, record: Record, message: Message | None, index: int) -> EventFacts:
        if message is not None:
            return facts_of(record, message, index, self._aggregates[record.topic])
        # Its handlers take undecoded records, but the event may still have an id and a type.
        facts = decoded_facts(self._connection, record)
        if (by_position := event_id(record, None, index)) != facts.id:
            facts.cited_as = by_position
        return facts


def _size(deliveries: Sequence[Delivery]) -> int:
    return sum([each.record.size for each in deliveries])
