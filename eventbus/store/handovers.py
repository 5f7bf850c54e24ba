"""Leases on lanes whose handlers are still running in a process that has lost their partition."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta
from weakref import WeakKeyDictionary

from django.db import connections
from django.db.models import BooleanField, ExpressionWrapper, Q
from django.db.models.functions import Now

from eventbus.core.work import LaneKey
from eventbus.database.inserts import insert
from eventbus.database.waits import short_transaction
from eventbus.models import Handover
from eventbus.store import identity
from eventbus.store.claims import Claim

LEASE = timedelta(seconds=10)
EXPIRY_GRACE = 3.0
"""Seconds for which a lease must be seen expired: its holder, too, may have lacked the database."""


def replace_leases(
    old: Collection[int], lanes: Sequence[tuple[Claim, LaneKey]], using: str
) -> list[int]:
    """Ends the `old` leases and leases `lanes`, in one step. Returns the new leases."""
    table = Handover.objects.using(using)
    rows = [
        Handover(partition_id=claim.id, lane=identity.lane_text(lane), expires_at=Now() + LEASE)
        for claim, lane in lanes
    ]
    with short_transaction(using):
        if connections[using].features.can_return_rows_from_bulk_insert:
            insert(rows, using)
        else:
            for row in rows:
                row.save(using=using)
        table.filter(pk__in=old).delete()
    return [row.pk for row in rows]


class LeaseReader:
    """Tells a partition's next owner which lanes it has to wait for."""

    def __init__(self) -> None:
        self._expired_since: WeakKeyDictionary[Claim, dict[int, float]] = WeakKeyDictionary()

    def leased_lanes(self, claims: Sequence[Claim], now: float) -> dict[Claim, set[LaneKey]]:
        using, by_id = claims[0].using, {claim.id: claim for claim in claims}
        table = Handover.objects.using(using)
        has_expired = ExpressionWrapper(Q(expires_at__lte=Now()), BooleanField())
        # If this fails, the grace begins again.
        before = {claim: self._expired_since.pop(claim, {}) for claim in claims}
        leased: dict[Claim, set[LaneKey]] = defaultdict(set)
        with short_transaction(using):
            leases = table.filter(partition_id__in=by_id).annotate(has_expired=has_expired)
            ended = []
            for lease in leases:
                claim = by_id[lease.partition_id]
                since = before[claim].get(lease.pk, now)
                if lease.has_expired and now >= since + EXPIRY_GRACE:
                    ended.append(lease.pk)
                    continue
                if lease.has_expired:
                    self._expired_since.setdefault(claim, {})[lease.pk] = since
                leased[claim].add(identity.lane_from(lease.lane))
            table.filter(pk__in=ended).delete()
        return leased
