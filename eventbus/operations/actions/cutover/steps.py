"""The steps of a cutover. Each can be repeated, so after a crash it is simply run again.

1. Note that it has begun, which keeps this project's processes off Kafka.
2. Close the log. From here on nothing appends to it or consumes it, so the plan stays the same.
3. Create the topics, send what they lack, and read all of it back.
4. Commit each group's position on Kafka, and note that the log is copied.
5. Delete the outbox rows that were already in the log, and the seeks and lag samples that name its
   offsets. Note that it has finished.
"""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator

from eventbus.brokers.base import BrokerError, BrokerUnavailable, OutgoingRecord
from eventbus.conf import Connection
from eventbus.core.records import Partition
from eventbus.models import LastReading, LogReceipt
from eventbus.models.console import group_id
from eventbus.models.log import log_key
from eventbus.operations.actions.controls import cancel_seeks
from eventbus.operations.actions.cutover import state
from eventbus.operations.actions.cutover.plan import (
    CutoverPlan,
    KafkaTarget,
    SourceLog,
    foreign_records,
    plan_cutover,
)
from eventbus.operations.actions.cutover.topic_copy import KAFKA_PAGE, TIMEOUT, Reader, TopicCopy
from eventbus.operations.actions.repair_requests import drop_all
from eventbus.operations.health.subscribers import OperationRefused, known_subscribers
from eventbus.outbox.channels import channel_of, has_outbox, outbox_databases, rows_of
from eventbus.outbox.guarded import GuardedProducer
from eventbus.outbox.lease import LeaseLost, RelayLeaseHolder
from eventbus.outbox.log_sender import decode_receipt
from eventbus.outbox.topics import create_topic, schedule_tuning
from eventbus.text import counted

_LEASE = "eventbus cutover"
_RECORDS_A_BATCH = 2000
_STEP = 0.25


def cut_over(source: SourceLog, target: KafkaTarget, say: Callable[[str], None]) -> None:
    """Raises `OperationRefused` or `BrokerError`. `say` is told of each step."""
    with _exclusively(source, say) as lease:
        if not state.is_copied(source.database):
            plan = _close_log(source, target, lease)
            say("The log is closed.")
            for copy in plan.copies:
                _copy(copy, target, lease, exists=copy.spec.name in plan.existing)
                if copy.size:
                    say(f'"{copy.spec.name}" has its {counted(copy.size, "record")}.')
            with lease.fenced():
                state.record_copied(source.database)
        for connection in source.connections:
            if not state.is_finished(connection):
                _delete_appended_rows(connection, source.database)
                _delete_stored_offsets(connection, say)
                state.record(connection, finished=True)


def cancel(source: SourceLog, say: Callable[[str], None]) -> None:
    """Opens the log again. What was sent to Kafka stays there."""
    with _exclusively(source, say):
        if state.is_copied(source.database):
            raise OperationRefused(
                "The log has been copied, and Kafka's consumers may have gone on from there, so "
                "the cutover cannot be cancelled."
            )
        _reopen_log(source)


@contextlib.contextmanager
def _exclusively(source: SourceLog, say: Callable[[str], None]) -> Iterator[RelayLeaseHolder]:
    """Waiting out a dead run's lease also lets the records that it had sent arrive."""
    seconds = source.connection.relay_lease
    lease = RelayLeaseHolder(_LEASE, source.database, seconds)
    if not lease.acquire():
        say(f"Waiting up to {seconds:g} s for an earlier cutover to let go.")
        deadline = time.monotonic() + seconds + 4 * _STEP
        while not lease.acquire():
            if time.monotonic() > deadline:
                raise OperationRefused("Another cutover is running. Wait for it to end.")
            time.sleep(_STEP)
    try:
        yield lease
    except LeaseLost:
        raise OperationRefused("This cutover was too slow, and another has taken over.") from None
    except OperationRefused:
        lease.release()
        raise
    lease.release()


def _close_log(source: SourceLog, target: KafkaTarget, lease: RelayLeaseHolder) -> CutoverPlan:
    """Plans again, since a consumer may have run after the operator saw the plan."""
    was_open = not source.admin.moved_to(TIMEOUT)
    for connection in source.connections:
        state.record(connection, finished=False)
    try:
        source.admin.mark_moved(target.url, TIMEOUT)
        plan = plan_cutover(source, target, lease.renew_if_due)
        if plan.blockers:
            raise OperationRefused("\n".join(plan.blockers))
    except (OperationRefused, BrokerError):
        if was_open:
            _reopen_log(source)
        raise
    return plan


