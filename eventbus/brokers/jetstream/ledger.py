"""Which acks are owed to the server. Pure: no I/O, clock or lock."""

from collections import deque
from itertools import takewhile

from eventbus.core.records import Checkpoint

_REMEMBERED = 10_000


class Ledger:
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
        below = list(takewhile(checkpoint.level.__gt__, self.open))
        self.due += map(self.open.pop, below)

    def send(self) -> list[str]:
        due, self.due = self.due, []
        self.unconfirmed += due
        return due

    def confirm(self, count: int) -> None:
        self._confirmed += self.unconfirmed[:count]
        del self.unconfirmed[:count]

    def doubt(self, *, confirmed_too: bool = False) -> None:
        """A server confirms acks before it stores them, so one that restarts forgets the last.

        Left at that, the next owner would repeat their events but not those that followed.
        """
        self.due, self.unconfirmed = self.unconfirmed + self.due, []
        if confirmed_too:
            self.due[:0] = self._confirmed
            self._confirmed.clear()
