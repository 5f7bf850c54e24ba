"""What each partition's scheduler reports on the states topic, for the console and the metrics."""

import zlib
from datetime import date, datetime
from typing import Annotated, Literal

import msgspec

from eventbus.brokers import broker_for
from eventbus.brokers.base import OffsetRange, OutgoingRecord
from eventbus.conf import Connection
from eventbus.outbox.topics import ScheduleTopic, schedule_topics

REPORT_EVERY = 5.0
"""Seconds after which a running scheduler repeats a state that has not changed."""
_MAX_SIZE = 16 * 2**20


class SchedulerState(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    topic: str
    partition: int
    state: Literal["loading", "loaded"]
    paused: bool = False
    reported_at: Annotated[datetime, msgspec.Meta(tz=True)]
    daily: dict[date, int]
    """Schedules that have yet to fire, by their day in UTC. Empty while loading."""
    overdue: int = 0
    """How many of them are past their time: by more than a tick and 5 s, unless it is paused."""
    next_due: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    report_every: float = 60.0
    """Seconds until the next report at the latest. The default is version 0.1's."""


def write_state(state: SchedulerState, topic: ScheduleTopic) -> OutgoingRecord:
    value = zlib.compress(msgspec.json.encode(state))
    return OutgoingRecord(topic.states, b"%d" % state.partition, value, partition=state.partition)


def read_state(value: bytes | None) -> SchedulerState | None:
    """None if it is not a state that this version can read."""
    try:
        text = zlib.decompressobj().decompress(value or b"", _MAX_SIZE)
        return msgspec.json.decode(text, type=SchedulerState)
    except (zlib.error, msgspec.DecodeError, ValueError, RecursionError):
        return None


def scheduler_states(connection: Connection, timeout: float = 3.0) -> list[SchedulerState]:
    """The last report of each partition of each schedule topic. Raises `BrokerError`."""
    admin = broker_for(connection).admin()
    topics = [topic.states for topic in schedule_topics(connection).values()]
    last = {
        partition: OffsetRange(offsets.end - 1, offsets.end)
        for partition, offsets in admin.offset_ranges(topics, timeout).items()
        if offsets.end > offsets.start
    }
    records = admin.read(last, timeout) if last else []
    states = [state for record in records if (state := read_state(record.value))]
    return sorted(states, key=lambda state: (state.topic, state.partition))


def schedules_by_day(states: list[SchedulerState]) -> dict[date, int]:
    """The sum over partitions, earliest day first."""
    days = sorted({day for state in states for day in state.daily})
    return {day: sum(state.daily.get(day, 0) for state in states) for day in days}
