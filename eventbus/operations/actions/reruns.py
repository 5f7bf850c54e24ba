"""`rerun`: one handler, again, over one aggregate's events. `reporting.repairs` carries it out."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import msgspec
from django.db import transaction

from eventbus.brokers.base import OffsetRange
from eventbus.consumer.config import SubscriberConfig, subscriber_configs
from eventbus.consumer.history import HistoryReader
from eventbus.core.records import Partition
from eventbus.declare.errors import suggest
from eventbus.formats.context import aggregate_id, event_id, written_at
from eventbus.models import Control, DeadLetter
from eventbus.operations import action_log
from eventbus.operations.action_log import ActionLog
from eventbus.operations.actions import repair_requests
from eventbus.operations.health import dead_letters
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.reporting.controls import SubscriberControls
from eventbus.operations.reporting.repairs import RepairRequest, request_of
from eventbus.text import counted, printable

MOST_EVENTS = 10_000
MOST_BYTES = 64 << 20


class PastEvent(msgspec.Struct, frozen=True, array_like=True):
    topic: str
    partition: int
    offset: int
    id: str
    type: str
    written_at: datetime | None


@dataclass(frozen=True)
class RerunTarget:
    config: SubscriberConfig
    handler: str
    key: str

    @property
    def topics(self) -> list[str]:
        topics = self.config.topics.items()
        return [topic for topic, own in topics if any(h.name == self.handler for h in own)]

    @property
    def summary(self) -> str:
        return f"Reran {printable(self.handler, 140)} for {printable(self.key, 100)}"


class RerunPreview(NamedTuple):
    events: list[PastEvent]
    """Oldest first."""
    reach: str
    """How far back it has read."""
    is_whole: bool
    ran_out_of_time: bool
    warnings: list[str]
    last_logged: int


def handler_named(name: str, subscriber: str | None = None) -> tuple[SubscriberConfig, str]:
    """Finds a handler by its whole name, or by the end of it. Raises `OperationRefused`."""
    configs = subscriber_configs([subscriber] if subscriber else ())
    known = {(c.name, handler.name): c for c in configs for handler in c.handlers}
    matches = [pair for pair in known if pair[1] == name]
    matches = matches or [pair for pair in known if pair[1].endswith(f".{name}")]
    if not matches:
        fix = suggest(name, [handler for _, handler in known])
        raise OperationRefused(f'No handler is named "{printable(name, 255)}". {fix}')
    if len(matches) > 1:
        choices = ", ".join(f"{handler} of {owner}" for owner, handler in matches)
        raise OperationRefused(
            f'"{name}" could be {choices}. Give its whole name, or its --subscriber.'
        )
    return known[matches[0]], matches[0][1]


def preview(target: RerunTarget, seconds: float) -> RerunPreview:
    """Reads back from the newest event for about `seconds`.

    Raises `OperationRefused` or `BrokerError`.
    """
    config = target.config
    if not target.key or target.key != printable(target.key, len(target.key)):
        raise OperationRefused("Give the aggregate's id, as text.")
    repair_requests.refuse_if_impossible(
        config, [each for each in config.handlers if each.name == target.handler]
    )
    last_logged = repair_requests.last_logged(config, target.summary)
    search = _BackwardSearch(target)
    search.run(time.monotonic() + seconds)
    events = search.events[::-1]
    events.sort(key=lambda event: (event.topic, event.partition, event.offset))
    is_whole = not (search.unread or search.cut)
    warnings = _warnings(target, events)
    return RerunPreview(
        events, search.reach(), is_whole, bool(search.unread), warnings, last_logged
    )


def rerun(
    target: RerunTarget, events: Sequence[PastEvent], last_logged: int, log: ActionLog
) -> str:
    """Asks for a preview's events, and any that have come since. Returns what to tell the user."""
    config, starts = target.config, dict[Partition, int]()
    for event in events:
        starts.setdefault(Partition(event.topic, event.partition), event.offset)
    request = RepairRequest(handler=target.handler, aggregate_id=target.key)
    rows = [
        repair_requests.new_request(config.group, Control.Kind.RERUN, each, log.by, offset, request)
        for each, offset in starts.items()
    ]
    with transaction.atomic(config.connection.database):
        if _waiting(target):
            raise OperationRefused("That rerun is waiting for a consumer already.")
        if repair_requests.last_logged(config, target.summary) != last_logged:
            raise OperationRefused("It has been rerun since that preview, so nothing was done.")
        Control.objects.using(config.connection.database).bulk_create(rows)
        details = "; ".join(f"{partition} from offset {at}" for partition, at in starts.items())
        affected = [action_log.affected(target.key, e.id, e.type, target.handler) for e in events]
        log.record(target.summary, f"{details}.", config.name, affected)
    when = repair_requests.when_it_starts(config)
    return f"{target.handler} will run again over {counted(len(events), 'event')} {when}."


