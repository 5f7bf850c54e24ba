"""What reruns, rebuilds and restores share: the `Control` rows that ask a consumer for them."""

import time
from collections.abc import Iterable
from datetime import datetime

import msgspec
from django.db.models import QuerySet
from django.utils import timezone

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError
from eventbus.brokers.database.admin import DatabaseAdmin
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.history import TIMEOUT
from eventbus.core.records import Partition
from eventbus.declare.handlers import Handler
from eventbus.models import Control, Rebuild
from eventbus.models.console import group_id
from eventbus.operations import action_log
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.reporting import controls, reports
from eventbus.operations.reporting.repairs import RepairRequest


def new_request(
    group: str,
    kind: Control.Kind,
    partition: Partition,
    by: str,
    offset: int | None = None,
    request: RepairRequest | None = None,
) -> Control:
    return Control(
        group_id=group_id(group),
        kind=kind,
        topic=partition.topic,
        partition=partition.number,
        offset=offset,
        asked_by=by[:255],
        asked_at=time.time(),
        document=msgspec.json.encode(request or RepairRequest()),
    )


def waiting(config: SubscriberConfig, kind: Control.Kind) -> QuerySet[Control]:
    rows = Control.objects.using(config.connection.database)
    return rows.filter(group_id=group_id(config.group), kind=kind).order_by("pk")


def forget_rebuild(config: SubscriberConfig) -> None:
    """After this, no progress is shown."""
    Rebuild.objects.using(config.connection.database).filter(pk=group_id(config.group)).delete()


def drop_all(config: SubscriberConfig) -> int:
    """Deletes the waiting reruns and rebuilds. Returns how many requests there were."""
    forget_rebuild(config)
    kinds = Control.Kind.RERUN, Control.Kind.REBUILD
    return sum(waiting(config, kind).delete()[0] for kind in kinds)


def refuse_if_impossible(config: SubscriberConfig, handlers: Iterable[Handler]) -> None:
    """Raises `OperationRefused` for a saga, and `BrokerError` for a log that a cutover closed."""
    for handler in handlers:
        if handler.saga is not None:
            raise OperationRefused(
                f"{handler.name} is a saga, whose steps run once. To retry a step that failed, "
                "replay its dead letter."
            )
    if isinstance(admin := broker_for(config.connection).admin(), DatabaseAdmin):
        admin.require_usable(TIMEOUT)


def last_logged(config: SubscriberConfig, summary: str) -> int:
    """The newest such entry's id. If it changes after a preview, the action has been done since."""
    entries = action_log.entries(config.connection).filter(subscriber=config.name)
    return entries.filter(summary=summary[:255]).values_list("pk", flat=True).first() or 0


def older_consumers(config: SubscriberConfig) -> list[str]:
    """The live processes that cannot repair, as during a rolling deploy."""
    live = reports.live([config.group], config.connection.database)[config.group]
    return [report.process for report in live if not report.does_repairs]


def when_it_starts(config: SubscriberConfig) -> str:
    """The end of a sentence about a request that has just been stored."""
    database = config.connection.database
    if controls.load([config.group], database)[config.group].pause_of(None):
        return f"when {config.name} is resumed"
    if older := older_consumers(config):
        return f"once no consumer of an earlier release, such as {older[0]}, is in the way"
    if reports.live([config.group], database)[config.group]:
        return "within seconds"
    return f"when a consumer of {config.name} starts"


def compacted_topics(config: SubscriberConfig, topics: Iterable[str]) -> list[str]:
    """Those that may have lost earlier events of a key. It leaves out any that it may not see."""
    try:
        specs = broker_for(config.connection).admin().describe_topics(list(topics), TIMEOUT)
    except BrokerError:
        return []
    return [
        name for name, spec in specs.items() if "compact" in spec.config.get("cleanup.policy", "")
    ]


def shown_time(moment: datetime) -> str:
    if timezone.is_naive(moment):
        return f"{moment:%Y-%m-%d %H:%M:%S}"
    return f"{timezone.localtime(moment):%Y-%m-%d %H:%M:%S %Z}"
