"""What a cutover would copy, and what is in its way. Planning changes nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime

import msgspec
from django.db.models import Count
from django.db.models.functions import Now

from eventbus.brokers import broker_for
from eventbus.brokers.base import OffsetRange, TopicSpec
from eventbus.brokers.database import DatabaseBroker
from eventbus.brokers.database.catalog import DEFAULTS, declared_spec
from eventbus.brokers.kafka import KafkaBroker
from eventbus.conf import Connection, aliases, get_connection
from eventbus.consumer.config import SubscriberConfig
from eventbus.core.records import Checkpoint, Partition
from eventbus.declare.errors import ConfigurationError
from eventbus.executors import by_executor
from eventbus.models import Control, DeadLetter, Handover, Ownership
from eventbus.operations.actions.cutover import state
from eventbus.operations.actions.cutover.topic_copy import (
    KAFKA_PAGE,
    LOG_PAGE,
    TIMEOUT,
    Reader,
    TopicCopy,
    handled_by,
)
from eventbus.operations.actions.topics import topics_in_use
from eventbus.operations.health.subscribers import OperationRefused, known_subscribers
from eventbus.operations.reporting import controls
from eventbus.outbox.channels import channel_of, has_outbox, lease_of, outbox_databases
from eventbus.outbox.topics import (
    compaction_danger,
    event_specs,
    schedule_specs,
    schedule_topics,
)
from eventbus.scheduler.records import MalformedScheduleError, read_due, read_key
from eventbus.store import identity
from eventbus.text import counted

_SCHEDULER = ".scheduler"
_STATES = "_states"


class SourceLog:
    """The log of one connection, and all of the project's connections that share it."""

    def __init__(self, connection: Connection) -> None:
        broker = broker_for(connection)
        if not isinstance(broker, DatabaseBroker):
            raise OperationRefused(
                f"A cutover starts from database://, but {connection.setting('URL')} is "
                f"{connection.scheme}://. Change the URL only after the cutover has finished."
            )
        self.connection = connection
        self.broker = broker
        self.admin = broker.admin()
        self.database = broker.database
        self.connections = [
            each
            for each in map(get_connection, aliases())
            if isinstance(other := broker_for(each), DatabaseBroker)
            if other.database == broker.database
        ]

    def kept_connected(self) -> AbstractContextManager[None]:
        """Otherwise each page would be read on a new connection."""
        return self.broker.pool.kept_open()


class KafkaTarget:
    """The Kafka at `url`, reached with the connection's `OPTIONS`."""

    def __init__(self, connection: Connection, url: str) -> None:
        moved = msgspec.structs.replace(connection, url=url, backend=None)
        if moved.scheme != "kafka":
            raise OperationRefused("--to must name Kafka, as in kafka://host1:9092,host2:9092.")
        try:
            broker = broker_for(moved)
        except ConfigurationError as error:
            raise OperationRefused(f"With the URL of --to, {error}") from error
        assert isinstance(broker, KafkaBroker)
        self.broker = broker
        self.admin = broker.admin()
        self.url = f"kafka://{moved.address}"
        """Without its login."""


@dataclass
class CutoverPlan:
    is_copied: bool = False
    """An earlier run, or another service's, has done the copy. The rest is then empty."""
    copies: list[TopicCopy] = field(default_factory=list)
    existing: set[str] = field(default_factory=set)
    """The topics that Kafka has."""
    foreign_groups: list[str] = field(default_factory=list)
    """Groups of the log that are no subscriber of this project."""
    blockers: list[str] = field(default_factory=list)
    """Each says what is in the way, and how to remove it."""


def plan_cutover(
    source: SourceLog, target: KafkaTarget, on_page: Callable[[], None] = lambda: None
) -> CutoverPlan:
    """Reads every record that would be copied, and calls `on_page` as it goes."""
    if (moved_to := source.admin.moved_to(TIMEOUT)) not in ("", target.url):
        raise OperationRefused(
            f"The log has been closed for a cutover to {moved_to}. Give that URL, or if that "
            "cutover is unfinished, give it up with --cancel."
        )
    if state.is_copied(source.database):
        return CutoverPlan(is_copied=True)
    return _Planner(source, target, on_page).plan()


def stranded_dead_letters(source: SourceLog) -> int:
    """How many this project has, if another service has copied the log without seeing them."""
    databases = {each.database for each in source.connections if not state.is_finished(each)}
    groups = source.admin.commits(TIMEOUT)
    return sum(DeadLetter.objects.using(db).filter(group__in=groups).count() for db in databases)