def cancel(target: RerunTarget, log: ActionLog) -> bool:
    """Returns False if no such rerun was waiting for a consumer."""
    config = target.config
    with transaction.atomic(config.connection.database):
        rows = repair_requests.waiting(config, Control.Kind.RERUN)
        if not rows.filter(pk__in=_waiting(target)).delete()[0]:
            return False
        event = action_log.affected(target.key, handler=target.handler)
        log.record(f"Cancelled the rerun of {target.handler}", "", config.name, [event])
    return True


def waiting_requests(controls: SubscriberControls) -> list[RepairRequest]:
    """One for each handler and aggregate."""
    requests = (request_of(each) for each in controls.repairs if each.kind == Control.Kind.RERUN)
    return list({(each.handler, each.aggregate_id): each for each in requests if each}.values())


def _waiting(target: RerunTarget) -> list[int]:
    return [
        row.pk
        for row in repair_requests.waiting(target.config, Control.Kind.RERUN)
        if (request := request_of(row))
        and (request.handler, request.aggregate_id) == (target.handler, target.key)
    ]


class _BackwardSearch:
    """Reads every partition, since another producer or added partitions can move a key."""

    def __init__(self, target: RerunTarget) -> None:
        self.events: list[PastEvent] = []
        """Each partition's are newest first."""
        self._target = target
        self._reader = HistoryReader(target.config)
        self._kept = self._reader.offset_ranges(target.topics)
        self.unread = {p: span for p, span in self._kept.items() if span.start < span.end}
        self.cut = [partition for partition, span in self._kept.items() if span.start > 0]
        """The partitions whose first records have been deleted."""
        self._oldest_read: dict[Partition, datetime] = {}
        self._size = 0
        if not self._kept:
            raise OperationRefused(f'The topic "{target.topics[0]}" does not exist.')

    def run(self, deadline: float) -> None:
        while self.unread:
            depth = max(1, self._reader.offsets_a_read // len(self.unread))
            ranges = {
                partition: OffsetRange(max(span.start, span.end - depth), span.end)
                for partition, span in self.unread.items()
            }
            self._search(ranges)
            self.unread = {
                partition: OffsetRange(span.start, ranges[partition].start)
                for partition, span in self.unread.items()
                if span.start < ranges[partition].start
            }
            if time.monotonic() >= deadline:
                return

    def reach(self) -> str:
        topics = " and ".join(f'"{topic}"' for topic in self._target.topics)
        if self.unread:
            left = counted(sum(span.end - span.start for span in self.unread.values()), "record")
            return (
                f"It ran out of time, and read {topics} back only{self._time_of(self.unread)}. "
                f"Any events among the {left} before that will not run."
            )
        if self.cut:
            return (
                f"It read all that the broker keeps of {topics}, back{self._time_of(self.cut)}. "
                "Retention has deleted earlier records, so any events among them will not run."
            )
        return f"It read {topics} back to the very first record."

    def _time_of(self, partitions: Mapping[Partition, object] | Sequence[Partition]) -> str:
        """The time from which all of these have been read."""
        times = [self._oldest_read[each] for each in partitions if each in self._oldest_read]
        return f" to {repair_requests.shown_time(max(times))}" if times else " part of the way"

    def _search(self, ranges: Mapping[Partition, OffsetRange]) -> None:
        target = self._target
        for record in reversed(self._reader.read(ranges)):
            if at := written_at(record):
                self._oldest_read[Partition(record.topic, record.partition)] = at
            for each in reversed(self._reader.deliveries(record)):
                if each.handler == target.handler and aggregate_id(each) == target.key:
                    id = printable(event_id(record, each.message, each.index), 255)
                    kind = printable(each.message.type if each.message else "", 255)
                    place = record.topic, record.partition, record.offset
                    self.events.append(PastEvent(*place, id, kind, at))
                    self._size += record.size
        if len(self.events) > MOST_EVENTS or self._size > MOST_BYTES:
            raise OperationRefused(
                f"A rerun takes at most {MOST_EVENTS:,} events and {MOST_BYTES >> 20} MiB, and "
                f"this aggregate has more. Rebuild {target.config.name} instead."
            )


def _warnings(target: RerunTarget, events: Sequence[PastEvent]) -> list[str]:
    config, warnings = target.config, []
    for topic in repair_requests.compacted_topics(config, target.topics):
        warnings.append(f'"{topic}" is compacted, so it may have lost the earlier events of a key.')
    stored = dead_letters.stored(config.connection.alias, subscriber=config.name, key=target.key)
    if letter := stored.filter(state=DeadLetter.State.FAILED, holds_lane=True).only("pk").first():
        warnings.append(
            f"Dead letter {letter.pk} holds this aggregate. The rerun stops there, until that is "
            "replayed or discarded."
        )
    logged = action_log.overridden_events(config.connection, config.name)
    logged = logged.filter(aggregate_id=printable(target.key, 255), handler=target.handler)
    if changed := set(logged.values_list("event_id", flat=True)) & {each.id for each in events}:
        warnings.append(
            f"An operator discarded or edited {len(changed):,} of these. A rerun takes every event "
            "from the broker, as it was published."
        )
    if len({(event.topic, event.partition) for event in events}) > 1:
        warnings.append("They lie in several partitions, and are in order only within each.")
    return warnings
