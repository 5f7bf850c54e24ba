"""Claims partitions in the database, so that an earlier owner can no longer write their rows.

`take` and `release` are for the claims of one subscriber. Each can safely be repeated, and needs
no more queries for many partitions than for one.
"""

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property

from django.db import IntegrityError, OperationalError, connections
from django.db.models import F, QuerySet

from eventbus.core.records import Partition
from eventbus.core.work import Delivery, LaneKey
from eventbus.database.inserts import insert, upsert
from eventbus.database.waits import is_lock_timeout, short_transaction
from eventbus.models import Ownership, Suspect
from eventbus.store import identity

_DEATHS_BEFORE_ISOLATION = 2


class Superseded(Exception):
    """Another process has claimed the partition."""


class Claim:
    """One assignment's right to a partition's rows. Its ids may cost a query the first time."""

    def __init__(self, subscriber: str, group: str, partition: Partition, using: str) -> None:
        self.subscriber = subscriber
        self.group = group
        self.partition = partition
        self.using = using
        self.token = uuid.uuid4()
        self._digest = identity.partition_id(group, partition)

    @cached_property
    def id(self) -> uuid.UUID:
        return identity.storable(self._digest, self.using)

    def lane_id(self, lane: LaneKey) -> uuid.UUID:
        return identity.storable(identity.lane_id(self._digest, lane), self.using)

    def delivery_id(self, delivery: Delivery) -> uuid.UUID:
        return identity.storable(identity.delivery_id(self._digest, delivery), self.using)

    def verify(self) -> None:
        """Raises `Superseded`, or locks the claim until the open transaction ends."""
        mine = Ownership.objects.using(self.using).filter(id=self.id, token=self.token)
        if not mine.update(token=self.token):
            raise Superseded

    def record_start(self, delivery: Delivery) -> int:
        """Counts a death, in case `clear_start` is never reached. Returns the count before."""
        suspect = self._suspect(delivery)
        with short_transaction(self.using):
            if suspect.update(deaths=F("deaths") + 1):
                return suspect.get().deaths - 1
            suspect.create(identity=self.delivery_id(delivery), partition_id=self.id, deaths=1)
        return 0

    def clear_start(self, delivery: Delivery, keep: int = 0) -> None:
        """Sets the delivery's count of deaths back to `keep`."""
        with short_transaction(self.using):
            if keep:
                self._suspect(delivery).update(deaths=keep)
            else:
                self._suspect(delivery).delete()

    def _suspect(self, delivery: Delivery) -> QuerySet[Suspect]:
        return Suspect.objects.using(self.using).filter(identity=self.delivery_id(delivery))


def take(levels: Mapping[Claim, int]) -> dict[Claim, bool]:
    """Claims the partitions, given the offset at which each is committed.

    Returns, for each claim, whether one of its partition's events may have killed earlier owners.
    A claim whose row another process has locked is left out.
    """
    claims = {claim.id: claim for claim in levels}
    using = next(iter(levels)).using
    _add_missing({claim.id: level for claim, level in levels.items()}, using)
    with short_transaction(using):
        rows = list(_lock(list(claims), using))
        for row in rows:
            claim = claims[row.id]
            if row.token is None:
                row.deaths = 0
            elif row.token != claim.token:
                # The last owner did not exit cleanly. Only deaths at one offset add up.
                row.deaths = row.deaths + 1 if row.level == levels[claim] else 1
            row.token, row.level = claim.token, levels[claim]
        upsert(Ownership, rows, using)
        suspects = Suspect.objects.using(using).filter(partition_id__in=claims)
        suspected = set(suspects.values_list("partition_id", flat=True))
    return {
        claims[row.id]: row.deaths >= _DEATHS_BEFORE_ISOLATION or row.id in suspected
        for row in rows
    }


def release(claims: Sequence[Claim]) -> None:
    """Marks a clean exit. A row that is locked is being claimed by its next owner."""
    using, tokens = claims[0].using, {claim.token for claim in claims}
    with short_transaction(using):
        rows = _lock([claim.id for claim in claims], using)
        mine = [row.id for row in rows if row.token in tokens]
        Ownership.objects.using(using).filter(id__in=mine).update(token=None)
        Suspect.objects.using(using).filter(partition_id__in=mine).delete()


def _add_missing(levels: Mapping[uuid.UUID, int], using: str) -> None:
    """If another process is adding one of them, they are claimed at the next attempt."""
    try:
        with contextlib.suppress(IntegrityError), short_transaction(using):
            found = set(Ownership.objects.using(using).filter(id__in=levels).values_list("id"))
            rows = [Ownership(id=id, level=at) for id, at in levels.items() if (id,) not in found]
            insert(rows, using)
    except OperationalError as error:
        if not is_lock_timeout(error):
            raise


def _lock(ids: Sequence[uuid.UUID], using: str) -> QuerySet[Ownership]:
    """The rows that no other transaction has locked."""
    rows = Ownership.objects.using(using).filter(id__in=ids)
    if connections[using].vendor == "sqlite":
        # Writing first takes SQLite's lock in the one way that waits for it.
        rows.update(deaths=F("deaths"))
    can_skip = connections[using].features.has_select_for_update_skip_locked
    return rows.select_for_update(skip_locked=can_skip)
