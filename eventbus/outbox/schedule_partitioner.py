"""Which partition of a schedule topic a schedule id belongs to."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from eventbus.brokers import broker_for
from eventbus.brokers.base import (
    Admin,
    Broker,
    BrokerError,
    BrokerUnavailable,
    PartialAnswer,
    TopicSpec,
)
from eventbus.brokers.partitioning import partition_for
from eventbus.conf import Connection
from eventbus.outbox.topics import fitted, schedule_specs, schedule_topics, schedule_tuning

logger = logging.getLogger("eventbus.relay")

_TIMEOUT = 2.0
_TRUST_COUNT_FOR = 60.0
_TRUST_ERROR_FOR = 3.0


def count_partitions(admin: Admin, topic: str, timeout: float) -> int:
    """0 if the topic does not exist. Partitions without a leader count too."""
    try:
        return len(admin.spans([topic], timeout))
    except PartialAnswer as partial:
        return len(partial.spans) + len(partial.missing)


def create_topic(admin: Admin, spec: TopicSpec, tuning: Mapping[str, str], timeout: float) -> None:
    """Creates it with as much of `tuning` as the broker allows."""
    offered = dict(tuning)
    while True:
        try:
            admin.create_topic(replace(spec, config={**offered, **spec.config}), timeout)
        except BrokerError as error:
            if isinstance(error, BrokerUnavailable) or not offered:
                raise
            named = [name for name in offered if name in str(error)]
            for name in named or list(offered):
                del offered[name]
        else:
            break
    if refused := [name for name in tuning if name not in offered]:
        logger.info('"%s" has the broker\'s own %s.', spec.name, ", ".join(refused))


def create_if_missing(broker: Broker, spec: TopicSpec, timeout: float) -> None:
    """For a schedule topic or its companion."""
    admin, spec = broker.admin(), fitted(spec, broker.capabilities)
    if count_partitions(admin, spec.name, timeout):
        return
    try:
        create_topic(admin, spec, schedule_tuning(spec, broker.capabilities), timeout)
    except BrokerError:
        # Another process may have had the same idea.
        if not count_partitions(admin, spec.name, timeout):
            raise
    else:
        logger.info('Created the topic "%s".', spec.name)


class SchedulePartitioner:
    """Creates a schedule topic on first use, before the broker invents an uncompacted one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._counts: dict[str, tuple[int | BrokerError, float]] = {}

    def partition_of(self, topic: str, schedule_id: bytes) -> int:
        """Raises `BrokerError`."""
        count, trusted_until = self._counts.get(topic, (0, float("-inf")))
        if time.monotonic() >= trusted_until:
            try:
                count, trust = self._count(topic), _TRUST_COUNT_FOR
            except BrokerError as error:
                count, trust = error, _TRUST_ERROR_FOR
            self._counts[topic] = count, time.monotonic() + trust
        if isinstance(count, BrokerError):
            raise count.with_traceback(None)
        return partition_for(schedule_id, count)

    def _count(self, name: str) -> int:
        broker = broker_for(self._connection)
        if not broker.capabilities.manages_topics:
            # Its topics appear on first use, so there is nothing to count yet.
            return 1
        admin = broker.admin()
        if count := count_partitions(admin, name, _TIMEOUT):
            return count
        for topic in schedule_topics(self._connection).values():
            if topic.name == name:
                compaction = broker.capabilities.compaction
                spec, _ = schedule_specs(self._connection, topic, compaction=compaction)
                create_if_missing(broker, spec, _TIMEOUT)
        if count := count_partitions(admin, name, _TIMEOUT):
            return count
        raise BrokerUnavailable(f'The schedule topic "{name}" does not exist yet.')
