"""Stands in for the tenants' own servers. It only logs."""

import logging

from django.utils import timezone

logger = logging.getLogger(__name__)

_CLOSED_SECONDS = 20


def closed_for(tenant: str | None) -> int:
    """Seconds until it takes calls again. bijou's is closed at the start of every fifth minute."""
    now = timezone.now()
    if tenant != "bijou" or now.minute % 5:
        return 0
    return max(0, _CLOSED_SECONDS - now.second)


def post(tenant: str | None, event_type: str, order_id: str, *, idempotency_key: str) -> None:
    logger.info("Told %s of %s for %s (%s).", tenant, event_type, order_id, idempotency_key)
