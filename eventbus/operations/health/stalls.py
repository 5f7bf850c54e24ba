"""The rules about single events that are hung, failing or deferred."""

from eventbus.core.records import Partition
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.operations.reporting.lag_samples import PartitionLag
from eventbus.operations.reporting.reports import Blocker, WaitCause
from eventbus.text import counted, duration

_STALLED_AFTER = 15.0
_STALLED_ACROSS_OWNERS_AFTER = 60.0


def stalled(snapshot: SubscriberSnapshot) -> Health | None:
    retrying = {Partition(b.topic, b.partition) for b in snapshot.blockers if is_retrying(b)}
    times = {entry.partition: stalled_for(snapshot, entry) for entry in snapshot.partitions}
    stalled = [partition for partition in times if times[partition] and partition not in retrying]
    if not stalled:
        return _hung(snapshot)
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
    advice = "The consumer's log will say whether it can keep the partition, fetch and commit."
    reason += f", though no handler is holding it.{others}"
    return Health(HealthStatus.STALLED, reason, advice)


def _hung(snapshot: SubscriberSnapshot) -> Health | None:
    """No commit shows it if the event is in the database, or an older one is waiting by design."""
    threshold = _threshold(snapshot)
    for each in snapshot.blockers:
        if each.running_for >= threshold and not each.pins_commit:
            running_for = duration(each.running_for)
            reason = f"{blocker_name(each)} has been stuck for {running_for}: {activity_of(each)}."
            advice = _ADVICE["running" if each.task_id is None else "task"]
            return Health(HealthStatus.STALLED, reason, advice)
    return None


_WAITS: dict[str, str] = {
    WaitCause.OUTAGE: "waiting for the circuit breaker to close",
    WaitCause.RATE: "waiting for its rate",
    WaitCause.BATCH: "waiting for its batch to fill",
    WaitCause.DEBOUNCE: "waiting for its aggregate to be quiet",
}
_ADVICE = {
    "running": "Find out what the handler is waiting for; timeout= puts a limit on it.",
    "task": "Check that a Celery worker is serving the task's queue, and what the task waits for.",
    "queued": "Every worker is busy. Raise its concurrency, or find what the others wait for.",
    "elsewhere": "It goes on when that code has ended, or its process has.",
    "storing": "Check that the consumer can reach the database.",
    "retrying": "It becomes a dead letter if its last attempt fails.",
}


def blocker_name(blocker: Blocker) -> str:
    return blocker.aggregate_id or f"Offset {blocker.offset}"


def wait_of(blocker: Blocker) -> str | None:
    return _WAITS.get(blocker.waits_for)


def activity_of(blocker: Blocker) -> str:
    if wait := wait_of(blocker):
        return f"it is {wait} in {blocker.handler}"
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
    when = "is under way"
    if first.retry_in:
        when = f"is due in {duration(max(1.0, first.retry_in))}"
    error = first.error or ""
    return Health(
        HealthStatus.BACKING_OFF,
        f"{blocker_name(first)}{', among others,' if len(failing) > 1 else ''} has failed in "
        f"{first.handler}. Attempt {first.attempt} of {first.attempts} {when}. "
        f"{error}{'' if error.endswith(('.', '!', '?', '…')) else '.'}",
        _ADVICE["retrying"],
    )


def deferred(snapshot: SubscriberSnapshot) -> Health | None:
    if not snapshot.deferred:
        return None
    first, others = snapshot.deferred[0], snapshot.deferred_count - 1
    reason = f"{first.handler} has deferred {blocker_name(first)} for {duration(first.age)} so far"
    if others > 0:
        reason += f". {counted(others + 1, 'aggregate')} are deferred in all"
    advice = (
        "The handler asked for that with Defer. No attempt is used, and it will be asked again."
    )
    return Health(HealthStatus.DEFERRED, f"{reason}.", advice)


def is_retrying(blocker: Blocker) -> bool:
    """A retry that has been running for long counts as a stall instead."""
    return bool(blocker.error) and blocker.running_for < _STALLED_AFTER


def stalled_for(snapshot: SubscriberSnapshot, entry: PartitionLag) -> float:
    """Seconds that the commit has been stalled, or 0.

    Time does not count while it is paused or unowned, or its oldest event has a `WaitCause`.
    """
    if not (entry.lag and snapshot.sample) or snapshot.controls.pause_of(entry.partition):
        return 0.0
    seconds = snapshot.sample.latest.at - entry.unmoved_since
    if reported := snapshot.owned.get(entry.partition):
        since = max(0.0, snapshot.now - snapshot.owners[entry.partition].at)
        if reported.pending and reported.level == entry.committed:
            seconds = max(seconds, reported.pinned_for + since)
        # A new owner gets time of its own, but a run of crashes or rebalances does not.
        if entry.attended_for < _STALLED_ACROSS_OWNERS_AFTER:
            seconds = min(seconds, reported.active_for + since)
        if reported.waited_ago is not None:
            seconds = min(seconds, reported.waited_ago + since)
    else:
        seconds = min(seconds, max((report.uptime for report in snapshot.reports), default=0.0))
    return seconds if seconds >= _threshold(snapshot) else 0.0


def _threshold(snapshot: SubscriberSnapshot) -> float:
    return max(_STALLED_AFTER, 3 * snapshot.config.connection.commit_interval)