def _reopen_log(source: SourceLog) -> None:
    source.admin.mark_moved("", TIMEOUT)
    for connection in source.connections:
        state.erase(connection)


def _copy(copy: TopicCopy, target: KafkaTarget, lease: RelayLeaseHolder, *, exists: bool) -> None:
    name, kafka = copy.spec.name, Reader(target.admin, KAFKA_PAGE, lease.renew_if_due)
    lease.renew_if_due()
    if not exists:
        is_scheduling = copy.holds_schedules or copy.holds_states
        tuning = schedule_tuning(copy.spec, target.broker.capabilities) if is_scheduling else {}
        create_topic(target.admin, copy.spec, tuning, TIMEOUT)
    if copy.size:
        _send(_unsent(copy, target), target, lease)
        ranges = target.admin.offset_ranges([name], TIMEOUT)
        is_whole = sum(span.end for span in ranges.values()) == copy.size
        if not is_whole or copy.differs_from(kafka, ranges):
            raise OperationRefused(foreign_records(name))
    for group, positions in copy.positions.items():
        commits = {}
        for number, handled in enumerate(positions):
            partition = Partition(name, number)
            anchor = kafka.fingerprint_at(partition, handled.level) if handled.above else None
            commits[partition] = handled.checkpoint(anchor)
        lease.renew_if_due()
        target.admin.set_commits(group, commits, TIMEOUT)


def _unsent(copy: TopicCopy, target: KafkaTarget) -> Iterator[OutgoingRecord]:
    ranges = target.admin.offset_ranges([copy.spec.name], TIMEOUT)
    seen = Counter[int]()
    for number, record in copy.records():
        seen[number] += 1
        if seen[number] > ranges[Partition(record.topic, number)].end:
            headers = list(record.headers)
            yield OutgoingRecord(record.topic, record.key, record.value, headers, partition=number)


def _send(records: Iterator[OutgoingRecord], target: KafkaTarget, lease: RelayLeaseHolder) -> None:
    """Stops at the first batch in which a record fails."""
    producer = GuardedProducer(target.broker.producer, lambda: lease.valid_until)
    producer.start_guard("The cutover", lambda: None)
    with contextlib.closing(producer):
        while batch := list(itertools.islice(records, _RECORDS_A_BATCH)):
            reports: list[BrokerError | None] = []
            lease.renew_if_due()
            for record in batch:
                if not producer.send(record, reports.append):
                    raise BrokerUnavailable("The cutover could not renew its lease in time.")
            while len(reports) < len(batch):
                producer.flush(_STEP)
                lease.renew_if_due()
            if error := next(filter(None, reports), None):
                raise error


def _delete_stored_offsets(connection: Connection, say: Callable[[str], None]) -> None:
    """On Kafka they name other events. Another service's plan cannot have seen these seeks."""
    for config in known_subscribers():
        if config.connection != connection:
            continue
        if cancel_seeks(config):
            say(f"The waiting seek of {config.name} is dropped, since Kafka has other offsets.")
        if drop_all(config):
            say(f"The waiting repairs of {config.name} are dropped, since Kafka has other offsets.")
        samples = LastReading.objects.using(connection.database)
        samples.filter(group_id=group_id(config.group)).delete()


def _delete_appended_rows(connection: Connection, log_database: str) -> None:
    """A relay that died between its append and its delete has left them, to be sent twice."""
    channel = channel_of(connection)
    receipts = LogReceipt.objects.using(log_database).filter(channel_id=log_key(channel))
    appended = {
        (row_id, event_id)
        for receipt in receipts
        for row_id, _, event_id in decode_receipt(receipt.outbox_rows)
    }
    ids = [row_id for row_id, _ in appended]
    for database in filter(has_outbox, outbox_databases(connection)):
        rows = rows_of(channel, database)
        for row in rows.only("event_id").in_bulk(ids).values():
            if (row.pk, row.event_id) in appended:
                rows.filter(pk=row.pk).delete()
