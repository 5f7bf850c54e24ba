"""Pauses, resumes and seeks. These write `Control` rows, which consumers read every second."""

import contextlib
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from django.db import transaction
from django.db.models import Count, QuerySet

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, Start
from eventbus.brokers.database.admin import DatabaseAdmin
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Partition
from eventbus.declare.errors import suggest
from eventbus.models import Control, DeadLetter
from eventbus.models.console import group_id
from eventbus.operations.actions import rebuilds
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.reporting import controls, lag_samples, reports
from eventbus.operations.reporting.lag_samples import PartitionLag
from eventbus.store import commits
from eventbus.text import counted

Kind = Control.Kind
HIGHEST_PARTITION = 2**31 - 1
_TIMEOUT = 10.0
_QUICK_TIMEOUT = 1.5


def topic_named(config: SubscriberConfig, name: str | None) -> str:
    """Resolves a topic's name, with or without its namespace. None means the only topic."""
    if name is None:
        if len(config.topics) > 1:
            raise OperationRefused(
                f"{config.name} reads several topics. Name one: {', '.join(config.topics)}."
            )
        return next(iter(config.topics))
    for candidate in (name, config.connection.prefixed(name)):
        if candidate in config.topics:
            return candidate
    raise OperationRefused(f'{config.name} does not read "{name}". {suggest(name, config.topics)}')


def pause(config: SubscriberConfig, partition: Partition | None, by: str) -> bool:
    """Returns False if it was paused already. It works with the broker down."""
    if partition is not None:
        (snapshot,) = subscriber_snapshots([config], _QUICK_TIMEOUT, outboxes=())
        if snapshot.sample is not None:
            _selected(config, snapshot.partitions, *partition)
        elif not 0 <= partition.number <= HIGHEST_PARTITION:
            raise OperationRefused(
                f'"{partition.topic}" cannot have a partition {partition.number}.'
            )
    if _controls(config).pause_of(partition):
        return False
    _row(config, Kind.PAUSE, partition, by).save(using=config.connection.database)
    return True


def resume(config: SubscriberConfig, partition: Partition | None) -> bool:
    """Without a partition, it ends every pause. Returns False if there was none."""
    pauses = _rows(config, Kind.PAUSE)
    if partition is not None:
        if _controls(config).pause_of(None):
            raise OperationRefused(f"All of {config.name} is paused, so resume all of it.")
        pauses = pauses.filter(topic=partition.topic, partition=partition.number)
    return pauses.delete()[0] > 0


@dataclass(frozen=True)
class PartitionMove:
    """What a seek would do to one partition: move it from the offset `now` to `to`."""

    partition: Partition
    now: int
    to: int
    end: int
    ahead: int
    """How many records are finished above the commit. Which ones is not known here."""

    @property
    def repeats(self) -> int:
        return max(0, self.now - self.to) + min(self.ahead, self.end - max(self.now, self.to))

    @property
    def skips(self) -> int:
        return max(0, min(self.to, self.end - self.ahead) - self.now)

    @property
    def is_exact(self) -> bool:
        return not (self.ahead and self.now < self.to < self.end)


def preview_seek(
    config: SubscriberConfig,
    target: Start | int,
    topic: str | None = None,
    number: int | None = None,
) -> list[PartitionMove]:
    """Where each chosen partition is and would go. Raises `OperationRefused` or `BrokerError`."""
    (snapshot,) = subscriber_snapshots([config], _TIMEOUT, outboxes=())
    if snapshot.broker_error:
        raise BrokerError(snapshot.broker_error)
    if topic is not None or number is not None:
        topic = topic_named(config, topic)
    partitions = _selected(config, snapshot.partitions, topic, number)
    targets = _targets(config, partitions, target)
    moves = []
    for each in partitions:
        to = targets[each.partition]
        ahead = min(each.finished, each.end) - each.level
        moves.append(PartitionMove(each.partition, each.level, to, max(each.end, to), ahead))
    return moves


