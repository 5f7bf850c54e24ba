"""Which tenants have the most waiting, and whose circuit breakers are open."""

import contextlib
from collections import Counter
from typing import NamedTuple

from django.db import DatabaseError
from django.db.models import Count

from eventbus.models import DeadLetter
from eventbus.operations.health import dead_letters
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.text import counted

MOST_TENANTS = 10


class TenantBacklog(NamedTuple):
    tenant: str
    """Empty for the events that have none."""
    in_memory: int
    stored: int
    is_backing_off: bool

    @property
    def waiting(self) -> int:
        return self.in_memory + self.stored


def largest_tenants(snapshot: SubscriberSnapshot) -> list[TenantBacklog]:
    """By the deliveries that have been fetched. What is still on the broker has no known tenant.

    If the subscriber has rows in the database, it reads them all.
    """
    if not snapshot.config.connection.tenant_header:
        return []
    in_memory: Counter[str] = Counter()
    for report in snapshot.reports:
        in_memory.update(report.tenants)
    stored: Counter[str] = Counter()
    if snapshot.stored.held or snapshot.stored.draining:
        config = snapshot.config
        with contextlib.suppress(DatabaseError):
            rows = dead_letters.stored(config.connection.alias, subscriber=config.name)
            by_tenant = rows.exclude(state=DeadLetter.State.FAILED).values_list("tenant")
            counts = by_tenant.annotate(size=Count("*")).order_by("-size", "tenant")
            stored.update(dict(counts[: 10 * MOST_TENANTS]))
    failing = {tenant for handler in snapshot.handlers for tenant in handler.tenant_outages}
    return [
        TenantBacklog(tenant, in_memory[tenant], stored[tenant], tenant in failing)
        for tenant, _ in (in_memory + stored).most_common(MOST_TENANTS)
    ]


def tenant_outage(snapshot: SubscriberSnapshot) -> Health | None:
    failing = [handler for handler in snapshot.handlers if handler.tenant_outages]
    if not failing:
        return None
    name = failing[0].name
    tenant, error = next(iter(failing[0].tenant_outages.items()))
    # Each process has breakers of its own, and names only a few of them.
    own = [handler for handler in failing if handler.name == name]
    named = {each for handler in own for each in handler.tenant_outages}
    others = max(len(named), *(handler.tenants_in_outage for handler in own)) - 1
    whose = f'the tenant "{tenant}"' + (f" and {counted(others, 'other')}" if others else "")
    return Health(
        HealthStatus.BACKING_OFF,
        f"{name} keeps failing for {whose}. {error}".strip(),
        "Other tenants go on. It is probing, and spends no attempts meanwhile.",
    )
