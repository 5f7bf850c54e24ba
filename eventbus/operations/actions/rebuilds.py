"""`rebuild`: a subscriber, again, from the start. `reporting.repairs` carries it out."""

import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from django.db import transaction
from django.db.models import Q

from eventbus.brokers.base import BrokerError, OffsetRange
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.history import TIMEOUT, HistoryReader
from eventbus.core.records import Partition
from eventbus.formats.context import written_at
from eventbus.models import Control, DeadLetter, Rebuild
from eventbus.models.console import decode, group_id
from eventbus.operations import action_log
from eventbus.operations.action_log import ActionLog
from eventbus.operations.actions import repair_requests
from eventbus.operations.health import dead_letters
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.reporting.repairs import partition_of, request_of
from eventbus.text import counted

Kind = Control.Kind


class RebuiltPartition(msgspec.Struct, frozen=True, array_like=True):
    """What the broker kept of a partition when the rebuild was asked for."""

    topic: str
    number: int
    start: int
    end: int

    @property
    def partition(self) -> Partition:
        return Partition(self.topic, self.number)

    @property
    def size(self) -> int:
        return self.end - self.start


class RebuildRecord(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    asked_by: str
    asked_at: float
    partitions: list[RebuiltPartition]


class RebuildPreview(NamedTuple):
    partitions: list[RebuiltPartition]
    effect: str
    warnings: list[str]
    last_logged: int


class RebuildProgress(NamedTuple):
    stage: Literal["waiting", "preparing", "running", "finished"]
    done: int
    """Records whose inbox rows are cleared, while it is preparing; otherwise records handled."""
    total: int
    text: str
    record: RebuildRecord

    @property
    def may_cancel(self) -> bool:
        return self.stage in ("waiting", "preparing")


def preview(config: SubscriberConfig) -> RebuildPreview:
    """Raises `OperationRefused` or `BrokerError`."""
    repair_requests.refuse_if_impossible(config, config.handlers)
    last_logged = repair_requests.last_logged(config, _summary(config))
    (snapshot,) = subscriber_snapshots([config], TIMEOUT)
    if error := snapshot.broker_error or snapshot.database_error:
        raise BrokerError(error)
    if missing := config.topics.keys() - {each.topic for each in snapshot.partitions}:
        raise OperationRefused(f'The topic "{min(missing)}" does not exist.')
    partitions = [RebuiltPartition(p.topic, p.number, p.start, p.end) for p in snapshot.partitions]
    effect = (
        f"{config.name} will handle {counted(sum(p.size for p in partitions), 'event')} from the "
        "start, past dedupe. Whatever its handlers write, send or publish will happen again, and "
        "new events wait until it has caught up."
    )
    return RebuildPreview(partitions, effect, _warnings(snapshot, partitions), last_logged)


def rebuild(config: SubscriberConfig, found: RebuildPreview, log: ActionLog) -> str:
    """Returns what to tell the user. Raises `OperationRefused`."""
    database, group = config.connection.database, config.group
    record = RebuildRecord(asked_by=log.by, asked_at=time.time(), partitions=found.partitions)
    with transaction.atomic(database):
        if repair_requests.waiting(config, Kind.REBUILD).exists():
            raise OperationRefused(f"A rebuild of {config.name} is waiting to start already.")
        if repair_requests.last_logged(config, _summary(config)) != found.last_logged:
            raise OperationRefused("It has been rebuilt since that preview, so nothing was done.")
        repair_requests.waiting(config, Kind.SEEK).delete()
        Control.objects.using(database).bulk_create(
            repair_requests.new_request(group, Kind.REBUILD, each.partition, log.by, each.start)
            for each in found.partitions
        )
        row = Rebuild(group_id=group_id(group), document=msgspec.json.encode(record))
        row.save(using=database)
        spans = "; ".join(f"{p.partition} from {p.start} to {p.end}" for p in found.partitions)
        log.record(_summary(config), " ".join([*found.warnings, f"{spans}."]), config.name)
    return f"The rebuild of {config.name} will start {repair_requests.when_it_starts(config)}."


def cancel(config: SubscriberConfig, log: ActionLog) -> int:
    """Leaves the partitions that have not moved yet where they are. Returns how many."""
    with transaction.atomic(config.connection.database):
        if count := repair_requests.waiting(config, Kind.REBUILD).delete()[0]:
            repair_requests.forget_rebuild(config)
            details = f"{counted(count, 'partition')} had not moved."
            log.record(f"Cancelled the rebuild of {config.name}", details, config.name)
    return count


def before_seek(config: SubscriberConfig) -> None:
    """A seek ends a rebuild's progress. Raises `OperationRefused` if a rebuild would undo it."""
    if repair_requests.waiting(config, Kind.REBUILD).exists():
        raise OperationRefused(f"A rebuild of {config.name} is waiting to start. Cancel it first.")
    repair_requests.forget_rebuild(config)


def progress(snapshot: SubscriberSnapshot) -> RebuildProgress | None:
    """Of the subscriber's latest rebuild. None if there is none, or no figures are to be had."""
    config = snapshot.config
    if snapshot.database_error or snapshot.broker_error:
        return None
    row = (
        Rebuild.objects.using(config.connection.database).filter(pk=group_id(config.group)).first()
    )
    if row is None or (record := decode(row.document, RebuildRecord)) is None:
        return None
    total = sum(each.size for each in record.partitions)
    requests = {
        partition_of(control): request
        for control in snapshot.controls.repairs
        if control.kind == Kind.REBUILD and (request := request_of(control))
    }
    if requests:
        reached = {partition: request.reached for partition, request in requests.items()}
        done = sum(_part(each, reached.get(each.partition, each.end)) for each in record.partitions)
        if not snapshot.reports:
            return RebuildProgress("waiting", 0, total, "It is waiting for a consumer.", record)
        problem = next((each.problem for each in requests.values() if each.problem), "")
        text = f"It is preparing, and has gone through {done:,} of {counted(total, 'event')}."
        if not problem and not all(report.does_repairs for report in snapshot.reports):
            problem = "A partition waits for as long as a consumer of an earlier release owns it."
        return RebuildProgress("preparing", done, total, f"{text} {problem}".strip(), record)
    levels = {each.partition: each.level for each in snapshot.partitions}
    done = sum(_part(each, levels.get(each.partition, 0)) for each in record.partitions)
    if snapshot.stored.draining:
        # A backlog that has moved to the database is committed, but not handled.
        done = max(0, done - min(snapshot.stored.draining, _waiting_rows(config, record)))
    if done < total:
        text = f"It has handled {done:,} of {counted(total, 'event')} ({100 * done // total}%)."
        return RebuildProgress("running", done, total, text, record)
    text = f"It has finished, after {counted(total, 'event')}."
    if waiting := snapshot.stored.failed + snapshot.stored.held:
        text += (
            f" Dead letters and the events stored with them, {waiting:,} in all, have yet to run."
        )
    return RebuildProgress("finished", total, total, text, record)


def recent_progress(snapshot: SubscriberSnapshot) -> RebuildProgress | None:
    """`progress`, unless the rebuild has finished and began over a day ago."""
    found = progress(snapshot)
    if found and found.stage == "finished" and time.time() - found.record.asked_at > 24 * 3600:
        return None
    return found


def _waiting_rows(config: SubscriberConfig, record: RebuildRecord) -> int:
    """How many of the rebuild's deliveries wait in the database."""
    rows = dead_letters.stored(config.connection.alias, subscriber=config.name)
    in_rebuild = Q()
    for each in record.partitions:
        in_rebuild |= Q(topic=each.topic, partition=each.number, offset__lt=each.end)
    return rows.filter(in_rebuild).exclude(state=DeadLetter.State.FAILED).count()


def _part(span: RebuiltPartition, reached: int) -> int:
    return min(max(reached, span.start), span.end) - span.start


def _summary(config: SubscriberConfig) -> str:
    return f"Rebuilt {config.name}"


def _warnings(snapshot: SubscriberSnapshot, partitions: Sequence[RebuiltPartition]) -> list[str]:
    config, warnings = snapshot.config, []
    for topic in config.topics:
        if cut := [each for each in partitions if each.topic == topic and each.start > 0]:
            deleted = counted(sum(each.start for each in cut), "record")
            firsts = {p.partition: OffsetRange(p.start, p.start + 1) for p in cut if p.size}
            records = HistoryReader(config).read(firsts) if firsts else []
            times = [at for record in records if (at := written_at(record))]
            since = f" It is whole from {repair_requests.shown_time(max(times))}." if times else ""
            warnings.append(
                f'Retention has cut the history of "{topic}": its first {deleted} are gone, so the '
                f"rebuild will be incomplete.{since}"
            )
    for topic in repair_requests.compacted_topics(config, config.topics):
        warnings.append(f'"{topic}" is compacted, so it may have only the last event of each key.')
    logged = action_log.overridden_events(config.connection, config.name)
    if count := logged.filter(handler__in=[n for h in config.handlers for n in h.names]).count():
        warnings.append(
            f"Operators have discarded or edited {counted(count, 'dead letter')}. A rebuild takes "
            "every event from the broker, as it was published."
        )
    if failed := snapshot.stored.failed:
        warnings.append(
            f"{config.name} has {counted(failed, 'dead letter')}. An aggregate that one holds is "
            "rebuilt only after it is replayed or discarded."
        )
    return warnings
