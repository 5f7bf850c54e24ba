"""Version 1 of the task message and of the keys in Redis, as a running system holds them."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from eventbus.conf import Connection
from eventbus.core.records import Record
from eventbus.core.work import Delivery, Failure
from eventbus.executors.celery.messages import pack, read_task_message, unpack
from eventbus.executors.celery.redis_connection import RedisConnection
from eventbus.executors.celery.redis_state import RedisState, ReportDetail, TaskLease, TaskReport
from eventbus.formats.base import Message
from tests.executors.celery.conftest import delivery

MESSAGE = {
    "eventbus": 1,
    "connection": "default",
    "group": "shop.depot",
    "subscriber": "depot",
    "handler": "plain",
    "claims": {"job[0]": "/c1"},
    "lease": 30.0,
    "sent": 1.5,
    "deliveries": (
        "eAG9kD0OgkAUhNGYWOgp6DWx9TLmwT5g/WE3uw8TNBZ22imNNbJgMB5iEzmY6x2M5UzxzZcpbiWcahKSh9VSBK"
        "0ERZy4SL1GRJFGGlYrzLse1FtYZ9iN9r7L/twH//BIEBgqfS1Ksi3xDWqCjRwbzXc4PhvKJbYMpaCpQ78gjhXG"
        "QLjgrATDgMDeOatwMmu0yFSIRidCmi/IPoFI8SAj1LYJMBLKdVmq3CIEa7Rvr29/oH75v3Y3OLq7PnBzpbM="
    ),
}


@pytest.mark.parametrize("place", [0, 1], ids=["listed headers", "packed headers"])
def test_a_stored_message_is_read(place):
    delivery = unpack(read_task_message({**MESSAGE, "added later": True}))[place]
    assert (delivery.handler, delivery.lane, delivery.attempt) == ("plain", "a", 2)
    assert delivery.record == Record("job", 0, 7, b"a", b'{"key":"a"}', [("t", None)], 12, 12)
    assert delivery.message == Message("depot.job", "a", b'{"key":"a"}', "e-1", "shop")


def test_a_later_version_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="Upgrade the workers before the consumers"):
        read_task_message({**MESSAGE, "eventbus": 2})


@pytest.mark.parametrize("value", [None, b"\xff\0"])
@pytest.mark.parametrize("data", [None, b"{}", b"\xff\0"])
def test_deliveries_survive_json(value, data):
    record = Record("job", 1, 2**40, None, value, [("h", b"\xfe"), ("h", None)])
    message = Message("t", None, data, attributes={"a": "\0"}, before=b"[]", unreadable="why")
    sent = Delivery("plain", 5, record, message, index=3, attempt=4)
    (read,) = unpack(
        read_task_message(json.loads(json.dumps({**MESSAGE, "deliveries": pack([sent])})))
    )
    assert msgspec.structs.astuple(read) == msgspec.structs.astuple(sent)


def test_stored_keys_are_read(redis):
    client, prefix = redis.client(), "staging.eventbus:1:default:g:"
    client.hset(f"{prefix}claims", mapping={"era": "/c1", "job[0]": "/c1"})
    client.hset(f"{prefix}tickets:eventbus-ab", "eventbus-ab-2", 0)
    client.hset(f"{prefix}leases", "eventbus-ab-1", '["w.1",4,30.0,"w@h",77,{"job[0]":["a",5]}]')
    detail = '{"sent":1.5,"seconds":0.25,"failure":{"kind":"OSError","text":"full"}}'
    client.xadd(f"{prefix}news:eventbus-ab", {"task": "t", "kind": "failed", "detail": detail})
    connection = Connection(alias="default", url="memory://", service="s", namespace="staging")
    state = RedisState(RedisConnection(redis.url), connection, "g")
    lease = TaskLease("w.1", 4, 30.0, "w@h", 77, {"job[0]": ["a", 5]})
    assert state.leases() == ("/c1", {"eventbus-ab-1": lease})
    assert state.start("eventbus-ab-2", 0, lease, {"job[0]": "/c1"}) == "start"
    reports = TaskReport("t", "failed", ReportDetail(1.5, 0.25, Failure("OSError", "full")))
    assert state.read("eventbus-ab", b"0-0", 1)[1] == [reports]


def test_superseded_deliveries_travel_with_the_newest():
    newest = delivery("plain", "k", 3)
    newest.supersedes = [delivery("plain", "k", 1), delivery("plain", "k", 2)]
    message = SimpleNamespace(handler="plain", deliveries=pack([newest]))
    (found,) = unpack(message)
    assert [each.record for each in found.supersedes] == [d.record for d in newest.supersedes]
