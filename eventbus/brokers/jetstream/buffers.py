"""Decides what a `PullConsumer` pulls, hands on and acks. It has no I/O, clock or lock."""

import bisect
import math
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

from eventbus.core.records import Checkpoint

T = TypeVar("T")


class Sequencer(Generic[T]):
    """Puts messages in order: one enters `ready` once, when all lower ones are accounted for.

    An earlier owner was sent everything up to `delivered`, and left `inherited` of it unacked.
    """

    def __init__(self, delivered: int = 0, inherited: Sequence[int] = ()) -> None:
        self.ready: list[T] = []
        self.delivered = delivered
        """The highest sequence that the server is known to have sent."""
        self._boundary = delivered
        self._inherited = inherited
        self._early: dict[int, T] = {}
        self.next = self._owed_from(0)
        """The sequence that `ready` gets next, if it exists."""

    def __len__(self) -> int:
        return len(self.ready) + len(self._early)

    @property
    def backlog(self) -> int:
        """How many messages are here, or have been sent and not arrived."""
        if self.next > self.delivered:
            return len(self.ready)
        inherited = len(self._inherited) - bisect.bisect_left(self._inherited, self.next)
        return len(self.ready) + inherited + self.delivered - max(self._boundary, self.next - 1)

    def buffered(self) -> list[T]:
        return [*self.ready, *self._early.values()]

    def was_settled(self, sequence: int) -> bool:
        """It is taken to have been acked by an earlier owner."""
        return sequence <= self._boundary and self._owed_from(sequence) != sequence

    def saw(self, sequence: int) -> None:
        self.delivered = max(self.delivered, sequence)

    def offer(self, sequence: int, item: T) -> None:
        """Ignores what has been ready before."""
        if sequence > self.delivered:
            self.delivered = sequence
        if sequence == self.next:
            self.ready.append(item)
            self.skip_to(sequence + 1)
        elif sequence > self.next and not self.was_settled(sequence):
            self._early[sequence] = item

    def skip_to(self, sequence: int) -> None:
        """The stream holds nothing from `next` up to `sequence`, except what has come already."""
        if self._early and sequence > self.next + 1:
            passed = sorted(each for each in self._early if each < sequence)
            self.ready += [self._early.pop(each) for each in passed]
        self.next = self._owed_from(max(sequence, self.next))
        while self.next in self._early:
            self.ready.append(self._early.pop(self.next))
            self.next = self._owed_from(self.next + 1)

    def missing(self, within: int) -> list[int]:
        """Among the next `within` sequences, those that were sent but have not come."""
        found, sequence = [], self.next
        for _ in range(within):
            if sequence > self.delivered:
                break
            if sequence not in self._early:
                found.append(sequence)
            sequence = self._owed_from(sequence + 1)
        return found

    def trim(self, size: int) -> None:
        """Forgets the latest of those that came early, which makes them missing."""
        while self._early and len(self) > size:
            del self._early[max(self._early)]

    def clear(self) -> None:
        self.ready, self._early = [], {}

    def _owed_from(self, sequence: int) -> int:
        if sequence > self._boundary:
            return sequence
        index = bisect.bisect_left(self._inherited, sequence)
        return self._inherited[index] if index < len(self._inherited) else self._boundary + 1


