"""Where a group goes on, by rules that every broker shares."""

import logging

from eventbus.core.records import Partition
from eventbus.ports.broker import Position, Span


def resume_at(committed: int | None, span: Span) -> int:
    """A commit outside the log says nothing about the records in it, so none is skipped."""
    inside = committed is not None and span.start <= committed <= span.end
    return committed if committed is not None and inside else span.start


def position(group: str, partition: Partition, span: Span, committed: int | None) -> Position:
    lag = span.end - resume_at(committed, span)
    return Position(group=group, partition=partition, span=span, committed=committed, lag=lag)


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
