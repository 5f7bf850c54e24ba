"""These fail when a release of confluent-kafka changes what the adapter relies on."""

import contextlib

from confluent_kafka import Consumer

from eventbus.brokers.kafka import private_api
from tests.waiting import wait_until


def test_another_thread_has_a_way_to_commit_during_a_callback():
    assert private_api.ADMITS_ANY_THREAD or private_api.CALLER is not None


def test_the_member_epoch_is_positive_only_in_a_group(open_world, kafka):
    world = open_world(kafka.url)
    settings = {"bootstrap.servers": kafka.url.removeprefix("kafka://"), "group.id": world.group}
    with contextlib.closing(Consumer(settings)) as client:
        assert private_api.member_epoch(client) == -1
        client.subscribe([world.partition().topic])
        wait_until(lambda: client.poll(0.05) or client.assignment())
        assert private_api.member_epoch(client) == 1
