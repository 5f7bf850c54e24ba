"""The rules about single events that keep a commit from moving."""

from eventbus.core.records import Partition
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.operations.reporting.lag_samples import PartitionLag
from eventbus.operations.reporting.reports import Blocker
from eventbus.text import duration

_STALLED_AFTER = 15.0


def stalled(snapshot: SubscriberSnapshot) -> Health | None:
    retrying = {Partition(b.topic, b.partition) for b in snapshot.blockers if is_retrying(b)}
    times = {entry.partition: stalled_for(snapshot, entry) for entry in snapshot.partitions}
    stalled = [partition for partition in times if times[partition] and partition not in retrying]
    if not stalled:
        return None
    partition = max(stalled, key=lambda each: times[each])
    commit, seconds = f"commit of {partition}", duration(times[partition])
    others = f" {len(stalled):,} partitions are stalled in all." if len(stalled) > 1 else ""
    reason = f"The {commit} has not moved for {seconds}"
    if (reported := snapshot.owned.get(partition)) is None:
        advice = "The consumer's log will say why it has not been given the partition."
        return Health(HealthStatus.STALLED, f"{reason}, and no process owns it.{others}", advice)
    for blocker in snapshot.blockers:
        if blocker.pins_commit and (blocker.topic, blocker.partition) == partition:
            advice = "The partition is full, so nothing more is fetched. " if reported.full else ""
            advice += _ADVICE[blocker.activity if blocker.task_id is None else "task"]
            reason = f"{blocker_name(blocker)} has blocked the {commit} for {seconds}"
            return Health(
                HealthStatus.STALLED, f"{reason}: {activity_of(blocker)}.{others}", advice
            )
    advice = "The consumer's log will say whether it can fetch, decode and commit."
    reason += f", though no handler is holding it.{others}"
    return Health(HealthStatus.STALLED, reason, advice)


_ADVICE = {
    "running": "Find out what the handler is waiting for; timeout= puts a limit on it.",
    "task": "Check that a Celery worker is serving the task's queue, and what the task waits for.",
    "queued": "Every worker is busy, or the handler's rate= is holding it back.",
    "elsewhere": "It goes on when that code has ended, or its process has.",
    "storing": "Check that the consumer can reach the database.",
    "retrying": "It becomes a dead letter if its last attempt fails.",
}


def blocker_name(blocker: Blocker) -> str:
    return blocker.aggregate_id or f"Offset {blocker.offset}"


def activity_of(blocker: Blocker) -> str:
    if blocker.task_id is not None:
        return f"its Celery task {blocker.handler} has not finished"
    return {
        "running": f"{blocker.handler} is still running",
        "retrying": f"{blocker.handler} has failed",
        "queued": f"it is waiting for its turn at {blocker.handler}",
        "elsewhere": "the partition's previous owner is still handling it",
        "storing": "it is waiting for the database",
    }[blocker.activity]


def retrying(snapshot: SubscriberSnapshot) -> Health | None:
    if not (failing := [each for each in snapshot.blockers if is_retrying(each)]):
        return None
    first = failing[0]
    when = f"is due in {duration(first.retry_in)}" if first.retry_in else "is under way"
    return Health(
        HealthStatus.BACKING_OFF,
        f"{blocker_name(first)}{', among others,' if len(failing) > 1 else ''} has failed in "
        f"{first.handler}. Attempt {first.attempt} of {first.attempts} {when}. {first.error}",
        _ADVICE["retrying"],
    )


def is_retrying(blocker: Blocker) -> bool:
    """A retry that has been running for long counts as a stall instead."""
    return bool(blocker.error) and blocker.running_for < _STALLED_AFTER


def stalled_for(snapshot: SubscriberSnapshot, entry: PartitionLag) -> float:
    """Seconds that the commit has been stalled, or 0. Time paused or unowned does not count."""
    if not (entry.lag and snapshot.sample) or snapshot.controls.pause_of(entry.partition):
        return 0.0
    seconds = snapshot.sample.latest.at - entry.unmoved_since
    if reported := snapshot.owned.get(entry.partition):
        since = max(0.0, snapshot.now - snapshot.owners[entry.partition].at)
        if reported.pending and reported.level == entry.committed:
            seconds = max(seconds, reported.pinned_for + since)
        seconds = min(seconds, reported.active_for + since)
    else:
        seconds = min(seconds, max((report.uptime for report in snapshot.reports), default=0.0))
    threshold = max(_STALLED_AFTER, 3 * snapshot.config.connection.commit_interval)
    return seconds if seconds >= threshold else 0.0
