"""The shop's tests need no broker, Redis or worker: `bus` runs every handler in the test."""

from datetime import timedelta
from decimal import Decimal

from project.billing.models import Invoice, TaxRate
from project.checkout.models import TIME_TO_PAY, Checkout
from project.emails import provider
from project.orders import checkout
from project.orders.events import OrderCancelled, OrderPaid, OrderPlaced
from project.partners.events import PaymentTaken, RefundRequested, ShipmentRequested
from project.search.models import Entry


def test_checkout_publishes_what_happened(bus, order):
    checkout.place(order)
    checkout.pay(order)
    bus.drain()

    assert [type(event) for event in bus.published] == [
        OrderPlaced,
        PaymentTaken,
        OrderPaid,
        ShipmentRequested,
    ]
    assert bus.published[0].total == Decimal("100.00")


def test_a_placed_order_is_invoiced_confirmed_and_indexed(bus, order, emails):
    checkout.place(order)
    bus.drain()

    assert Invoice.objects.get().tax == Decimal("19.00")
    assert list(emails.values()) == ["We have order o-1"]
    assert Entry.objects.get().text == "Teapot customer@example.com DE"


def test_a_payment_from_another_service_has_the_invoice_rendered(bus):
    Invoice.objects.create(order_id="o-2", quantity=1, net=10, tax=2)

    bus.deliver(OrderPaid(order_id="o-2", email="customer@example.com"))

    invoice = Invoice.objects.get()
    assert invoice.status == "paid"
    assert invoice.document == "Invoice for o-2: 10.00 and 2.00 tax, paid with thanks."


def test_an_order_that_is_not_paid_in_time_is_cancelled(bus, order):
    checkout.place(order)
    bus.advance(TIME_TO_PAY)

    assert bus.published[1:] == [
        OrderCancelled(order_id="o-1", reason="It was not paid in time."),
    ]
    assert Invoice.objects.get().status == "void"


def test_all_that_follows_from_an_order_belongs_to_its_tenant(bus, order):
    order.tenant = "bijou"
    checkout.place(order)
    bus.advance(TIME_TO_PAY)

    assert isinstance(bus.published[-1], OrderCancelled)
    assert {dict(record.headers)["tenant"] for record in bus.records} == {b"bijou"}


def test_a_paid_order_is_shipped_even_if_its_payment_comes_first(bus, order):
    checkout.pay(order)
    bus.drain()
    checkout.place(order)
    bus.advance(timedelta(minutes=1))

    order.refresh_from_db()
    assert (Checkout.objects.get().state, order.status) == ("done", "paid")


def test_a_payment_that_comes_too_late_is_refunded(bus, order):
    checkout.place(order)
    bus.advance(TIME_TO_PAY)
    checkout.pay(order)
    bus.drain()

    assert bus.published[-1] == RefundRequested(payment_id="pay-o-1", order_id="o-1")


def test_an_order_that_is_out_of_stock_is_cancelled_and_refunded(bus, order):
    order.product, order.quantity = "kettle", 3
    checkout.place(order)
    checkout.pay(order)
    bus.advance(timedelta(minutes=1))

    assert (Checkout.objects.get().state, Invoice.objects.get().status) == ("refunded", "void")


def test_every_event_arriving_twice_does_no_harm(bus, order, emails):
    bus.twice = True
    checkout.place(order)
    checkout.pay(order)
    bus.drain()

    assert (Invoice.objects.count(), Entry.objects.count()) == (1, 1)
    assert sorted(emails.values()) == ["Receipt for o-1", "We have order o-1"]


def test_an_order_without_a_tax_rate_waits_for_one(bus, order):
    bus.production = True
    order.country = "NO"
    checkout.place(order)
    checkout.pay(order)
    bus.drain()

    (letter,) = bus.dead_letters
    assert letter.error == "GiveUp: There is no tax rate for NO. Add one, then replay."
    assert not Invoice.objects.exists()

    TaxRate.objects.create(country="NO", percent=25)
    bus.replay()

    assert Invoice.objects.values_list("tax", "status").get() == (Decimal("25.00"), "paid")
    assert bus.dead_letters == []


def test_a_confirmation_is_sent_once_the_provider_is_back(bus, order, emails, monkeypatch):
    async def refuse(*args, **kwargs):
        raise ConnectionError

    bus.production = True
    with monkeypatch.context() as outage:
        outage.setattr(provider, "send", refuse)
        checkout.place(order)
        bus.drain()
    assert emails == {}

    bus.advance(timedelta(seconds=1))
    assert list(emails.values()) == ["We have order o-1"]


def test_one_search_for_an_order_finds_its_payment_and_its_shipment_too(bus, order):
    checkout.place(order)
    checkout.pay(order)
    bus.advance(timedelta(minutes=1))

    assert {dict(record.headers)["ce_correlationid"] for record in bus.records} == {b"o-1"}
