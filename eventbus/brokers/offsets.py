"""Where a group goes on, by rules that every broker shares."""

import logging

from eventbus.brokers.base import Admin, GroupPosition, OffsetRange, PartialAnswer, SavedCommit
from eventbus.core.records import Partition


def resume_at(committed: int | None, span: OffsetRange) -> int:
    """A commit outside the log says nothing about the records in it, so none is skipped."""
    inside = committed is not None and span.start <= committed <= span.end
    return committed if committed is not None and inside else span.start


def restored_offset(saved: SavedCommit, log_id: str, span: OffsetRange) -> int:
    """Where a group goes on whose commit the broker has lost. `start` applies only once."""
    return resume_at(saved.offset if _is_same_log(saved, log_id) else None, span)


def _is_same_log(saved: SavedCommit, log_id: str) -> bool:
    return bool(log_id) and saved.log_id == log_id


def known_offset_ranges(admin: Admin, topic: str, timeout: float) -> dict[Partition, OffsetRange]:
    """Without the partitions that cannot answer, unless none can."""
    try:
        return admin.offset_ranges([topic], timeout)
    except PartialAnswer as partial:
        if not partial.offset_ranges:
            raise
        return partial.offset_ranges


def position(
    group: str, partition: Partition, span: OffsetRange, committed: int | None
) -> GroupPosition:
    lag = span.end - resume_at(committed, span)
    return GroupPosition(
        group=group, partition=partition, offset_range=span, committed=committed, lag=lag
    )


def report_restored(
    logger: logging.Logger,
    group: str,
    partition: Partition,
    saved: SavedCommit,
    log_id: str,
    span: OffsetRange,
) -> None:
    """Says why a group goes on at `restored_offset`."""
    offset = restored_offset(saved, log_id, span)
    if _is_same_log(saved, log_id):
        cause = "The commit has expired or was deleted. It goes on from its own record of it"
    elif saved.log_id and log_id:
        cause = "The topic has been recreated. It goes on from the log's start"
    else:
        cause = "The topic may have been recreated. It goes on from the log's start"
    logger.warning(
        "%s had reached offset %d of %s, but the broker has no commit there. %s, at %d. "
        'To begin elsewhere, use "manage.py eventbus seek".',
        *(group, saved.offset, partition, cause, offset),
    )
    if _is_same_log(saved, log_id):
        report_jump(logger, group, partition, saved.offset, offset)


def report_jump(
    logger: logging.Logger, group: str, partition: Partition, expected: int, found: int
) -> None:
    """Says that the log no longer holds the offset at which a group should have gone on."""
    if found > expected:
        logger.error(
            "%s missed %d offsets of %s: %d to %d were deleted before it read them. "
            "It goes on at %d. Keep records for longer, or consume them sooner.",
            *(group, found - expected, partition, expected, found - 1, found),
        )
    elif found < expected:
        logger.error(
            "%s was at offset %d of %s, which is past the log's end: the topic was recreated or "
            "cut short. It goes on at %d.",
            *(group, expected, partition, found),
        )
