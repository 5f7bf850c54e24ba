"""How far each subscriber is behind, as the broker sees it."""

from typing import Any

from eventbus.brokers import broker_for
from eventbus.runtime.plan import plans


def lag_rows(timeout: float) -> list[dict[str, Any]]:
    return [
        {
            "subscriber": plan.name,
            "topic": each.partition.topic,
            "partition": each.partition.number,
            "committed": each.committed,
            "end": each.span.end,
            "lag": each.lag,
            "status": "behind" if each.lag else "ok",
        }
        for plan in plans()
        for each in broker_for(plan.connection)
        .admin()
        .positions({plan.group: list(plan.topics)}, timeout)
    ]
