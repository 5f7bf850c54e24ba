"""The pull buffer. Pure: no I/O, clock or lock."""

import math
from typing import Generic, NamedTuple, TypeVar

from eventbus.brokers.jetstream.sequencer import Sequencer

T = TypeVar("T")

FAST = 2.0
SLOWEST = 60.0
_STEP = 0.5
_BUSY_ABOVE = 10
_HEARTBEAT = 5.0
_GRACE = 2.0


class Pull(NamedTuple):
    batch: int
    expires: float
    heartbeat: float = 0


class PullBuffer(Generic[T]):
    """Undispatched messages and those still requested are together never more than `size`.

    Some pull is open whenever there is room for half a buffer, so an idle one is not a slow one.
    """

    def __init__(self, size: int, order: Sequencer[T]) -> None:
        self.size = size
        self.order = order
        self.requested = 0
        self._patience = FAST
        self._since_pull: int | None = None
        self._was_busy = False
        self._last_expiry = self._last_heard = 0.0
        self._closed = False

    @property
    def room(self) -> int:
        return 0 if self._closed else max(self.size - self.order.backlog - self.requested, 0)

    @property
    def is_low(self) -> bool:
        return self.room * 2 > self.size

    @property
    def lost_at(self) -> float:
        """When the silence will have shown that what is requested is not coming."""
        if not self.requested:
            return math.inf
        # On a slow link, messages go on arriving after their pull has expired.
        quiet_from = max(self._last_expiry, self._last_heard)
        return min(quiet_from, self._last_heard + 2 * _HEARTBEAT) + _GRACE

    def pull(self, now: float) -> Pull | None:
        """The pull to send now, if any."""
        if not self.is_low:
            return None
        if self._since_pull is not None:
            self._was_busy = self._is_busy
            self._patience = FAST if self._was_busy else min(self._patience + _STEP, SLOWEST)
        self._since_pull = 0
        heartbeat = _HEARTBEAT if self._patience >= 2 * _HEARTBEAT else 0
        pull = Pull(self.room, self._patience, heartbeat)
        self._ask(pull.batch, pull.expires, now)
        return pull

    def next_requests(self, acks: int, now: float) -> int:
        """How many of these acks should each ask for one message, expiring after `FAST`."""
        if self.is_low or not (self._was_busy or self._is_busy):
            return 0
        if count := min(acks, self.room):
            self._ask(count, FAST, now)
        return count

    def arrived(self, now: float) -> None:
        """A message has answered a request, whether or not it is then offered."""
        self._last_heard = now
        self._since_pull = (self._since_pull or 0) + 1
        if self.requested:
            self.requested -= 1

    def offer(self, sequence: int, item: T) -> None:
        if not self._closed:
            self.order.offer(sequence, item)
            self.order.shed(self.size)

    def expired(self, unfilled: int, now: float) -> None:
        """Also for a heartbeat, with none unfilled."""
        self._last_heard = now
        self.requested = max(self.requested - unfilled, 0)

    def restart(self) -> None:
        """Nothing that was requested can arrive any more: the inbox is a new one."""
        self.requested = 0
        self._since_pull = None

    def missing(self) -> list[int]:
        """The lost messages that there is room to fetch."""
        return self.order.missing(0 if self._closed else self.size - len(self.order.ready))

    def take(self) -> list[T]:
        items, self.order.ready = self.order.ready, []
        return items

    def close(self) -> None:
        self._closed = True
        self.requested = 0
        self.order.clear()

    @property
    def _is_busy(self) -> bool:
        # A tiny buffer is refilled before ten messages have come.
        return (self._since_pull or 0) > min(_BUSY_ABOVE, self.size // 2)

    def _ask(self, count: int, expires: float, now: float) -> None:
        if not self.requested:
            self._last_heard = self._last_expiry = now
        self.requested += count
        self._last_expiry = max(self._last_expiry, now + expires)