def effect_of(moves: Sequence[PartitionMove]) -> str:
    effects = []
    if repeats := sum(move.repeats for move in moves):
        effects.append(f"{counted(repeats, 'event')} will be handled again")
    if skips := sum(move.skips for move in moves):
        effects.append(f"{counted(skips, 'event')} will be skipped, and never handled")
    if not effects:
        return "No event will be repeated or skipped."
    if all(move.is_exact for move in moves):
        return f"{'; '.join(effects)}."
    return f"Up to {'; up to '.join(effects)}."


def seek_warning(config: SubscriberConfig, moves: Sequence[PartitionMove]) -> str:
    """Follows `effect_of`, where the seek would do less than it seems to. It may be empty."""
    return f"{_dedupe_warning(config, moves)} {_stored_warning(config, moves)}".strip()


def _stored_warning(config: SubscriberConfig, moves: Sequence[PartitionMove]) -> str:
    forward = {move.partition for move in moves if move.to >= move.now}
    rows = DeadLetter.objects.using(config.connection.database)
    rows = rows.filter(group=config.group, state=DeadLetter.State.HELD)
    counts = rows.values_list("topic", "partition").annotate(Count("pk"))
    if not (held := sum(count for *place, count in counts if Partition(*place) in forward)):
        return ""
    return (
        f"A seek skips nothing that is stored in the database: {counted(held, 'event')} will stay."
    )


def _dedupe_warning(config: SubscriberConfig, moves: Sequence[PartitionMove]) -> str:
    topics = dict.fromkeys(move.partition.topic for move in moves if move.repeats)
    handlers = [each for topic in topics for each in config.topics[topic]]
    if not (names := list(dict.fromkeys(each.name for each in handlers if each.dedupe))):
        return ""
    has, it_has = ("has", "it has") if len(names) == 1 else ("have", "they have")
    outcome = ", so this seek may run nothing" if all(each.dedupe for each in handlers) else ""
    return (
        f"But {', '.join(names)} {has} dedupe=True, and will pass over the events that {it_has} "
        f"handled before{outcome}. To run those again, use `eventbus rebuild {config.name}`."
    )


class SeekOutcome(NamedTuple):
    message: str
    details: str = ""
    """For the log of actions. It is empty if nothing had to move."""


def seek_as_previewed(
    config: SubscriberConfig, moves: Sequence[PartitionMove], by: str
) -> SeekOutcome:
    """Carries out a preview, which may be minutes old.

    It skips no more than the preview showed, and repeats nothing if the preview repeated nothing.
    Raises `OperationRefused` where it cannot keep to that, and `BrokerError`.
    """
    forward_only = not any(move.repeats for move in moves)
    (snapshot,) = subscriber_snapshots([config], _QUICK_TIMEOUT, outboxes=())
    present = {entry.partition: entry for entry in snapshot.partitions}
    keeps_finished = bool(broker_for(config.connection).capabilities.commit_metadata)
    offsets, needs_owner = {}, False
    for move in moves:
        entry = present.get(move.partition)
        if entry is not None and entry.level < move.now:
            raise OperationRefused(f"{move.partition} has been moved back since the preview.")
        if entry is not None and forward_only:
            if entry.level >= move.to and entry.committed is not None:
                continue
            # Newer events may be finished above the commit, and only a consumer knows which.
            if entry.end > move.to and entry.finished > entry.level:
                needs_owner = True
                if not keeps_finished:
                    raise OperationRefused(
                        f"{config.name} has gone on since the preview, and this broker would "
                        "deliver those events again. Pause it first."
                    )
        offsets[move.partition] = move.to
    _delete_seeks(config, {move.partition for move in moves} - offsets.keys())
    if not offsets:
        return SeekOutcome(f"{config.name} is that far already, so nothing was moved.")
    # Without the broker's answer, it is not known that the group is still short of the offsets.
    needs_owner |= forward_only and snapshot.broker_error is not None
    done = seek(config, offsets, by, forward_only=forward_only, needs_owner=needs_owner)
    made = [move for move in moves if move.partition in offsets]
    details = "; ".join(f"{move.partition} from {move.now} to {move.to}" for move in made)
    return SeekOutcome(outcome_of_seek(config, done=done), f"{effect_of(made)} {details}.")


