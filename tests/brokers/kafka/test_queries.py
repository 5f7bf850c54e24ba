"""Requests for offsets."""

import contextlib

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
