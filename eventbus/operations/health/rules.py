"""Judges a subscriber's health by how its commits and its lag move, never by their size."""

from collections import Counter
from collections.abc import Callable

from eventbus.brokers import broker_for
from eventbus.core.records import Partition
from eventbus.operations.health import stalls
from eventbus.operations.health.outbox import outbox_health
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.operations.health.tenants import tenant_outage
from eventbus.operations.reporting.lag_samples import PartitionLag
from eventbus.operations.reporting.reports import WaitCause
from eventbus.text import counted, duration, per_second

_STALE_AFTER = 15.0
_MOST_UNKNOWN_TYPES = 5
_RISING_OVER = 25.0


def health_of(snapshot: SubscriberSnapshot) -> Health:
    """Returns the result of the first of `_RULES` that applies, unless the outbox's is worse."""
    own = next(filter(None, (rule(snapshot) for rule in _RULES)), None) or _healthy(snapshot)
    outbox = outbox_health(snapshot.outboxes)
    is_decided = _unknown(snapshot) or _paused(snapshot)
    return outbox if outbox and not is_decided and outbox.status.rank < own.status.rank else own


def other_findings(snapshot: SubscriberSnapshot, shown: Health) -> list[Health]:
    """What else is wrong beside the verdict `shown`, and would still be if that were mended."""
    if snapshot.database_error:
        return []
    found = [rule(snapshot) for rule in _INDEPENDENT_RULES]
    found.append(outbox_health(snapshot.outboxes))
    return [each for each in found if each and each != shown]


def catches_up_in(snapshot: SubscriberSnapshot, health: Health) -> float | None:
    """The estimate of `snapshot.catch_up`, unless the verdict says that it will not hold."""
    will_hold = health.status is HealthStatus.DEAD_LETTERS or (
        health.status.rank >= HealthStatus.REWOUND.rank
    )
    return snapshot.catch_up if will_hold else None


def partition_statuses(
    snapshot: SubscriberSnapshot, overall: HealthStatus
) -> dict[Partition, HealthStatus]:
    """A partition with no problem of its own gets the status of the whole subscriber."""
    retrying = {Partition(b.topic, b.partition) for b in snapshot.blockers if stalls.is_retrying(b)}
    parked = _failed(snapshot) or _draining(snapshot)
    otherwise = parked.status if parked else HealthStatus.OK
    outage = _outage(snapshot) is not None
    of_topic = {}
    for topic in {entry.topic for entry in snapshot.partitions}:
        unsent = outbox_health([each.only([topic]) for each in snapshot.outboxes])
        of_topic[topic] = unsent.status if unsent else HealthStatus.OK

    def status_of(entry: PartitionLag) -> HealthStatus:
        if snapshot.controls.pause_of(entry.partition):
            return HealthStatus.PAUSED
        if overall is HealthStatus.UNKNOWN:
            return overall
        return min(own_status(entry), of_topic[entry.topic], key=lambda status: status.rank)

    def own_status(entry: PartitionLag) -> HealthStatus:
        reported = snapshot.owned.get(entry.partition)
        cause = reported.waits_for if reported and entry.lag else ""
        is_failing = entry.partition in retrying or cause in (WaitCause.RETRY, WaitCause.OUTAGE)
        if is_failing or (outage and entry.lag):
            return HealthStatus.BACKING_OFF
        if not snapshot.reports and (entry.lag or snapshot.unsent(entry.topic)):
            return HealthStatus.STOPPED
        if not entry.lag:
            return otherwise
        if stalls.stalled_for(snapshot, entry):
            return HealthStatus.STALLED
        if entry.rewound_from is not None:
            return HealthStatus.REWOUND
        if overall is HealthStatus.FALLING_BEHIND:
            return overall
        return HealthStatus.DEFERRED if cause == WaitCause.DEFER else otherwise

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
    # Without the broker's answer, there is no telling how many events wait now.
    waiting = "" if snapshot.broker_error else f", with {_events(snapshot.waiting)} waiting now"
    reason = f"Paused by {pause.asked_by} {ago} ago{waiting}."
    advice = "It stays paused, through restarts, until it is resumed."
    return Health(HealthStatus.PAUSED, reason, advice)


def _stopped(snapshot: SubscriberSnapshot) -> Health | None:
    if snapshot.reports or not snapshot.waiting:
        return None
    advice = f"Start one with manage.py consume {snapshot.config.name}."
    if not snapshot.config.handlers:
        advice = "Start the process that calls subscribe()."
    reason = f"No consumer is running, with {_events(snapshot.waiting)} waiting."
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
    for handler in snapshot.handlers:
        if handler.outage is not None:
            return Health(
                HealthStatus.BACKING_OFF,
                f"{handler.name} fails for every aggregate. {handler.outage}".strip(),
                "Something that it depends on is probably down. It is probing, spends no "
                "attempts meanwhile, and will go on by itself.",
            )
    return None


def _partly_unknown(snapshot: SubscriberSnapshot) -> Health | None:
    if not (snapshot.sample and (unknown := snapshot.sample.unknown)):
        return None
    others = f" and {counted(len(unknown) - 1, 'other')}" if len(unknown) > 1 else ""
    reason = f"The broker cannot answer for {unknown[0]}{others}, which the lag leaves out."
    return Health(HealthStatus.STALLED, reason, "Check that each partition has a leader.")


