"""Taking a partition over in the database, and letting it go."""

import uuid
from collections.abc import Collection, Iterable
from datetime import timedelta

from django.db import transaction
from django.db.models import F, QuerySet
from django.db.models.functions import Now

from eventbus.core.records import Partition
from eventbus.core.work import Delivery, LaneKey
from eventbus.models import Handover, Ownership, Suspect
from eventbus.store import identity

HANDOVER_LEASE = timedelta(seconds=10)
_DEATHS_BEFORE_PROBATION = 2


class Superseded(Exception):
    """Another process has claimed the partition."""


class Claim:
    """One assignment's right to a partition's rows. Every method can safely be repeated."""

    def __init__(self, subscriber: str, group: str, partition: Partition, using: str) -> None:
        self.subscriber = subscriber
        self.group = group
        self.partition = partition
        self.using = using
        self.id = identity.partition_id(group, partition)
        self.token = uuid.uuid4()

    def take(self, level: int) -> bool:
        """Fences earlier owners. True if one of the partition's events may be killing them."""
        owners = Ownership.objects.using(self.using)
        with transaction.atomic(self.using):
            # Writing first takes SQLite's lock in the one way that waits for it.
            owners.bulk_create([Ownership(id=self.id, level=level)], ignore_conflicts=True)
            row = owners.select_for_update().get(id=self.id)
            if row.token is None:
                row.deaths = 0
            elif row.token != self.token:
                row.deaths = row.deaths + 1 if row.level == level else 1
            row.token, row.level = self.token, level
            row.save(using=self.using)
        return row.deaths >= _DEATHS_BEFORE_PROBATION or self._suspects.exists()

    def verify(self) -> None:
        """Inside a transaction, it keeps others from claiming until that ends."""
        if not self._mine.update(token=self.token):
            raise Superseded

    def release(self, running: Iterable[LaneKey]) -> dict[LaneKey, int]:
        """Marks a clean exit. Returns the lease of each lane that is handed over."""
        handovers = Handover.objects.using(self.using)
        with transaction.atomic(self.using):
            if self._mine.update(token=None):
                self._suspects.delete()
            return {
                lane: handovers.create(
                    partition_id=self.id,
                    lane=identity.lane_text(lane),
                    expires_at=Now() + HANDOVER_LEASE,
                ).pk
                for lane in running
            }

    def busy_lanes(self) -> set[LaneKey]:
        """Those that an earlier owner is still running."""
        handovers = Handover.objects.using(self.using).filter(partition_id=self.id)
        handovers.filter(expires_at__lte=Now()).delete()
        return set(map(identity.lane_from, handovers.values_list("lane", flat=True)))

    def accuse(self, delivery: Delivery) -> int:
        """Counts a death in advance, for `acquit` to take back. Returns the count before it."""
        key = identity.delivery_id(self.id, delivery)
        suspect = self._suspects.filter(identity=key)
        with transaction.atomic(self.using):
            if suspect.update(deaths=F("deaths") + 1):
                return suspect.get().deaths - 1
            suspect.create(identity=key, partition_id=self.id, deaths=1)
        return 0

    def acquit(self, delivery: Delivery) -> None:
        self._suspects.filter(identity=identity.delivery_id(self.id, delivery)).delete()

    @property
    def _mine(self) -> QuerySet[Ownership]:
        return Ownership.objects.using(self.using).filter(id=self.id, token=self.token)

    @property
    def _suspects(self) -> QuerySet[Suspect]:
        return Suspect.objects.using(self.using).filter(partition_id=self.id)


def renew_leases(leases: Collection[int], using: str) -> None:
    Handover.objects.using(using).filter(pk__in=leases).update(expires_at=Now() + HANDOVER_LEASE)


def end_leases(leases: Collection[int], using: str) -> None:
    Handover.objects.using(using).filter(pk__in=leases).delete()
