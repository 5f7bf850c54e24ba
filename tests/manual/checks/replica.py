from customers.models import Customer
from shipping.models import CustomerCopy


def copies():
    return list(CustomerCopy.objects.order_by("id").values_list("id", "name"))


def test_the_copy_follows_creates_updates_and_deletes(bus):
    first = Customer.objects.create(id=1, name="Acme")
    second = Customer.objects.create(id=2, name="Bijou")
    bus.drain()
    assert copies() == [(1, "Acme"), (2, "Bijou")]

    first.name = "Acme Ltd"
    first.save()
    second.delete()
    bus.drain()
    assert copies() == [(1, "Acme Ltd")]


def test_a_late_repeat_does_not_undo_a_newer_event(bus):
    customer = Customer.objects.create(id=1, name="Acme")
    customer.name = "Acme Ltd"
    customer.save()
    old = bus.records[0]

    bus.deliver_record("customer", old.value, key=old.key, headers=dict(old.headers))

    assert copies() == [(1, "Acme Ltd")]
