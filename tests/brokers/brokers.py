"""Which brokers a test runs on.

The contract suite runs on every built-in adapter, or only on the backend that EVENTBUS_TEST_BACKEND
names. docs/extend/brokers.md describes that.
"""

import functools
import json
import os

import pytest

from eventbus.brokers import broker_for
from tests.brokers.databases import KINDS, add_alias
from tests.brokers.world import World, connection_to

BACKEND = os.environ.get("EVENTBUS_TEST_BACKEND")
BACKEND_URL = os.environ.get("EVENTBUS_TEST_BACKEND_URL", "")
DATABASES = [f"database-{kind}" for kind in KINDS]
OPTIONS = {
    **{name: {"session.timeout.ms": 5000} for name in DATABASES},
    "kafka": {"heartbeat.interval.ms": 100},
    "kafka-consumer": {"group.protocol": "consumer"},
    "memory": {},
    "nats": {},
    "backend": json.loads(os.environ.get("EVENTBUS_TEST_BACKEND_OPTIONS", "{}")),
}
RETENTION = {"retention.ms", "retention.bytes", "cleanup.policy"}
FEATURES = {
    "commit_metadata": lambda can: can.commit_metadata > 0,
    "loses_commits": lambda can: can.loses_commits,
    "offset_commits": lambda can: not can.acks_each,
    "partitions": lambda can: can.max_partitions is None or can.max_partitions >= 12,
    "retention": lambda can: can.topic_settings is None or can.topic_settings >= RETENTION,
    "seek_by_time": lambda can: can.seek_by_time,
}


def world_on(name, url):
    if name in DATABASES:
        add_alias(url.removeprefix("database://"))
    return World(url, BACKEND if name == "backend" else None, **OPTIONS[name])


def on(*names, heavy=False):
    """For a test of these adapters in particular, which is not part of the contract."""
    slow = [name for name in DATABASES if heavy or name != "database-postgres"]
    marked = [pytest.param(n, marks=pytest.mark.slow) if n in slow else n for n in names]
    return pytest.mark.parametrize("world", marked, indirect=True)


def supporting(*features, each_protocol=False, across_processes=False, heavy=False):
    """For a test of the contract: runs it on each broker whose Capabilities have `features`.

    `each_protocol` adds Kafka under group.protocol=consumer. `heavy` makes it slow on PostgreSQL.
    """
    if BACKEND:
        lacking = ", ".join(_lacking("backend", features))
        skip = pytest.mark.skipif(bool(lacking), reason=f"the backend lacks {lacking}")
        return on(pytest.param("backend", marks=skip))
    names = ["kafka", "kafka-consumer", "memory", "nats", *DATABASES]
    if not each_protocol:
        names.remove("kafka-consumer")
    if across_processes:
        names.remove("memory")
    return on(*(name for name in names if not _lacking(name, features)), heavy=heavy)


def _lacking(name, features):
    return [each for each in features if not FEATURES[each](_capabilities(name))]


@functools.cache
def _capabilities(name):
    """Making a broker touches no network, so this needs no server."""
    if name in DATABASES:
        return broker_for(connection_to("database://")).capabilities
    if name != "backend":
        return broker_for(connection_to(f"{name.partition('-')[0]}://127.0.0.1:1")).capabilities
    if "://" not in BACKEND_URL:
        raise pytest.UsageError("Set EVENTBUS_TEST_BACKEND_URL to the URL of a running broker.")
    capabilities = broker_for(connection_to(BACKEND_URL, BACKEND, **OPTIONS[name])).capabilities
    if not capabilities.manages_topics:
        raise pytest.UsageError("The contract suite creates topics, so it needs manages_topics.")
    return capabilities


everywhere = supporting()
in_every_kind_of_group = supporting(each_protocol=True)
with_partitions = supporting("partitions")
in_partitioned_groups = supporting("partitions", each_protocol=True)
on_each_database = on(*DATABASES)
on_both_kafka_protocols = on("kafka", "kafka-consumer")
