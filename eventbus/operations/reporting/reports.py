"""What only a running consumer knows. The monitor saves it every few seconds, for the console."""

import uuid
from collections.abc import Iterable, Mapping
from datetime import timedelta
from enum import StrEnum
from typing import Literal

import msgspec
from django.db.models import Case, Value, When
from django.db.models.functions import Now

from eventbus.core.records import Partition
from eventbus.database.inserts import upsert
from eventbus.database.waits import short_transaction, short_update
from eventbus.models import Presence
from eventbus.models.console import decode, group_id

REPORT_EVERY = 3.0
LIFETIME = timedelta(seconds=15)

Activity = Literal["running", "retrying", "queued", "elsewhere", "storing"]
"""Version 0.1 drops a report with any other value, so newer causes go in `waits_for`."""


class WaitCause(StrEnum):
    """Why an event that has been fetched is not being handled, if not for want of a worker."""

    RETRY = "retry"
    OUTAGE = "outage"
    DEFER = "defer"
    RATE = "rate"
    BATCH = "batch"
    DEBOUNCE = "debounce"


class Blocker(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An unfinished event that delays others. Durations are in seconds, as of the report."""

    topic: str
    partition: int
    offset: int
    activity: Activity
    age: float
    pins_commit: bool
    """It is its partition's oldest unfinished record, so the commit cannot pass it."""
    aggregate_id: str | None = None
    event_type: str = ""
    handler: str = ""
    attempt: int = 1
    attempts: int = 1
    running_for: float = 0.0
    retry_in: float | None = None
    error: str = ""
    task_id: str | None = None
    behind: int = 0
    """How many later deliveries of its aggregate wait in memory."""
    waits_for: str = ""
    """A `WaitCause`, or one that only a later version knows. `retry_in` is when it ends."""
    tenant: str | None = None

    def aged_by(self, seconds: float) -> "Blocker":
        return msgspec.structs.replace(
            self,
            age=self.age + seconds,
            running_for=self.running_for + seconds if self.running_for else 0.0,
            retry_in=None if self.retry_in is None else max(0.0, self.retry_in - seconds),
        )


class PartitionReport(msgspec.Struct, frozen=True, array_like=True):
    """A partition that the process owns. It is stored as an array, so keep the fields' order."""

    topic: str
    number: int
    level: int
    pending: int
    finished: int
    """The commit `level`, plus the number of records that are finished above it."""
    oldest_written_at: float | None
    active_for: float
    """Seconds since it was assigned or resumed."""
    pinned_for: float
    """Seconds for which the same record has been the oldest unfinished one."""
    paused: bool
    full: bool
    waits_for: str = ""
    """The `WaitCause` of the oldest unfinished record."""
    waited_ago: float | None = None
    """Seconds since the oldest unfinished record last had one."""

    @property
    def partition(self) -> Partition:
        return Partition(self.topic, self.number)


class HandlerStats(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Rates are per second, over the last half minute; counts are since the process started."""

    name: str
    rate: float
    error_rate: float
    busy: float
    """Seconds spent in the handler, per second."""
    running: int
    succeeded: int
    failed: int
    outage: str | None = None
    """While it fails for every aggregate, its last error."""
    ready: int = 0
    """Aggregates that wait for a worker, or for its rate."""
    deferred: int = 0
    """Aggregates whose next event it has deferred."""
    tenants_in_outage: int = 0
    tenant_outages: dict[str, str] = {}
    """A few of those tenants, each with its last error."""


class ProcessReport(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    group: str
    process: str
    at: float
    uptime: float
    partitions: list[PartitionReport] = msgspec.field(default_factory=list, name="holdings")
    blockers: list[Blocker] = []
    handlers: list[HandlerStats] = []
    busiest: dict[str, int] = {}
    """Unfinished deliveries by aggregate id."""
    troubles: list[str] = []
    """What it is waiting for. Each completes a sentence that starts "The process"."""
    unknown_types: list[tuple[str, str, int]] = []
    """The topic, type and count of events passed over because no class declares their type."""
    pauses_changed_at: float | None = None
    """The Unix time at which one of its partitions was last paused or resumed."""
    deferred: list[Blocker] = []
    """The events that have been deferred for longest. `age` is for how long."""
    tenants: dict[str, int] = {}
    """The most unfinished deliveries in memory, by tenant. "" stands for no tenant."""
    does_repairs: bool = False
    """False for a release that knows no edit, rerun or rebuild."""


def save(reports: Mapping[uuid.UUID, ProcessReport], database: str) -> None:
    if not reports:
        return
    rows = [
        Presence(
            id=key,
            group_id=group_id(report.group),
            expires_at=Now() + LIFETIME,
            document=msgspec.json.encode(report),
        )
        for key, report in reports.items()
    ]
    # The rows nearly always exist, and an update takes fewer statements.
    documents = Case(*(When(id=row.id, then=Value(row.document)) for row in rows))
    with short_update(Presence.objects.using(database).filter(id__in=list(reports))) as existing:
        updated = existing.update(document=documents, expires_at=Now() + LIFETIME)
    if updated < len(rows):
        with short_transaction(database):
            upsert(Presence, rows, database)


def delete(keys: Iterable[uuid.UUID], database: str) -> None:
    Presence.objects.using(database).filter(pk__in=list(keys)).delete()


def prune(database: str) -> None:
    Presence.objects.using(database).filter(expires_at__lt=Now()).delete()


def live(groups: Iterable[str], database: str) -> dict[str, list[ProcessReport]]:
    """Returns each group's unexpired reports, oldest first, so that a partition's owner is last."""
    found: dict[str, list[ProcessReport]] = {group: [] for group in groups}
    rows = Presence.objects.using(database).filter(
        group_id__in=map(group_id, found), expires_at__gt=Now()
    )
    for document in rows.order_by("expires_at").values_list("document", flat=True):
        if report := decode(document, ProcessReport):
            found[report.group].append(report)
    return found