def _partly_paused(snapshot: SubscriberSnapshot) -> Health | None:
    pauses = snapshot.controls.pauses
    if None in pauses or not (paused := sorted(filter(None, pauses))):
        return None
    others = f" and {counted(len(paused) - 1, 'other')} are" if len(paused) > 1 else " is"
    lag = sum(entry.lag for entry in snapshot.partitions if entry.partition in pauses)
    waiting = "" if snapshot.broker_error else f", with {_events(lag)} waiting"
    return Health(HealthStatus.PAUSED, f"{paused[0]}{others} paused{waiting}.")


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
    trend = snapshot.trend
    if len(trend) < 4 or (seconds := trend[-1].at - trend[0].at) < _RISING_OVER:
        return None
    lags = [point.lag for point in trend]
    earlier, later = lags[: len(lags) // 2], lags[len(lags) // 2 :]
    if min(later) <= max(earlier) or lags[-1] <= later[0] or lags[-1] - lags[0] <= snapshot.jitter:
        return None
    is_past_its_peak = lags[-1] < max(lags) - snapshot.jitter
    # Behind one unfinished event the lag grows, although all the others are being handled.
    unhandled = (trend[-1].arrived - trend[0].arrived) - (trend[-1].handled - trend[0].handled)
    if is_past_its_peak or unhandled <= snapshot.jitter or _waits_by_choice(snapshot):
        return None
    advice = "Raise its concurrency, add processes, or speed up the slowest handler."
    if limited := [each.name for each in snapshot.config.handlers if each.policy.rate]:
        advice = f"Check first whether the rate= of {limited[0]} allows for what arrives."
    what = "backlog, with what has moved to the database," if lags[-1] != snapshot.lag else "lag"
    return Health(
        HealthStatus.FALLING_BEHIND,
        f"The {what} has grown from {lags[0]:,} to {lags[-1]:,} in {duration(seconds)}: events "
        f"arrive at {per_second(snapshot.arrival_rate or 0)} and are handled at "
        f"{per_second(snapshot.rate or 0)}.",
        advice,
    )


def _waits_by_choice(snapshot: SubscriberSnapshot) -> bool:
    """Whether the handlers have asked for the backlog, so that more workers would not cut it."""
    if snapshot.deferred_count and not any(handler.ready for handler in snapshot.handlers):
        return True
    causes = {each.waits_for for each in snapshot.owned.values() if each.pending}
    return bool(causes) and causes <= {WaitCause.DEBOUNCE, WaitCause.BATCH}


def _failed(snapshot: SubscriberSnapshot) -> Health | None:
    letters = snapshot.stored
    if not letters.failed:
        return None
    held = f", with {letters.held:,} more held behind" if letters.held else ""
    return Health(
        HealthStatus.DEAD_LETTERS,
        f"{_events(letters.failed)} failed for good{held}. The lag does not count "
        f"{'them' if letters.failed + letters.held > 1 else 'it'}.",
        "Mend the cause, then replay; or discard.",
    )


def _draining(snapshot: SubscriberSnapshot) -> Health | None:
    if not snapshot.stored.draining:
        return None
    reason = f"It is working off {_events(snapshot.stored.draining)} from the database"
    return Health(HealthStatus.DRAINING, f"{reason}, which the lag does not count.")


def _healthy(snapshot: SubscriberSnapshot) -> Health:
    if missing := snapshot.missing_topics:
        advice = "Check its name, or declare it in TOPICS and run manage.py eventbus topics apply."
        if broker_for(snapshot.config.connection).capabilities.creates_topics:
            advice = "It appears when it is first published to or consumed."
        return Health(HealthStatus.UNKNOWN, f'The topic "{missing[0]}" does not exist.', advice)
    if not snapshot.reports:
        return Health(HealthStatus.OK, "Nothing is waiting, though no consumer is running.")
    return Health(HealthStatus.OK, _progress(snapshot))


def _progress(snapshot: SubscriberSnapshot) -> str:
    if not snapshot.waiting:
        return "Everything is handled and committed."
    if not snapshot.lag:
        return "Keeping up with what arrives."
    if snapshot.catch_up:
        return f"Catching up, in about {duration(snapshot.catch_up)}."
    slow = next(iter(snapshot.blockers), None)
    if slow and (slow.activity != "queued" or stalls.wait_of(slow)):
        return f"{stalls.blocker_name(slow)} is taking a while: {stalls.activity_of(slow)}."
    if snapshot.rate is None:
        return f"Catching up on {_events(snapshot.lag)}. It is too early to tell how fast."
    if not snapshot.rate:
        return "Events are waiting, but not for long enough to show a trend."
    if (snapshot.oldest or 0) > _RISING_OVER:
        return f"Handling events, but not yet gaining on the {snapshot.lag:,} that wait."
    return "Keeping up with what arrives."


def _events(count: int | None) -> str:
    return counted(count or 0, "event")


_RULES: list[Callable[[SubscriberSnapshot], Health | None]] = [
    _unknown,
    _paused,
    _stopped,
    _waiting,
    _outage,
    stalls.stalled,
    _partly_unknown,
    tenant_outage,
    stalls.retrying,
    _partly_paused,
    _rewound,
    _falling_behind,
    _failed,
    stalls.deferred,
    _draining,
]
_INDEPENDENT_RULES = [_paused, _partly_paused, _stopped, tenant_outage, _failed, stalls.deferred]
