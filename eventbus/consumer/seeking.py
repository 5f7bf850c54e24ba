"""Works out the commit for a seek that skips events and must repeat none."""

from eventbus.brokers.base import Admin, OffsetRange
from eventbus.core import metadata
from eventbus.core.records import Checkpoint, Partition, fingerprint

_READ_TIMEOUT = 5.0


def skipped_to(
    offset: int, at: Checkpoint, partition: Partition, admin: Admin, limit: int
) -> Checkpoint:
    """The commit `at`, with everything below `offset` finished as well.

    What is finished above `offset` stays so, in up to `limit` characters of metadata. That needs
    the records at both levels, so it may block and raise `BrokerError`.
    """

    def anchor_at(level: int) -> int | None:
        records = admin.read({partition: OffsetRange(level, level + 1)}, _READ_TIMEOUT)
        return fingerprint(records[0]) if records else None

    if offset <= at.level:
        return at
    ranges, anchor = metadata.decode(at.level, at.metadata)
    finished = [run for run in ranges if run.stop > offset]
    # Another anchor means that the metadata describes an earlier topic of this name.
    if not finished or anchor not in (None, anchor_at(at.level)):
        return Checkpoint(offset)
    if finished[0].start <= offset:
        offset = finished.pop(0).stop
    if not finished or (anchor := anchor_at(offset)) is None:
        return Checkpoint(offset)
    above = metadata.FinishedOffsets(finished, anchor)
    return Checkpoint(offset, metadata.encode(offset, above, limit))
