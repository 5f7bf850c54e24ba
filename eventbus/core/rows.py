"""What the engine knows of one partition's rows in the database."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from eventbus.core.timers import Timer
from eventbus.core.work import Delivery, LaneKey, Tenant

_TENANTS_TRIED = 16


@dataclass(slots=True)
class Usage:
    count: int = 0
    size: int = 0

    def add(self, count: int, size: int) -> None:
        self.count = max(0, self.count + count)
        self.size = max(0, self.size + size)


class DelayedRelease(NamedTuple):
    """Of a lane that left memory while it was waiting for a time."""

    timer: Timer
    until: float
    deferred_by: str | None
    """The handler, if the lane waits because of `Defer`."""


class ReleasedLanes:
    """Parked lanes that wait to be loaded. Tenants take turns, and each one's lanes keep order."""

    def __init__(self) -> None:
        self._tenant_of: dict[LaneKey, Tenant] = {}
        self._by_tenant: OrderedDict[Tenant, OrderedDict[LaneKey, None]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._tenant_of)

    def __contains__(self, key: LaneKey) -> bool:
        return key in self._tenant_of

    def has_any_of(self, tenant: Tenant) -> bool:
        return tenant in self._by_tenant

    def add(self, key: LaneKey, tenant: Tenant) -> None:
        if key not in self._tenant_of:
            self._tenant_of[key] = tenant
            self._by_tenant.setdefault(tenant, OrderedDict())[key] = None

    def discard(self, key: LaneKey) -> None:
        if key in self._tenant_of:
            keys = self._by_tenant[tenant := self._tenant_of.pop(key)]
            del keys[key]
            if not keys:
                del self._by_tenant[tenant]

    def take(self, has_room: Callable[[Tenant], bool]) -> tuple[LaneKey, Tenant] | None:
        """None if the next few tenants have no room. The next call goes on from there."""
        for _ in range(min(len(self._by_tenant), _TENANTS_TRIED)):
            tenant, keys = next(iter(self._by_tenant.items()))
            self._by_tenant.move_to_end(tenant)
            if has_room(tenant):
                self.discard(key := next(iter(keys)))
                return key, tenant
        return None


@dataclass(slots=True)
class StoredRows:
    parked: set[LaneKey] = field(default_factory=set)
    """Lanes that exist only as rows. Their new deliveries become rows too."""
    released: ReleasedLanes = field(default_factory=ReleasedLanes)
    """The parked lanes that no dead letter holds."""
    delayed: dict[LaneKey, DelayedRelease] = field(default_factory=dict)
    """The parked lanes that a timer will release."""
    deferred: Counter[str] = field(default_factory=Counter)
    """How many of those each handler has deferred."""
    loading: set[LaneKey] = field(default_factory=set)
    outdated_loads: set[LaneKey] = field(default_factory=set)
    """The loads under way that may miss rows, which were added after they were asked for."""
    outdated_pages: set[LaneKey] = field(default_factory=set)
    """Lanes whose rows an operator has changed since their last load was asked for."""
    heads: dict[LaneKey, tuple[Tenant, int]] = field(default_factory=dict)
    """For each lane that has rows and is in memory, the tenant and size of its first record."""
    in_memory: Usage = field(default_factory=Usage)
    """Their sum, which back-pressure has to count apart because their offsets are acked."""
    in_memory_by_tenant: dict[Tenant, Usage] = field(default_factory=dict)
    moved: Usage = field(default_factory=Usage)
    """An estimate of the rows of backlogs, which are limited. Those of broken lanes are not."""
    largest: int = 1
    """The size of the largest row that is known."""
    moved_tenants: set[Tenant] = field(default_factory=set)
    """Their backlogs are in the database, and their new lanes go straight there."""
    below: int = 0
    """Every row that an earlier owner left has a lower offset than this."""
    parks_under_way: int = 0

    def release(self, key: LaneKey, tenant: Tenant) -> None:
        """For a lane that is not in memory."""
        self.parked.add(key)
        self.released.add(key, tenant)

    def is_backlog(self, key: LaneKey) -> bool:
        """For a parked lane: whether it waits for neither an operator nor the end of a `Defer`."""
        delay = self.delayed.get(key)
        return key in self.released if delay is None else delay.deferred_by is None

    def count_moved(self, deliveries: Iterable[Delivery]) -> None:
        sizes = [delivery.record.size for delivery in deliveries]
        self.moved.add(len(sizes), sum(sizes))

    def count_deleted(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self.moved.add(-1, -delivery.record.size)

    def set_head(self, key: LaneKey, tenant: Tenant, size: int) -> None:
        self.clear_head(key)
        self.heads[key] = tenant, size
        self.in_memory.add(1, size)
        self.in_memory_by_tenant.setdefault(tenant, Usage()).add(1, size)

    def clear_head(self, key: LaneKey) -> None:
        if key not in self.heads:
            return
        tenant, size = self.heads.pop(key)
        self.in_memory.add(-1, -size)
        self.in_memory_by_tenant[tenant].add(-1, -size)
        if not self.in_memory_by_tenant[tenant].count:
            del self.in_memory_by_tenant[tenant]
