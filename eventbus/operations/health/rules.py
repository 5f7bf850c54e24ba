"""Judges a subscriber's health by how its commits and its lag move, never by their size."""

from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from eventbus.brokers import broker_for
from eventbus.core.records import Partition
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.reporting.lag_samples import PartitionLag
from eventbus.operations.reporting.reports import Blocker
from eventbus.text import counted, duration, per_second

_STALLED_AFTER = 15.0
_STALE_AFTER = 15.0
_MOST_UNKNOWN_TYPES = 5
_RISING_OVER = 25.0


class HealthStatus(StrEnum):
    """Worst first."""

    STOPPED = "stopped"
    STALLED = "stalled"
    BACKING_OFF = "backing_off"
    FALLING_BEHIND = "falling_behind"
    DEAD_LETTERS = "dead_letters"
    UNKNOWN = "unknown"
    PAUSED = "paused"
    REWOUND = "rewound"
    DRAINING = "draining"
    OK = "ok"

    @property
    def label(self) -> str:
        return "OK" if self is HealthStatus.OK else self.value.replace("_", " ").capitalize()

    @property
    def rank(self) -> int:
        return list(HealthStatus).index(self)


class Health(NamedTuple):
    status: HealthStatus
    reason: str
    advice: str = ""


def health_of(snapshot: SubscriberSnapshot) -> Health:
    """Returns the result of the first of `_RULES` that applies."""
    for rule in _RULES:
        if health := rule(snapshot):
            return health
    return _healthy(snapshot)


def partition_statuses(
    snapshot: SubscriberSnapshot, overall: HealthStatus
) -> dict[Partition, HealthStatus]:
    """A partition with no problem of its own gets the status of the whole subscriber."""
    retrying = {Partition(b.topic, b.partition) for b in snapshot.blockers if _is_retrying(b)}
    parked = _parked(snapshot)
    otherwise = parked.status if parked else HealthStatus.OK
    outage = _outage(snapshot) is not None

    def status_of(entry: PartitionLag) -> HealthStatus:
        if overall is HealthStatus.UNKNOWN:
            return overall
        if snapshot.controls.pause_of(entry.partition):
            return HealthStatus.PAUSED
        if entry.partition in retrying or (outage and entry.lag):
            return HealthStatus.BACKING_OFF
        if not entry.lag:
            return otherwise
        if overall is HealthStatus.STOPPED:
            return overall
        if _stalled_for(snapshot, entry):
            return HealthStatus.STALLED
        if entry.rewound_from is not None:
            return HealthStatus.REWOUND
        return overall if overall is HealthStatus.FALLING_BEHIND else otherwise

    return {entry.partition: status_of(entry) for entry in snapshot.partitions}


def warnings(snapshot: SubscriberSnapshot) -> list[str]:
    """Things that an operator should know of, though they delay no event."""
    unknown: Counter[tuple[str, str]] = Counter()
    for report in snapshot.reports:
        unknown.update({(topic, type): count for topic, type, count in report.unknown_types})
    lines = [
        f'It has passed over {_events(count)} of the type "{type}" on "{topic}", which no event '
        "class declares."
        for (topic, type), count in unknown.most_common(_MOST_UNKNOWN_TYPES)
    ]
    for growth in snapshot.sample.growths if snapshot.sample else ():
        lines.append(
            f'"{growth.topic}" went from {growth.before} to {growth.after} partitions '
            f"{duration(snapshot.now - growth.at)} ago. That moved keys, so an aggregate's newer "
            "events may have overtaken its older ones."
        )
    return lines


def _unknown(snapshot: SubscriberSnapshot) -> Health | None:
    if snapshot.database_error:
        reason = f"The database cannot be read: {snapshot.database_error}"
        return Health(HealthStatus.UNKNOWN, reason)
    if snapshot.age is None:
        reason = "The broker does not answer, and no figures are stored."
        return Health(HealthStatus.UNKNOWN, reason)
    if snapshot.broker_error and snapshot.age > _STALE_AFTER:
        reason = f"The broker does not answer. These figures are {duration(snapshot.age)} old."
        return Health(HealthStatus.UNKNOWN, reason)
    return None


