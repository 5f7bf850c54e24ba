"""Puts a durable's messages back in the stream's order. Pure: no I/O, clock or lock."""

import bisect
from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Sequencer(Generic[T]):
    """`ready` holds rising sequences, each once, and none before all lower ones are accounted for.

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
        """What is here, and what has been sent but is not."""
        if self.next > self.delivered:
            return len(self.ready)
        inherited = len(self._inherited) - bisect.bisect_left(self._inherited, self.next)
        return len(self.ready) + inherited + self.delivered - max(self._boundary, self.next - 1)

    def held(self) -> list[T]:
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

    def shed(self, size: int) -> None:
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
