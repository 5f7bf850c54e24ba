"""Topics as the settings declare them, and the creation of schedule topics."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from eventbus.brokers.base import (
    Admin,
    Broker,
    BrokerError,
    BrokerUnavailable,
    Capabilities,
    PartialAnswer,
    TopicSpec,
)
from eventbus.conf import Connection, Scheduling, Topic
from eventbus.declare.errors import ConfigurationError, suggest

logger = logging.getLogger("eventbus.relay")

SCHEDULE_PARTITIONS = 5
_SCHEDULE_CONFIG = {"cleanup.policy": "compact"}
# These only keep a replay short, and managed Kafka services refuse some of them.
_SCHEDULE_TUNING = {
    **_SCHEDULE_CONFIG,
    "min.cleanable.dirty.ratio": "0.1",
    "segment.ms": "3600000",
    "delete.retention.ms": "3600000",
    "segment.bytes": "52428800",
}
# The defaults of librdkafka's message.max.bytes and of a Kafka topic's max.message.bytes.
_PRODUCER_LIMIT = 1_000_000
_TOPIC_LIMIT = 1_048_588


@dataclass(frozen=True, kw_only=True)
class ScheduleTopic:
    """A schedule topic, the topic of its schedulers' states, and their group, with full names."""

    name: str
    states: str
    group: str
    tick: float
    partitions: int | None
    """None unless the settings give a count."""
    configured: bool
    """The settings mention it, so it is wanted even before anything is scheduled."""


def schedule_topics(connection: Connection) -> dict[str, ScheduleTopic]:
    """The schedule topics, by the name that `schedule(topic=)` takes. The default is first."""
    options = {f"{connection.service}.schedules": Scheduling(), **connection.schedules}
    return {
        name: ScheduleTopic(
            name=connection.prefixed(name),
            states=connection.prefixed(name + option.states_suffix),
            group=connection.prefixed(f"{name}.scheduler"),
            tick=option.tick,
            partitions=connection.topics.get(name, Topic()).partitions,
            configured=name in connection.schedules or name in connection.topics,
        )
        for name, option in options.items()
    }


def schedule_topic(connection: Connection, name: str | None) -> ScheduleTopic:
    known = schedule_topics(connection)
    if name is None:
        return next(iter(known.values()))
    if name not in known:
        raise ConfigurationError(
            "E020",
            f'"{name}" is not a schedule topic of EVENTBUS["{connection.alias}"]["SCHEDULES"].',
            suggest(str(name), known),
        )
    return known[name]


def schedule_specs(
    connection: Connection, topic: ScheduleTopic, *, compaction: bool
) -> list[TopicSpec]:
    """The specs of the schedule topic and of its states topic, with the user's declarations."""
    declared = _declarations(connection)
    own, states = declared.get(topic.name, Topic()), declared.get(topic.states, Topic())
    partitions = own.partitions or SCHEDULE_PARTITIONS
    if states.partitions not in (None, partitions):
        raise ConfigurationError(
            "E021",
            f'"{topic.states}" is declared with {states.partitions} partitions, but '
            f'"{topic.name}" has {partitions}.',
            'Leave out its "PARTITIONS": a states topic follows its schedule topic.',
        )
    needed = _SCHEDULE_CONFIG if compaction else {}
    return [
        _spec(topic.name, partitions, own.replication, {**needed, **own.config}),
        _spec(topic.states, partitions, states.replication or own.replication, states.config),
    ]


def schedule_tuning(spec: TopicSpec, capabilities: Capabilities) -> dict[str, str]:
    """What a new schedule or states topic gets besides its spec, if the broker allows it."""
    if not capabilities.compaction:
        return {}
    tuning = fitted(replace(spec, config=_SCHEDULE_TUNING), capabilities).config
    return {name: value for name, value in tuning.items() if name not in spec.config}


