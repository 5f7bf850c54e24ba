"""Where a member is in one partition's log, and under which leader epoch it read that far."""

from eventbus.brokers.kafka.commits import Commit
from eventbus.core import metadata
from eventbus.core.records import Checkpoint


def finished_below(commit: Commit) -> int:
    """One more than the highest offset that the commit calls finished."""
    ranges = metadata.decode(commit.level, commit.metadata).ranges
    return ranges[-1].stop if ranges else commit.level


class ReadPosition:
    """The log of the leader epoch `epoch` held everything that was read, up to `next`.

    Kafka can tell where an epoch's log ends. If that is below an offset that we stored with the
    epoch, the log has been cut short, and other records may have taken those offsets.
    """

    def __init__(self, start: Commit) -> None:
        self.next = start.level
        self.epoch = start.epoch
        self._start_epoch = start.epoch
        self._inherited_below = finished_below(start)
        self._committed = start.level
        self._lost_log: tuple[int, int | None] | None = None
        """`next` and `epoch` as they were when the log went back, until the commits follow it."""

    def may_skip_new_records(self, offset: int, epoch: int | None) -> bool:
        """Whether a newer leader may have written over offsets that the first commit lists."""
        if epoch is None or self._start_epoch is None:
            return False
        return epoch > self._start_epoch and self.next <= offset < self._inherited_below

    def advance(self, offset: int, epoch: int | None) -> None:
        """After a fetch, with the epoch of its last record."""
        self.next = offset
        if epoch is not None and (self.epoch is None or epoch > self.epoch):
            self.epoch = epoch

    def log_went_back(self, from_offset: int) -> None:
        end, epoch = self._lost_log or (from_offset, self.epoch)
        self._lost_log = max(end, from_offset), epoch
        self.epoch, self._inherited_below = None, 0

    def seek(self, offset: int) -> None:
        if offset > self.next:
            self.epoch = None
        self.next = offset

    def commit_for(self, checkpoint: Checkpoint) -> Commit:
        level = checkpoint.level
        # The caller first finishes what it holds of the lost log, and goes on committing that.
        if self._lost_log and not self._committed <= level <= self._lost_log[0]:
            self._lost_log = None
        self._committed = level
        if self._lost_log:
            return Commit(level, checkpoint.metadata, self._lost_log[1])
        return Commit(level, checkpoint.metadata, self.epoch if level <= self.next else None)
