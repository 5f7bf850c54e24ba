from datetime import timedelta

from orders.events import OrderPlaced
from reports.models import DailySales


def test_each_order_is_added_once_to_its_own_day(bus):
    bus.deliver(OrderPlaced(order_id="o-1", total=40), OrderPlaced(order_id="o-2", total=2))
    bus.advance(timedelta(days=2))
    bus.deliver(OrderPlaced(order_id="o-3", total=7))

    assert [row.total for row in DailySales.objects.order_by("day")] == [42, 7]
