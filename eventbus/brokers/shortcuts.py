"""Two optional ways for a consumer to save the work of making a `Record`.

Both go by the headers of a binary CloudEvent. Only the Kafka adapter takes them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from eventbus.brokers.base import FetchResult
from eventbus.core.records import Partition, TypeHeaders
from eventbus.core.work import DirectRoute, RawEvent

RouteFinder = Callable[[Mapping[str, bytes | None], bytes | None, bytes | None], DirectRoute | None]
"""Takes a record's headers, key and value. It never raises."""


@dataclass(frozen=True)
class Shortcuts:
    """The subscriber's loop changes these while the consumer runs."""

    unwanted: Mapping[str, Collection[TypeHeaders]] = field(default_factory=dict)
    """For each topic, the records that no handler wants. The consumer may leave them out."""
    route_finders: dict[Partition, RouteFinder] = field(default_factory=dict)
    """For these partitions, it may give `RawEvent`s if every wanted record has a route."""


class ShortFetchResult(FetchResult, frozen=True, kw_only=True):
    """It has `records` or `events`, and not both."""

    events: Sequence[RawEvent]
    left_out: Sequence[TypeHeaders]
    """One for each unwanted record."""
    next_offset: int
    """The offset after the last record, which may be one that was left out."""


@runtime_checkable
class ShortcutConsumer(Protocol):
    def take_shortcuts(self, shortcuts: Shortcuts) -> None:
        """From now on, `poll` may return `ShortFetchResult`s."""
