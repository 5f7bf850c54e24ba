"""Requests for offsets."""

import contextlib
from concurrent.futures import Future

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from eventbus.brokers.base import BrokerError


def test_list_offsets_never_gets_a_timeout_that_could_end_inside_its_call(
    open_world, kafka, monkeypatch
):
    """An outage uses a deadline up. With 10 ms left, librdkafka freed a request still in use."""
    world = open_world(kafka.url)
    leaders = world.admin.topics([world.partition().topic], 60).leaders
    timeouts, list_offsets = [], AdminClient.list_offsets

    def watched(client, request, **options):
        timeouts.append(options["request_timeout"])
        return list_offsets(client, request, **options)

    monkeypatch.setattr(AdminClient, "list_offsets", watched)
    with contextlib.suppress(BrokerError):
        world.admin.logs(leaders, [], timeout=0)
    assert min(timeouts) >= 10


@pytest.mark.parametrize("code", ["UNKNOWN_LEADER_EPOCH", "FENCED_LEADER_EPOCH"])
def test_offsets_are_asked_for_again_while_a_leader_is_new(open_world, kafka, monkeypatch, code):
    """Kafka answers so for a moment after a topic is created, as in a cutover."""
    world = open_world(kafka.url)
    partition = world.partition(3)
    refusal, refused, list_offsets = Future(), [], AdminClient.list_offsets
    refusal.set_exception(KafkaException(KafkaError(getattr(KafkaError, code))))

    def refuse_once(client, request, **options):
        if refused:
            return list_offsets(client, request, **options)
        refused.append(request)
        return dict.fromkeys(request, refusal)

    monkeypatch.setattr(AdminClient, "list_offsets", refuse_once)

    assert world.admin.offset_ranges([partition.topic], 60)[partition].end == 3
    assert refused