SHORTEST_EXPIRY = 2.0
LONGEST_EXPIRY = 60.0
_EXPIRY_STEP = 0.5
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

    def __init__(self, size: int, sequencer: Sequencer[T]) -> None:
        self.size = size
        self.sequencer = sequencer
        self.requested = 0
        self._expires = SHORTEST_EXPIRY
        self._since_pull: int | None = None
        self._was_busy = False
        self._last_expiry = self._heard_at = 0.0
        self._closed = False

    @property
    def room(self) -> int:
        return 0 if self._closed else max(self.size - self.sequencer.backlog - self.requested, 0)

    @property
    def is_low(self) -> bool:
        return self.room * 2 > self.size

    @property
    def lost_at(self) -> float:
        """When the silence will have shown that what is requested is not coming."""
        if not self.requested:
            return math.inf
        # On a slow link, messages go on arriving after their pull has expired.
        quiet_from = max(self._last_expiry, self._heard_at)
        return min(quiet_from, self._heard_at + 2 * _HEARTBEAT) + _GRACE

    def pull(self, now: float) -> Pull | None:
        """The pull to send now, if any."""
        if not self.is_low:
            return None
        if self._since_pull is not None:
            self._was_busy = self._is_busy
            longer = min(self._expires + _EXPIRY_STEP, LONGEST_EXPIRY)
            self._expires = SHORTEST_EXPIRY if self._was_busy else longer
        self._since_pull = 0
        heartbeat = _HEARTBEAT if self._expires >= 2 * _HEARTBEAT else 0
        pull = Pull(self.room, self._expires, heartbeat)
        self._ask(pull.batch, pull.expires, now)
        return pull

    def next_requests(self, acks: int, now: float) -> int:
        """How many of these acks should each ask for one more message."""
        if self.is_low or not (self._was_busy or self._is_busy):
            return 0
        if count := min(acks, self.room):
            self._ask(count, SHORTEST_EXPIRY, now)
        return count

    def arrived(self, now: float) -> None:
        """A message has answered a request, whether or not it is then offered."""
        self._heard_at = now
        self._since_pull = (self._since_pull or 0) + 1
        if self.requested:
            self.requested -= 1

    def offer(self, sequence: int, item: T) -> None:
        if not self._closed:
            self.sequencer.offer(sequence, item)
            self.sequencer.trim(self.size)

    def expired(self, unfilled: int, now: float) -> None:
        """A pull has expired `unfilled` messages short. A heartbeat counts as 0."""
        self._heard_at = now
        self.requested = max(self.requested - unfilled, 0)

    def restart(self) -> None:
        """Nothing that was requested can arrive any more: the inbox is a new one."""
        self.requested = 0
        self._since_pull = None

    def missing(self) -> list[int]:
        """The lost messages that there is room to fetch."""
        return self.sequencer.missing(0 if self._closed else self.size - len(self.sequencer.ready))

    def take(self) -> list[T]:
        items, self.sequencer.ready = self.sequencer.ready, []
        return items

    def close(self) -> None:
        self._closed = True
        self.requested = 0
        self.sequencer.clear()

    @property
    def _is_busy(self) -> bool:
        # A tiny buffer is refilled before ten messages have come.
        return (self._since_pull or 0) > min(_BUSY_ABOVE, self.size // 2)

    def _ask(self, count: int, expires: float, now: float) -> None:
        if not self.requested:
            self._heard_at = self._last_expiry = now
        self.requested += count
        self._last_expiry = max(self._last_expiry, now + expires)


_REMEMBERED = 10_000


class PendingAcks:
    """An ack is kept until the server has confirmed it, or one sent after it on that connection."""

    def __init__(self) -> None:
        self.open: dict[int, str] = {}
        """By rising offset, the ack subjects of what is dispatched and unfinished."""
        self.due: list[str] = []
        self.unconfirmed: list[str] = []
        self._confirmed: deque[str] = deque(maxlen=_REMEMBERED)

    @property
    def is_settled(self) -> bool:
        return not (self.due or self.unconfirmed)

    def finish(self, checkpoint: Checkpoint) -> None:
        self.due += [self.open.pop(each) for each in checkpoint.finished if each in self.open]
        below = list(takewhile(lambda offset: offset < checkpoint.level, self.open))
        self.due += map(self.open.pop, below)

    def send(self) -> list[str]:
        due, self.due = self.due, []
        self.unconfirmed += due
        return due

    def confirm(self, count: int) -> None:
        self._confirmed += self.unconfirmed[:count]
        del self.unconfirmed[:count]

    def resend(self, *, confirmed_too: bool = False) -> None:
        """Queue the unconfirmed acks again, and after a server's restart the confirmed ones too.

        A server confirms acks before it stores them. If it forgot some, the next owner would
        repeat their events but not those that followed.
        """
        self.due, self.unconfirmed = self.unconfirmed + self.due, []
        if confirmed_too:
            self.due[:0] = self._confirmed
            self._confirmed.clear()
