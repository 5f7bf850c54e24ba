"""Defines every metric. A test holds docs/reference/metrics.md and docs/alerts.yml to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple


class MetricSample(NamedTuple):
    name: str
    labels: tuple[str, ...]
    value: float


@dataclass(frozen=True)
class Metric:
    name: str
    labels: tuple[str, ...]
    help: str
    combine: Callable[[Iterable[float]], float]
    """Merges the values of several child processes into one."""

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")

    def sample(self, value: float, *labels: object) -> MetricSample:
        return MetricSample(self.name, tuple(map(str, labels)), float(value))


CATALOGUE: dict[str, Metric] = {}


def _metric(
    name: str, labels: tuple[str, ...], help: str, combine: Callable[[Iterable[float]], float] = sum
) -> Metric:
    metric = Metric(f"eventbus_{name}", labels, help, combine)
    CATALOGUE[metric.name] = metric
    return metric


_SUBSCRIBER = ("subscriber",)
_HANDLER = ("subscriber", "handler")
_PARTITION = ("subscriber", "topic", "partition")
_OUTBOX = ("connection", "database")

# Handlers
SUCCEEDED = _metric("deliveries_succeeded_total", _HANDLER, "Events that the handler finished.")
FAILED = _metric("attempts_failed_total", _HANDLER, "Calls that failed, retried or not.")
DEAD_LETTERED = _metric("dead_lettered_total", _HANDLER, "Deliveries that failed for good.")
SECONDS = _metric("handler_seconds_total", _HANDLER, "Time spent in calls that have ended.")
OPEN_RUNS = _metric("handler_open_runs", _HANDLER, "Runs given to a worker and not yet over.")
WAITING = _metric("handler_waiting_lanes", _HANDLER, "Aggregates that wait for a free worker.")
OUTAGE = _metric("handler_outage", _HANDLER, "1 while it fails for every aggregate.", max)
TENANT_OUTAGES = _metric(
    "handler_tenants_in_outage", _HANDLER, "Tenants for which it keeps failing.", max
)
DEFERRED = _metric(
    "handler_deferred_lanes", _HANDLER, "Aggregates whose next event it has deferred."
)

# Subscribers
LOOP_UP = _metric("loop_up", _SUBSCRIBER, "1 if the subscriber's loop answered in time.", min)
OWNED = _metric("partitions_owned", _SUBSCRIBER, "Partitions assigned here.")
WAITS = _metric(
    "waits", _SUBSCRIBER, "Things that it waits for: a lock, a server, a proof of ownership."
)
PASSED_OVER = _metric("events_passed_over_total", _SUBSCRIBER, "Events that no handler wanted.")
STALE = _metric(
    "stale_outcomes_total", _SUBSCRIBER, "Deliveries that ended after their partition had left."
)
DUPLICATES = _metric(
    "ack_duplicates_total", _SUBSCRIBER, "Records fetched again that were already finished."
)
SKIPPED = _metric(
    "ack_skipped_offsets_total", _SUBSCRIBER, "Offsets with no record: compacted, or markers."
)
NACKS = _metric("ack_nacks_total", _SUBSCRIBER, "Deliveries handed over to the database.")
BAD_ACKS = _metric("ack_bad_total", _SUBSCRIBER, "Acks of offsets that were not open: a bug.")
RESETS = _metric("ack_resets_total", _SUBSCRIBER, "Times that a partition's log went backwards.")

# Owned partitions
PENDING = _metric("pending_records", _PARTITION, "Records taken in and not finished.")
PENDING_BYTES = _metric("pending_bytes", _PARTITION, "Their size.")
OLDEST_PENDING = _metric(
    "oldest_pending_age_seconds", _PARTITION, "Age of the record that blocks the commit, or 0.", max
)
STUCK = _metric("stuck_lanes", _PARTITION, "Aggregates that are failing, hung or being replayed.")
FULL = _metric("partition_full", _PARTITION, "1 while it is at its bound of pending records.", max)
SUSPENDED = _metric("partition_paused", _PARTITION, "1 while an operator has paused it.", max)
HELD_BACK = _metric(
    "partition_waiting_by_choice",
    _PARTITION,
    "1 while its oldest event waits for a Defer, a debounce, a batch or a rate.",
    max,
)

# From the broker and the database, and so the same in every replica
BROKER_UP = _metric("broker_up", ("connection",), "1 if the broker answered in time.")
LAG = _metric("lag_records", _PARTITION, "Offsets from the commit to the end.")
COMMITTED = _metric("committed_offset", _PARTITION, "The group's commit, once it has one.")
END = _metric("end_offset", _PARTITION, "The offset of the next record to be written.")
DATABASE_UP = _metric("database_up", ("connection",), "1 if the database answered in time.")
DEAD_LETTERS = _metric("dead_letters", _SUBSCRIBER, "Failed deliveries that wait for a person.")
HELD = _metric("held_deliveries", _SUBSCRIBER, "Deliveries that wait in the database.")
STATUS = _metric(
    "subscriber_status", ("subscriber", "status"), "1 for the console's verdict, 0 for the others."
)
OLDEST = _metric(
    "oldest_waiting_age_seconds",
    _SUBSCRIBER,
    "Age of its oldest event in the outbox, the broker or the database, or 0.",
)
SCHEDULER_STATUS = _metric(
    "scheduler_status", ("connection", "status"), "1 for the console's verdict, 0 for the others."
)
OVERDUE = _metric("schedules_overdue", ("connection",), "Schedules that should have fired by now.")
OUTBOX_ROWS = _metric("outbox_rows", _OUTBOX, "Events not yet sent.")
OUTBOX_FAILED = _metric("outbox_failed_rows", _OUTBOX, "Those that the broker has not taken.")
OUTBOX_AGE = _metric("outbox_oldest_age_seconds", _OUTBOX, "Age of the oldest one, or 0.")
RELAY_UP = _metric("outbox_relay_up", _OUTBOX, "1 if a relay, anywhere, holds the lease.")

# With --processes or --reload
PROCESSES_UP = _metric("processes_up", (), "Child processes that are running.")
RESTARTS = _metric("process_restarts_total", (), "Times that a dead child was replaced.")
