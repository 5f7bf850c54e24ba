import pytest
from django.http import HttpResponse
from django.urls import path
from orders.events import OrderPlaced
from tenants.context import as_tenant
from tenants.models import Invoice

from eventbus import publish


def place(request, order_id):
    publish(OrderPlaced(order_id=order_id, total=42))
    return HttpResponse()


urlpatterns = [path("<order_id>", place)]


def invoices_of(tenant):
    with as_tenant(tenant):
        return [invoice.order_id for invoice in Invoice.objects.all()]


@pytest.mark.urls(__name__)
def test_a_handler_works_for_the_tenant_of_the_request(bus, client, settings):
    settings.ALLOWED_HOSTS = [".example.com"]
    client.post("/o-1", headers={"host": "acme.example.com"})
    client.post("/o-2", headers={"host": "bijou.example.com"})
    bus.drain()

    assert invoices_of("acme") == ["o-1"]
    assert invoices_of("bijou") == ["o-2"]


def test_an_event_without_a_tenant_is_a_dead_letter(bus):
    bus.production = True
    bus.deliver(OrderPlaced(order_id="o-1", total=42))

    assert bus.dead_letters
    assert all("has no tenant" in letter.error for letter in bus.dead_letters)
