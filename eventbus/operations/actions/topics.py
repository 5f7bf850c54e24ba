"""Compares the declared topics with the broker's, and applies the difference. It never deletes."""

import dataclasses
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation

from django.apps import apps

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError, BrokerUnavailable, Capabilities, TopicSpec
from eventbus.conf import Connection, aliases, get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.declare.events import dotted_name
from eventbus.declare.registry import declared_events
from eventbus.outbox.topics import (
    compaction_danger,
    count_partitions,
    create_topic,
    event_specs,
    fitted,
    schedule_specs,
    schedule_topics,
    schedule_tuning,
)
from eventbus.sagas.definition import declared_sagas
from eventbus.sagas.service import topic_spec

TIMEOUT = 15.0


@dataclass(kw_only=True)
class TopicPlan:
    wanted: TopicSpec
    found: TopicSpec | None
    holds_schedules: bool = False
    tuning: dict[str, str] = field(default_factory=dict)
    """Settings that it is created with if the broker allows them. They are never compared."""
    settings: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    """The settings that differ, each with the broker's value and the declared one."""
    obstacles: list[str] = field(default_factory=list)
    """Differences that `apply_plan` cannot remove."""
    ignored: list[str] = field(default_factory=list)
    """What is declared, but means nothing to this kind of broker."""
    danger: str | None = None
    """Why the topic's present settings could lose schedules."""

    @property
    def adds_partitions(self) -> bool:
        return self.found is not None and self.wanted.partitions > self.found.partitions

    @property
    def differs(self) -> bool:
        return bool(self.found is None or self.settings or self.obstacles or self.adds_partitions)


def plan_topics(connection: Connection) -> list[TopicPlan]:
    """Plans every declared topic, and each schedule topic that is configured or exists."""
    broker = broker_for(connection)
    capabilities, compaction = broker.capabilities, broker.capabilities.compaction
    events, scheduling = _event_specs(connection), list(schedule_topics(connection).values())
    names = [spec.name for spec in events] + [n for t in scheduling for n in (t.name, t.states)]
    found = broker.admin().describe_topics(names, TIMEOUT)

    declared = {spec.name for spec in event_specs(connection)}
    # A saga's topic that is not declared is right as it is, once it exists.
    events = [spec if spec.name in declared else found.get(spec.name, spec) for spec in events]
    plans = [_plan(spec, found, capabilities) for spec in events]
    for topic in scheduling:
        own = found.get(topic.name)
        if own is None and not topic.configured:
            continue
        specs = schedule_specs(connection, topic, compaction=compaction)
        if own is not None and topic.partitions is None:
            # The default count is for a new topic; one that somebody has made keeps theirs.
            specs = [dataclasses.replace(spec, partitions=own.partitions) for spec in specs]
        schedules, states = (_plan(spec, found, capabilities) for spec in specs)
        schedules.holds_schedules = True
        schedules.tuning, states.tuning = (schedule_tuning(spec, capabilities) for spec in specs)
        if compaction and (declared_wrongly := compaction_danger(specs[0])):
            schedules.obstacles.append(declared_wrongly)
        if compaction and own and not schedules.obstacles:
            schedules.danger = compaction_danger(own)
        plans += [schedules, states]
    return plans


def undeclared_missing_topics(connection: Connection) -> dict[str, list[str]]:
    """The topics that the code uses but that are neither declared nor there, with their users."""
    declared = {spec.name for spec in _event_specs(connection)}
    used = {name: by for name, by in topics_in_use(connection).items() if name not in declared}
    admin = broker_for(connection).admin()
    missing = {}
    for name in sorted(used):
        try:
            if not count_partitions(admin, name, TIMEOUT):
                missing[name] = used[name]
        except BrokerUnavailable:
            raise
        except BrokerError:
            # A topic that we may not see belongs to somebody else, and may well be there.
            continue
    return missing


def topics_in_use(connection: Connection) -> dict[str, list[str]]:
    """The topics of the connection's handlers and of the apps' events, with the names of those."""
    used: dict[str, list[str]] = {}
    handled = set()
    for config in subscriber_configs():
        handled |= {name for handler in config.handlers for name in handler.signatures}
        if config.connection.alias == connection.alias:
            for topic, handlers in config.topics.items():
                used.setdefault(topic, []).extend(handler.name for handler in handlers)
    for cls in declared_events():
        aggregate, name = cls.__wire__.aggregate, dotted_name(cls)
        if not aggregate or aggregate in handled or not apps.get_containing_app_config(name):
            continue
        # An event names no connection, so it counts for those that configure its aggregate.
        homes = [alias for alias in aliases() if aggregate in get_connection(alias).aggregates]
        if connection.alias in (homes or ["default"]):
            used.setdefault(connection.topic_of(aggregate), []).append(name)
    return used


def apply_plan(connection: Connection, plan: TopicPlan, *, add_partitions: bool) -> None:
    """Creates the topic, or changes the settings that differ. Raises `BrokerError`."""
    admin = broker_for(connection).admin()
    if plan.found is None:
        create_topic(admin, plan.wanted, plan.tuning, TIMEOUT)
        return
    growing = add_partitions and plan.adds_partitions
    if plan.settings or growing:
        change = dataclasses.replace(
            plan.wanted,
            partitions=plan.wanted.partitions if growing else plan.found.partitions,
            config={name: declared for name, (_, declared) in plan.settings.items()},
        )
        admin.alter_topic(change, TIMEOUT)


def _event_specs(connection: Connection) -> list[TopicSpec]:
    sagas = [topic_spec(saga) for saga in declared_sagas() if saga.connection is connection]
    return list({spec.name: spec for spec in [*event_specs(connection), *sagas]}.values())


def _plan(
    declared: TopicSpec, existing: dict[str, TopicSpec], capabilities: Capabilities
) -> TopicPlan:
    wanted, found = fitted(declared, capabilities), existing.get(declared.name)
    ignored = [name for name in declared.config if name not in wanted.config]
    if wanted.partitions < declared.partitions:
        ignored.insert(0, f"{declared.partitions} partitions")
    plan = TopicPlan(wanted=wanted, found=found, ignored=ignored)
    if found is None:
        return plan
    for name, value in wanted.config.items():
        if not _same(found.config.get(name), value):
            plan.settings[name] = (found.config.get(name), value)
    if found.partitions > wanted.partitions:
        plan.obstacles.append(
            f"It has {found.partitions} partitions, and {wanted.partitions} are declared. "
            f"Partitions cannot be removed: declare {found.partitions}."
        )
    if wanted.replication is not None and found.replication not in (None, wanted.replication):
        plan.obstacles.append(
            f"Its replication is {found.replication}, and {wanted.replication} is declared. "
            "Reassign its replicas with the broker's own tools, or change the declaration."
        )
    return plan


def _same(found: str | None, declared: str) -> bool:
    """A broker rewrites values: "1" as "1.0", and lists in its own order and spacing."""
    if found is None:
        return False
    try:
        return Decimal(found) == Decimal(declared)
    except InvalidOperation:
        return _words(found) == _words(declared)


def _words(value: str) -> set[str]:
    return {word.strip().lower() for word in value.split(",")}