def _paused(snapshot: SubscriberSnapshot) -> Health | None:
    if (pause := snapshot.controls.pause_of(None)) is None:
        return None
    ago = duration(snapshot.now - pause.asked_at)
    reason = f"Paused by {pause.asked_by} {ago} ago, with {_events(snapshot.lag)} waiting now."
    advice = "It stays paused, through restarts, until it is resumed."
    return Health(HealthStatus.PAUSED, reason, advice)


def _stopped(snapshot: SubscriberSnapshot) -> Health | None:
    waiting = (snapshot.lag or 0) + snapshot.stored.draining
    if snapshot.reports or not waiting:
        return None
    advice = f"Start one with manage.py consume {snapshot.config.name}."
    if not snapshot.config.handlers:
        advice = "Start the process that calls subscribe()."
    reason = f"No consumer is running, with {_events(waiting)} waiting."
    return Health(HealthStatus.STOPPED, reason, advice)


def _waiting(snapshot: SubscriberSnapshot) -> Health | None:
    for report in snapshot.reports:
        if report.troubles:
            return Health(
                HealthStatus.STALLED,
                f"The process {report.process} {report.troubles[0]}",
                "It goes on by itself once that has passed. A lock may be a frozen process's.",
            )
    return None


def _outage(snapshot: SubscriberSnapshot) -> Health | None:
    for handler in (handler for report in snapshot.reports for handler in report.handlers):
        if handler.outage is not None:
            return Health(
                HealthStatus.BACKING_OFF,
                f"{handler.name} fails for every aggregate. {handler.outage}".strip(),
                "Something that it depends on is probably down. It is probing, spends no "
                "attempts meanwhile, and will go on by itself.",
            )
    return None


def _stalled(snapshot: SubscriberSnapshot) -> Health | None:
    retrying = {Partition(b.topic, b.partition) for b in snapshot.blockers if _is_retrying(b)}
    times = {entry.partition: _stalled_for(snapshot, entry) for entry in snapshot.partitions}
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
            reason = f"{_name(blocker)} has blocked the {commit} for {seconds}"
            return Health(HealthStatus.STALLED, f"{reason}: {_activity(blocker)}.{others}", advice)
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


def _name(blocker: Blocker) -> str:
    return blocker.aggregate_id or f"Offset {blocker.offset}"


def _activity(blocker: Blocker) -> str:
    if blocker.task_id is not None:
        return f"its Celery task {blocker.handler} has not finished"
    return {
        "running": f"{blocker.handler} is still running",
        "retrying": f"{blocker.handler} has failed",
        "queued": f"it is waiting for its turn at {blocker.handler}",
        "elsewhere": "the partition's previous owner is still handling it",
        "storing": "it is waiting for the database",
    }[blocker.activity]


def _retrying(snapshot: SubscriberSnapshot) -> Health | None:
    if not (failing := [each for each in snapshot.blockers if _is_retrying(each)]):
        return None
    first = failing[0]
    when = f"is due in {duration(first.retry_in)}" if first.retry_in else "is under way"
    return Health(
        HealthStatus.BACKING_OFF,
        f"{_name(first)}{', among others,' if len(failing) > 1 else ''} has failed in "
        f"{first.handler}. Attempt {first.attempt} of {first.attempts} {when}. {first.error}",
        _ADVICE["retrying"],
    )


def _partly_unknown(snapshot: SubscriberSnapshot) -> Health | None:
    if not (snapshot.sample and (unknown := snapshot.sample.unknown)):
        return None
    others = f" and {counted(len(unknown) - 1, 'other')}" if len(unknown) > 1 else ""
    reason = f"The broker cannot answer for {unknown[0]}{others}, which the lag leaves out."
    return Health(HealthStatus.STALLED, reason, "Check that each partition has a leader.")


def _partly_paused(snapshot: SubscriberSnapshot) -> Health | None:
    if not (paused := sorted(filter(None, snapshot.controls.pauses))):
        return None
    others = f" and {counted(len(paused) - 1, 'other')} are" if len(paused) > 1 else " is"
    waiting = sum(p.lag for p in snapshot.partitions if p.partition in snapshot.controls.pauses)
    reason = f"{paused[0]}{others} paused, with {_events(waiting)} waiting."
    return Health(HealthStatus.PAUSED, reason)