def event_specs(connection: Connection) -> list[TopicSpec]:
    """The declared topics that do not belong to the scheduler."""
    scheduling = {n for t in schedule_topics(connection).values() for n in (t.name, t.states)}
    specs = []
    for name, topic in connection.topics.items():
        if (full_name := connection.prefixed(name)) in scheduling:
            continue
        if topic.partitions is None:
            raise ConfigurationError(
                "E021",
                f'EVENTBUS["{connection.alias}"]["TOPICS"]["{name}"] lacks "PARTITIONS".',
                "Add it: only a schedule topic has a default.",
            )
        specs.append(_spec(full_name, topic.partitions, topic.replication, topic.config))
    return specs


def fitted(spec: TopicSpec, capabilities: Capabilities) -> TopicSpec:
    """The spec without what this broker lacks, so that one declaration serves every broker."""
    known = capabilities.topic_settings
    return replace(
        spec,
        partitions=min(spec.partitions, capabilities.max_partitions or spec.partitions),
        config={k: v for k, v in spec.config.items() if known is None or k in known},
    )


def size_limit(connection: Connection, topic: str) -> int:
    """The most bytes that both the producer and the topic accept in one record."""
    declared = _declarations(connection).get(topic)
    of_topic = declared.config.get("max.message.bytes", _TOPIC_LIMIT) if declared else _TOPIC_LIMIT
    return min(int(of_topic), int(connection.options.get("message.max.bytes", _PRODUCER_LIMIT)))


def _declarations(connection: Connection) -> dict[str, Topic]:
    return {connection.prefixed(name): topic for name, topic in connection.topics.items()}


def _spec(
    name: str, partitions: int, replication: int | None, config: Mapping[str, object]
) -> TopicSpec:
    texts = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in config.items()}
    return TopicSpec(name=name, partitions=partitions, replication=replication, config=texts)


def count_partitions(admin: Admin, topic: str, timeout: float) -> int:
    """0 if the topic does not exist. Partitions without a leader count too."""
    try:
        return len(admin.offset_ranges([topic], timeout))
    except PartialAnswer as partial:
        return len(partial.offset_ranges) + len(partial.missing)


def create_topic(admin: Admin, spec: TopicSpec, tuning: Mapping[str, str], timeout: float) -> None:
    """Creates the topic with as much of `tuning` as the broker allows."""
    offered = dict(tuning)
    while True:
        try:
            admin.create_topic(replace(spec, config={**offered, **spec.config}), timeout)
            break
        except BrokerError as error:
            if isinstance(error, BrokerUnavailable) or not offered:
                raise
            named = [name for name in offered if name in str(error)]
            for name in named or list(offered):
                del offered[name]
    if refused := [name for name in tuning if name not in offered]:
        logger.info('"%s" has the broker\'s own %s.', spec.name, ", ".join(refused))


def create_if_missing(broker: Broker, spec: TopicSpec, timeout: float) -> None:
    """Creates a schedule topic or a states topic. Raises `BrokerError`."""
    admin, spec = broker.admin(), fitted(spec, broker.capabilities)
    if count_partitions(admin, spec.name, timeout):
        return
    try:
        create_topic(admin, spec, schedule_tuning(spec, broker.capabilities), timeout)
    except BrokerError:
        # Another process may have created it first.
        if not count_partitions(admin, spec.name, timeout):
            raise
    else:
        logger.info('Created the topic "%s".', spec.name)


def compaction_danger(topic: TopicSpec) -> str | None:
    """The error to show if the schedule topic's cleanup policy can delete schedules."""
    policy = topic.config.get("cleanup.policy", "delete")
    if policy.strip() == "compact":
        return None
    return (
        f'The schedule topic "{topic.name}" has cleanup.policy={policy}, so retention will DELETE '
        "SCHEDULES THAT HAVE NOT FIRED. It must be compact alone: declare no other policy, and run "
        '"manage.py eventbus topics apply".'
    )
