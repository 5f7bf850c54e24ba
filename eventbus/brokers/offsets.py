"""Where a group resumes a partition, by rules that every broker shares."""

import logging

from eventbus.brokers.base import Admin, GroupPosition, OffsetRange, PartialAnswer, SavedCommit
from eventbus.core.records import Partition


def resume_at(committed: int | None, span: OffsetRange) -> int:
    """The commit if it lies in the log. Otherwise the log's start, so that nothing is skipped."""
    if committed is not None and span.start <= committed <= span.end:
        return committed
    return span.start


def restored_offset(saved: SavedCommit, log_id: str, span: OffsetRange) -> int:
    """Where a group goes on whose commit the broker has lost. `start` applies only once."""
    return resume_at(saved.offset if _is_same_log(saved, log_id) else None, span)


def _is_same_log(saved: SavedCommit, log_id: str) -> bool:
    return bool(log_id) and saved.log_id == log_id


def known_offset_ranges(admin: Admin, topic: str, timeout: float) -> dict[Partition, OffsetRange]:
    """The offsets of the topic's partitions that answer. It raises only if none does."""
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
    """Log why a group goes on at `restored_offset`."""
    offset = restored_offset(saved, log_id, span)
    if _is_same_log(saved, log_id):
        cause = "The commit has expired or was deleted. It goes on from its own record of it"
    elif saved.log_id and log_id:
        cause = "The topic has been recreated. It goes on from the log's start"
    else:
        cause = "The topic may have been recreated. It goes on from the log's start"
    logger.warning(
        f"{group} had reached offset {saved.offset} of {partition}, but the broker has no commit "
        f'there. {cause}, at {offset}. To begin elsewhere, use "manage.py eventbus seek".'
    )
    if _is_same_log(saved, log_id):
        report_jump(logger, group, partition, saved.offset, offset)


def report_jump(
    logger: logging.Logger, group: str, partition: Partition, expected: int, found: int
) -> None:
    """Log that the log no longer holds the offset at which a group should have gone on."""
    if found > expected:
        logger.error(
            f"{group} missed {found - expected} offsets of {partition}: {expected} to {found - 1} "
            f"were deleted before it read them. It goes on at {found}. Keep records for longer, "
            "or consume them sooner."
        )
    elif found < expected:
        logger.error(
            f"{group} was at offset {expected} of {partition}, which is past the log's end: the "
            f"topic was recreated or cut short. It goes on at {found}."
        )
