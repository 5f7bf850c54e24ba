import django
import pytest
from django.core import mail
from django.utils import timezone, translation
from orders.events import OrderPlaced

from eventbus import Envelope, GiveUp, Subscriber, publish

seen = []
watcher = Subscriber("watcher")


@watcher.handler
def plain(envelope: Envelope[OrderPlaced]):
    if envelope.event.total < 0:
        raise GiveUp("The total is negative.")
    seen.append((translation.get_language(), timezone.get_current_timezone_name()))


@watcher.handler
async def coroutine(envelope: Envelope[OrderPlaced]):
    plain(envelope)


@pytest.fixture(autouse=True)
def fresh(settings):
    settings.TIME_ZONE = "Europe/Paris"
    seen.clear()


def test_the_middleware_wraps_functions_and_coroutines(bus):
    bus.deliver(OrderPlaced(order_id="o-1", total=1), headers={"locale": "sv"})

    assert seen == [("sv", "UTC"), ("sv", "UTC")]


def test_the_format_reads_what_it_writes(bus):
    publish(OrderPlaced(order_id="o-1", total=42), headers={"locale": "sv"})

    (record,) = bus.records
    assert record.value == b'order.placed {"order_id":"o-1","total":42}'
    assert dict(record.headers)["locale"] == b"sv"
    assert bus.published == [OrderPlaced(order_id="o-1", total=42)]


def test_the_receiver_mails_the_team(bus, settings):
    settings.ADMINS = (
        [("Team", "team@example.com")] if django.VERSION < (6,) else ["team@example.com"]
    )
    bus.production = True
    bus.deliver(OrderPlaced(order_id="o-1", total=-1))

    assert [each.subject for each in mail.outbox if "gave up on" in each.subject] == [
        "[Django] watcher gave up on o-1"
    ]
