"""Whether a schedule topic is there to be served, and fit for it."""

import dataclasses
import logging

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable, TopicSpec
from eventbus.conf import Connection
from eventbus.outbox.schedule_partitioner import count_partitions, create_if_missing
from eventbus.outbox.topics import ScheduleTopic, schedule_specs

logger = logging.getLogger("eventbus.scheduler")

TIMEOUT = 3.0


def partition_count(connection: Connection, topic: ScheduleTopic) -> int:
    """0 until the first schedule. Raises `BrokerError`."""
    try:
        return count_partitions(broker_for(connection).admin(), topic.name, TIMEOUT)
    except BrokerError as error:
        if topic.configured or isinstance(error, BrokerUnavailable):
            raise
        # A project that schedules nothing has no reason to be allowed to see the topic.
        logger.debug("No scheduler runs: %s", error)
        return 0


def prepare(connection: Connection, topic: ScheduleTopic, partitions: int) -> None:
    """Creates the companion topic, and reports what endangers schedules. It never raises."""
    broker = broker_for(connection)
    compaction = broker.capabilities.compaction
    if not compaction:
        logger.warning(
            'This broker cannot compact "%s": a schedule lasts only as long as its record is '
            "kept, and every start replays all that are.",
            topic.name,
        )
    if not broker.capabilities.manages_topics:
        return
    try:
        found = broker.admin().describe_topics([topic.name], TIMEOUT).get(topic.name)
        if compaction and found and (danger := compaction_danger(found)):
            logger.error("%s", danger)
    except BrokerError as error:
        logger.warning('Could not check that "%s" is compacted: %s', topic.name, error)
    _, states = schedule_specs(connection, topic, compaction=compaction)
    try:
        create_if_missing(broker, dataclasses.replace(states, partitions=partitions), TIMEOUT)
    except BrokerError as error:
        logger.warning('Could not create "%s": %s', states.name, error)


def compaction_danger(topic: TopicSpec) -> str | None:
    policy = topic.config.get("cleanup.policy", "delete")
    if policy.strip() == "compact":
        return None
    return (
        f'The schedule topic "{topic.name}" has cleanup.policy={policy}, so retention will DELETE '
        "SCHEDULES THAT HAVE NOT FIRED. It must be compact alone: declare no other policy, and run "
        '"manage.py eventbus topics apply".'
    )