def _rewound(snapshot: SubscriberSnapshot) -> Health | None:
    again = sum(
        min(entry.rewound_from, entry.end) - entry.level
        for entry in snapshot.partitions
        if entry.rewound_from is not None
    )
    if not again:
        return None
    reason = f"Its commit was moved back, and it has {_events(again)} left to handle again."
    advice = "If nobody did that, a topic may have been recreated."
    return Health(HealthStatus.REWOUND, reason, advice)


def _falling_behind(snapshot: SubscriberSnapshot) -> Health | None:
    trend = snapshot.sample.trend if snapshot.sample else []
    if len(trend) < 4 or (seconds := trend[-1].at - trend[0].at) < _RISING_OVER:
        return None
    lags = [point.lag for point in trend]
    earlier, later = lags[: len(lags) // 2], lags[len(lags) // 2 :]
    if min(later) <= max(earlier) or lags[-1] <= later[0] or lags[-1] - lags[0] <= snapshot.jitter:
        return None
    return Health(
        HealthStatus.FALLING_BEHIND,
        f"The lag has grown from {lags[0]:,} to {lags[-1]:,} in {duration(seconds)}: events "
        f"arrive at {per_second(snapshot.arrival_rate or 0)} and are handled at "
        f"{per_second(snapshot.rate or 0)}.",
        "Raise its concurrency, add processes, or speed up the slowest handler.",
    )


def _parked(snapshot: SubscriberSnapshot) -> Health | None:
    letters = snapshot.stored
    if letters.failed:
        held = f", with {letters.held:,} more held behind" if letters.held else ""
        return Health(
            HealthStatus.DEAD_LETTERS,
            f"{_events(letters.failed)} failed for good{held}. The lag does not count "
            f"{'them' if letters.failed + letters.held > 1 else 'it'}.",
            "Mend the cause, then replay; or discard.",
        )
    if letters.draining:
        reason = f"It is working off {_events(letters.draining)} from the database"
        return Health(HealthStatus.DRAINING, f"{reason}, which the lag does not count.")
    return None


def _healthy(snapshot: SubscriberSnapshot) -> Health:
    if missing := snapshot.missing_topics:
        advice = "Check its name, or create it with manage.py eventbus topics apply."
        if broker_for(snapshot.config.connection).capabilities.creates_topics:
            advice = "It appears when it is first published to or consumed."
        return Health(HealthStatus.UNKNOWN, f'The topic "{missing[0]}" does not exist.', advice)
    if not snapshot.reports:
        return Health(HealthStatus.OK, "Nothing is waiting, though no consumer is running.")
    if not snapshot.lag:
        return Health(HealthStatus.OK, "Everything is handled and committed.")
    if snapshot.catch_up:
        return Health(HealthStatus.OK, f"Catching up, in about {duration(snapshot.catch_up)}.")
    if snapshot.blockers and snapshot.blockers[0].activity != "queued":
        slow = snapshot.blockers[0]
        return Health(HealthStatus.OK, f"{_name(slow)} is taking a while: {_activity(slow)}.")
    if not snapshot.rate:
        reason = "Events are waiting, but not for long enough to show a trend."
        return Health(HealthStatus.OK, reason)
    return Health(HealthStatus.OK, "Keeping up with what arrives.")


def _is_retrying(blocker: Blocker) -> bool:
    """A retry that has been running for long counts as a stall instead."""
    return bool(blocker.error) and blocker.running_for < _STALLED_AFTER


def _stalled_for(snapshot: SubscriberSnapshot, entry: PartitionLag) -> float:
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


def _events(count: int | None) -> str:
    return counted(count or 0, "event")


_RULES: list[Callable[[SubscriberSnapshot], Health | None]] = [
    _unknown,
    _paused,
    _stopped,
    _waiting,
    _outage,
    _stalled,
    _partly_unknown,
    _retrying,
    _partly_paused,
    _rewound,
    _falling_behind,
    _parked,
]
