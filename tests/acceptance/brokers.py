"""Runs a module's tests on Kafka and on the database broker: import `broker` into it."""

import contextlib
import uuid
from typing import NamedTuple

import pytest
from django.core.management import call_command

from eventbus.brokers.base import OutgoingRecord, TopicSpec
from tests.brokers.databases import database_alias
from tests.brokers.world import TIMEOUT, World

only_on_kafka = pytest.mark.parametrize("broker", ["kafka"], indirect=True)
only_on_the_database = pytest.mark.parametrize("broker", ["database"], indirect=True)


@pytest.fixture(params=["kafka", pytest.param("database", marks=pytest.mark.slow)])
def broker(request, postgres_url, django_db_blocker):
    if request.param == "kafka":
        yield request.getfixturevalue("kafka")
        return
    with django_db_blocker.unblock(), database_log(postgres_url) as log:
        yield log


@contextlib.contextmanager
def database_log(url):
    """Migrates the database at `url`, and yields its `DatabaseLog`."""
    with database_alias(f"log_{uuid.uuid4().hex[:12]}", url) as alias:
        call_command("migrate", "eventbus", database=alias, verbosity=0, skip_checks=True)
        with contextlib.closing(World(f"database://{alias}")) as world:
            yield DatabaseLog(world)


class Commit(NamedTuple):
    offset: int
    metadata: str


class DatabaseLog:
    """The log in a site's database, with those methods of `Kafka` that tests use."""

    url = "database://"

    def __init__(self, world):
        self.admin = world.admin
        self._world = world
        world.writer = world.producer()

    def create_topic(self, name, partitions=1):
        self.admin.create_topic(TopicSpec(name=name, partitions=partitions), TIMEOUT)

    def produce(self, topic, records, partition):
        number = None if partition < 0 else partition
        outgoing = [OutgoingRecord(topic, *each, partition=number) for each in records]
        assert not any(self._world.send(*outgoing))

    def end_offsets(self, topic):
        return {
            p.number: span.end for p, span in self.admin.offset_ranges([topic], TIMEOUT).items()
        }

    def committed(self, group, topic):
        commits = self.admin.commits(TIMEOUT).get(group, {})
        return {p.number: each.level for p, each in commits.items() if p.topic == topic}

    def commits(self, group):
        commits = self.admin.commits(TIMEOUT).get(group, {})
        return [Commit(each.level, each.metadata) for each in commits.values()]
