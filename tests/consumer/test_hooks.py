"""Middleware, signals and `subscribe()`."""

import contextvars

import pytest
from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured, MiddlewareNotUsed
from django.utils.decorators import sync_and_async_middleware

from eventbus import GiveUp, signals, subscribe
from tests.consumer.conftest import Tick
from tests.waiting import wait_until

tenant = contextvars.ContextVar("tenant")
trail = []


def set_tenant(get_response):
    def middleware(call):
        token = tenant.set(call.envelopes[0].headers["ce_tenant"])
        try:
            return get_response(call)
        finally:
            tenant.reset(token)

    return middleware


@sync_and_async_middleware
def note_calls(get_response):
    def middleware(call):
        trail.append((call.subscriber, call.handler, len(call.records)))
        return get_response(call)

    async def async_middleware(call):
        return await middleware(call)

    return async_middleware if iscoroutinefunction(get_response) else middleware


def unused(get_response):
    raise MiddlewareNotUsed


@pytest.fixture
def listen():
    connected = []

    def connect(signal, receiver):
        signal.connect(receiver, weak=False)
        connected.append((signal, receiver))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)


def test_middleware_wraps_plain_async_and_batch_handlers(rig):
    rig.configure(MIDDLEWARE=[f"{__name__}.{n}" for n in ("set_tenant", "unused", "note_calls")])
    trail.clear()

    @rig.handler(name="plain")
    def plain(event: Tick):
        trail.append(tenant.get())

    @rig.handler(name="coroutine")
    async def coroutine(event: Tick):
        trail.append(tenant.get())

    @rig.handler(name="batch", batch=5, dedupe=True)
    def batch(events: list[Tick]):
        trail.append(tenant.get())

    rig.send("a", tenant="acme")
    rig.settle()

    assert trail == [
        each for n in ("plain", "coroutine", "batch") for each in (("s", n, 1), "acme")
    ]


def test_a_failure_and_its_dead_letter_are_signalled(rig, listen):
    told = []
    listen(signals.delivery_failed, lambda **news: told.append(news))
    listen(signals.dead_lettered, lambda **news: told.append(news))
    error = GiveUp("no such clock")

    @rig.handler(name="h")
    def work(event: Tick):
        raise error

    rig.send("a")
    rig.start()
    wait_until(lambda: len(told) == 2)

    failed, buried = told
    assert [failed[name] for name in ("sender", "handler", "aggregate_id", "attempt", "error")] == [
        *("s", "h", "a", 1, "GiveUp: no such clock")
    ]
    assert failed["exception"] is error
    assert "raise error" in buried["dead_letter"].traceback


def test_a_receiver_that_raises_puts_the_commit_off(rig, listen):
    asked, committed = [], []

    def flush(sender, offsets, **kwargs):
        asked.append((sender, offsets, len(committed)))
        if len(asked) < 3:
            raise OSError("the buffer could not be flushed")

    listen(signals.pre_commit, flush)
    listen(signals.post_commit, lambda offsets, **kwargs: committed.append(offsets))

    @rig.handler()
    def work(event: Tick): ...

    rig.send("a")
    rig.settle()
    rig.stop()

    assert asked == [("s", {("clock", 0): 1}, 0)] * 3
    assert committed == [{("clock", 0): 1}]


def test_a_subscription_gets_records_until_it_is_closed_and_then_resumes(rig):
    keys = []
    rig.send("a")
    subscription = subscribe("audit", ["clock"], lambda record: keys.append(record.key))
    wait_until(lambda: keys)
    subscription.close()
    rig.send("b")

    with subscribe("audit", "clock", lambda record: keys.append(record.key.upper())):
        wait_until(lambda: len(keys) == 2)

    assert (subscription.id, keys) == ("audit", [b"a", b"B"])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("no spaces", ["clock"], print), "cannot name a subscriber"),
        (("audit", [], print), "was given the topics"),
        (("audit", ["clock"], None), "was given the handler None"),
    ],
)
def test_subscribe_names_a_wrong_argument(arguments, complaint):
    with pytest.raises(ImproperlyConfigured, match=complaint):
        subscribe(*arguments)