def seek(
    config: SubscriberConfig,
    offsets: Mapping[Partition, int],
    by: str,
    *,
    forward_only: bool = False,
    needs_owner: bool = False,
) -> bool:
    """Moves an idle group at once and returns True. Otherwise it leaves that to the consumers.

    Raises `BrokerError` after a cutover, since Kafka's consumers would take the log's offsets.
    """
    database, done = config.connection.database, False
    admin = broker_for(config.connection).admin()
    if isinstance(admin, DatabaseAdmin):
        admin.require_usable(_TIMEOUT)
    rebuilds.before_seek(config)
    lag_samples.note_seek(config.group, offsets, database)
    if not (needs_owner or reports.live([config.group], database)[config.group]):
        # The broker refuses if it still counts a member, such as one that was killed just now.
        with contextlib.suppress(BrokerError):
            admin.set_offsets(config.group, offsets, _TIMEOUT)
            done = True
    with transaction.atomic(database):
        _delete_seeks(config, offsets)
        if done:
            commits.move(config.group, offsets, database)
        else:
            Control.objects.using(database).bulk_create(
                _row(config, Kind.SEEK, each, by, offset, forward_only=forward_only)
                for each, offset in offsets.items()
            )
    return done


def outcome_of_seek(config: SubscriberConfig, *, done: bool) -> str:
    if done:
        return f"{config.name} has been moved."
    return f"{config.name} will move within seconds, or else when its next consumer starts."


def cancel_seeks(config: SubscriberConfig) -> int:
    """Deletes the seeks that no consumer has carried out yet. Returns how many."""
    return _rows(config, Kind.SEEK).delete()[0]


def _delete_seeks(config: SubscriberConfig, partitions: Collection[Partition]) -> None:
    for partition, earlier in _controls(config).seeks.items():
        if partition in partitions:
            controls.delete_seek(earlier, config.connection.database)


def _selected(
    config: SubscriberConfig,
    partitions: Sequence[PartitionLag],
    topic: str | None,
    number: int | None,
) -> list[PartitionLag]:
    if not (in_topic := [entry for entry in partitions if topic in (None, entry.topic)]):
        raise OperationRefused(f'The topic "{topic or next(iter(config.topics))}" does not exist.')
    if not (chosen := [entry for entry in in_topic if number in (None, entry.number)]):
        last = len(in_topic) - 1
        raise OperationRefused(f'"{topic}" has no partition {number}. Give one from 0 to {last}.')
    return chosen


def _targets(
    config: SubscriberConfig, partitions: Sequence[PartitionLag], target: Start | int
) -> dict[Partition, int]:
    if isinstance(target, datetime):
        broker = broker_for(config.connection)
        if not broker.capabilities.seek_by_time:
            raise OperationRefused("This broker cannot find events by time. Seek to an offset.")
        return broker.admin().offsets_at([p.partition for p in partitions], target, _TIMEOUT)
    if isinstance(target, str):
        return {p.partition: p.start if target == "earliest" else p.end for p in partitions}
    if len(partitions) > 1:
        raise OperationRefused("An offset belongs to one partition. Name the partition.")
    (entry,) = partitions
    if not entry.start <= target <= entry.end:
        raise OperationRefused(
            f"{entry.partition} has no offset {target}. Give one from {entry.start} to {entry.end}."
        )
    return {entry.partition: target}


def _controls(config: SubscriberConfig) -> controls.SubscriberControls:
    return controls.load([config.group], config.connection.database)[config.group]


def _rows(config: SubscriberConfig, kind: Kind) -> QuerySet[Control]:
    rows = Control.objects.using(config.connection.database)
    return rows.filter(group_id=group_id(config.group), kind=kind)


def _row(
    config: SubscriberConfig,
    kind: Kind,
    partition: Partition | None,
    by: str,
    offset: int | None = None,
    *,
    forward_only: bool = False,
) -> Control:
    return Control(
        group_id=group_id(config.group),
        kind=kind,
        topic=partition.topic if partition else "",
        partition=partition.number if partition else None,
        offset=offset,
        forward_only=forward_only,
        asked_by=by[:255],
        asked_at=time.time(),
    )