class _Planner:
    def __init__(self, source: SourceLog, target: KafkaTarget, on_page: Callable[[], None]) -> None:
        self._source = source
        self._target = target
        self._log = Reader(source.admin, LOG_PAGE, on_page)
        self._kafka = Reader(target.admin, KAFKA_PAGE, on_page)
        self._commits = source.admin.commits(TIMEOUT)
        self._in_log = source.admin.describe_topics(source.admin.topic_names(TIMEOUT), TIMEOUT)
        self._subscribers = [c for c in known_subscribers() if c.connection in source.connections]
        self._schedule_topics = {
            topic.name: (connection, topic)
            for connection in source.connections
            for topic in schedule_topics(connection).values()
        }

    def plan(self) -> CutoverPlan:
        specs = self._specs()
        # Even with no topic to move, it asks about one, so that a wrong URL is noticed.
        names = sorted(specs or self._schedule_topics)
        on_kafka = self._target.admin.describe_topics(names, TIMEOUT)
        ours = {config.group for config in self._subscribers}
        plan = CutoverPlan(existing=set(on_kafka))
        plan.foreign_groups = [
            group for group in self._commits if group not in ours and not self._is_scheduler(group)
        ]
        plan.blockers += self._running_processes()
        plan.blockers += self._stored_work()
        for name in sorted(specs):
            copy = self._copy_of(on_kafka.get(name, specs[name]))
            plan.copies.append(copy)
            plan.blockers += self._obstacles(copy, exists=name in on_kafka)
        return plan

    # What to copy

    def _specs(self) -> dict[str, TopicSpec]:
        """Every topic that Kafka needs. It does not create them on first use, as the log does."""
        specs: dict[str, TopicSpec] = {}
        for connection in self._source.connections:
            specs |= {name: declared_spec(connection, name) for name in topics_in_use(connection)}
        for name, spec in self._in_log.items():
            given = {key: value for key, value in spec.config.items() if value != DEFAULTS.get(key)}
            specs[name] = TopicSpec(name=name, partitions=spec.partitions, config=given)
        for connection in self._source.connections:
            specs |= {spec.name: spec for spec in event_specs(connection)}
        for name, (connection, topic) in self._schedule_topics.items():
            if name in self._in_log or topic.configured:
                specs[name], specs[topic.states] = schedule_specs(
                    connection, topic, compaction=True
                )
        return specs

    def _copy_of(self, spec: TopicSpec) -> TopicCopy:
        spans = self._source.admin.offset_ranges([spec.name], TIMEOUT)
        if self._holds_states(spec.name):
            # The schedulers report again as soon as they start.
            return TopicCopy(spec, self._log, {}, {}, holds_states=True)
        if self._holds_schedules(spec.name):
            return TopicCopy(spec, self._log, spans, {}, holds_schedules=True)
        handled = {
            group: {p: handled_by(commits[p], p, span, self._log) for p, span in spans.items()}
            for group, commits in self._starting_points(spec.name, spans).items()
        }
        return TopicCopy(spec, self._log, spans, handled)

    def _starting_points(
        self, topic: str, spans: Mapping[Partition, OffsetRange]
    ) -> dict[str, dict[Partition, Checkpoint]]:
        """Where each of the topic's groups would begin if it were started on the log now."""
        points = {
            group: {p: commits.get(p, Checkpoint(span.start)) for p, span in spans.items()}
            for group, commits in self._commits.items()
            if commits.keys() & spans.keys()
        }
        for config in self._subscribers:
            if topic not in config.topics or config.group in points or not spans:
                continue
            start = config.subscriber.start
            if isinstance(start, datetime):
                offsets = self._source.admin.offsets_at(list(spans), start, TIMEOUT)
            else:
                offsets = {p: s.end if start == "latest" else s.start for p, s in spans.items()}
            points[config.group] = {each: Checkpoint(at) for each, at in offsets.items()}
        return points

    def _is_scheduler(self, group: str) -> bool:
        return {each.topic + _SCHEDULER for each in self._commits[group]} == {group}

    def _holds_states(self, name: str) -> bool:
        if any(name == topic.states for _, topic in self._schedule_topics.values()):
            return True
        return name.endswith(_STATES) and self._holds_schedules(name.removesuffix(_STATES))

    def _holds_schedules(self, name: str) -> bool:
        if name in self._schedule_topics or name + _SCHEDULER in self._commits:
            return True
        # Another service's, whose scheduler has never run, is known only by its records.
        if name not in self._in_log or self._in_log[name].config["cleanup.policy"] != "compact":
            return False
        for partition, span in self._source.admin.offset_ranges([name], TIMEOUT).items():
            for record in self._log.records(partition, span):
                try:
                    read_key(record.key)
                    read_due(record.value or b"")
                except MalformedScheduleError:
                    return False
                return True
        return False

    # What is in the way

    def _running_processes(self) -> Iterator[str]:
        groups_by_holder: dict[str, list[str]] = {}
        for member in self._source.admin.members(TIMEOUT):
            groups_by_holder.setdefault(member.holder, []).append(member.group)
        after_a_kill = "Stop it. One that was killed counts for a few seconds more."
        for holder, groups in groups_by_holder.items():
            yield f"A consumer is running at {holder}, for {', '.join(groups)}. {after_a_kill}"
        for connection in self._source.connections:
            for database in filter(has_outbox, outbox_databases(connection)):
                held = lease_of(channel_of(connection), database).exclude(token=None)
                for lease in held.filter(expires_at__gt=Now()):
                    if lease.holder not in groups_by_holder:
                        yield f"A relay is running at {lease.holder}. {after_a_kill}"

    def _stored_work(self) -> Iterator[str]:
        """Rows that name the log's offsets or partitions, which mean something else on Kafka."""
        names = {group: group for group in self._commits}
        names |= {config.group: config.name for config in self._subscribers}
        for database in {connection.database for connection in self._source.connections}:
            letters = DeadLetter.objects.using(database).filter(group__in=names).order_by()
            for name, count in letters.values_list("subscriber").annotate(Count("pk")):
                yield (
                    f"{name} has {counted(count, 'dead letter')}, held events included. Replay or "
                    'discard them with "manage.py eventbus dead-letters", and run consume until '
                    "they are gone."
                )
            for group, asked in controls.load(names, database).items():
                if asked.seeks:
                    yield (
                        f"{names[group]} has a seek waiting. Let a consumer carry it out, or run "
                        f'"manage.py eventbus seek {names[group]} --cancel".'
                    )
                if any(each.kind != Control.Kind.RESTORE for each in asked.repairs):
                    yield (
                        f"{names[group]} has a rerun or a rebuild waiting. Let a consumer carry it "
                        "out, or cancel it."
                    )
                if any(asked.pauses):
                    yield (
                        f"{names[group]} has a paused partition, and keys may change partitions. "
                        "Resume it. A pause of the whole subscriber carries over."
                    )
        yield from self._unfinished_handlers()

    def _unfinished_handlers(self) -> Iterator[str]:
        running = {member.group for member in self._source.admin.members(TIMEOUT)}
        for config in self._subscribers:
            if config.group in running:
                continue
            database = config.connection.database
            ids = [
                identity.storable(identity.partition_id(config.group, partition), database)
                for partition in self._commits.get(config.group, ())
            ]
            leases = Handover.objects.using(database).filter(partition_id__in=ids)
            if leases.filter(expires_at__gt=Now()).exists():
                yield f"A handler of {config.name} is still running. Wait for it to end."
            yield from _running_tasks(config)
            claims = Ownership.objects.using(database).filter(id__in=ids).exclude(token=None)
            if any(each.policy.pool == "celery" for each in config.handlers) and claims.exists():
                yield (
                    f"The last consumer of {config.name} did not exit cleanly, so its Celery tasks "
                    "could still run. Start consume, and stop it with SIGTERM."
                )

    def _obstacles(self, copy: TopicCopy, *, exists: bool) -> Iterator[str]:
        name = copy.spec.name
        if copy.holds_schedules and (danger := compaction_danger(copy.spec)):
            yield danger
        # A topic that the log lacks gets no record and no commit, so it may hold anything.
        if exists and name in self._in_log and not copy.holds_states:
            ranges = self._target.admin.offset_ranges([name], TIMEOUT)
            if copy.differs_from(self._kafka, ranges):
                yield foreign_records(name)
        limit = self._target.broker.capabilities.commit_metadata
        for group, positions in copy.positions.items():
            if not all(each.fits(limit) for each in positions):
                yield (
                    f'{group} has handled too many events of "{name}" out of turn for Kafka\'s '
                    "commits to list, so some would be repeated. Let consume catch up first."
                )


def _running_tasks(config: SubscriberConfig) -> Iterator[str]:
    """A task can outlive its consumer. Only the owner of the same partition would wait for it."""
    for executor, handlers in by_executor(config.handlers).items():
        try:
            workers = executor.busy_workers(handlers, config.connection, config.group)
        except ConnectionError as error:
            yield f"Celery tasks of {config.name} may be running. {error} Bring it back."
            continue
        for worker in sorted(workers):
            yield (
                f"A Celery task of {config.name} is running on {worker}. Wait for it to end. If "
                "that worker has died, run consume until it has noticed."
            )


def foreign_records(topic: str) -> str:
    return (
        f'"{topic}" on Kafka has had records that are not this cutover\'s. Delete that topic '
        "there: the log still has everything, and the cutover will create it again."
    )
