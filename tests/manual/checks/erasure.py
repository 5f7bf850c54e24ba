from customers.models import Label
from customers.privacy import announce_move, erase


def labels():
    return dict(Label.objects.values_list("customer_id", "address"))


def test_the_address_reaches_the_handler_but_not_the_topic(bus):
    announce_move("c-1", "1 High Street")
    bus.drain()

    assert labels() == {"c-1": "1 High Street"}
    assert b"High Street" not in bus.records[0].value


def test_an_erased_address_does_not_come_back_with_its_event(bus):
    announce_move("c-1", "1 High Street")
    announce_move("c-2", "2 Low Road")
    old = bus.published[0]
    bus.drain()

    erase("c-1")
    bus.deliver(old)
    assert labels() == {"c-2": "2 Low Road"}

    announce_move("c-1", "3 New Lane")
    bus.deliver(old)
    assert labels() == {"c-1": "3 New Lane", "c-2": "2 Low Road"}
