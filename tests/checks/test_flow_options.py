"""Flow control that cannot work is refused, with the fix."""

import pytest

from eventbus import Defer, Rate, handler
from eventbus.consumer.config import subscriber_configs
from eventbus.declare.errors import ConfigurationError
from tests.checks.test_checks import found

__all__ = ["found"]

OWN = "Subscriber('own').handler"
UNORDERED = "Subscriber('own', ordering='none').handler"


@pytest.mark.parametrize(
    ("decorator", "argument", "code", "fix"),
    [
        (f"{OWN}('order', wait=1)", "Paid", "E150", "Add batch="),
        (f"{OWN}('order', wait=1, debounce=1, batch=2)", "list[Paid]", "E150", "Remove one"),
        ("billing.handler('order', debounce=1)", "Paid", "E151", "a subscriber of its own"),
        (f"{UNORDERED}('order', debounce=1)", "Paid", "E152", 'ordering="key"'),
        (f"{UNORDERED}('order', rate=Rate('1/s', per='aggregate'))", "Paid", "E152", '"key"'),
        (f"{OWN}('order', rate=Rate('1/s', per='tenant'))", "Paid", "E153", "TENANT_HEADER"),
    ],
)
def test_a_wrong_combination_is_a_check_and_stops_consume(found, decorator, argument, code, fix):
    (message,) = found(f"@{decorator}\ndef work(event: {argument}): ...")
    assert message.startswith(f"{code} shop.work has ")
    assert fix in message
    with pytest.raises(ConfigurationError, match=fix):
        subscriber_configs()


def test_a_debounced_handler_may_share_its_subscriber_with_another_topic_s(found):
    source = """
    @billing.handler("customer", debounce=1)
    def reindex(envelope: Envelope[dict]): ...
    """
    assert found(source) == []


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Rate(10), 'Rate was given limit=10. Give it a count and a unit, such as "100/s"'),
        (lambda: Rate("0/s"), "limit='0/s'"),
        (lambda: Rate("9" * 400 + "/s"), "a count and a unit"),
        (lambda: Rate("1/s", per="user"), 'Give it "tenant" or "aggregate".'),
        (lambda: Rate("1/s", shared="yes"), "True or False"),
        (lambda: handler("order", wait=0), "seconds, above zero"),
        (lambda: handler("order", debounce=float("nan")), "seconds, above zero"),
        (lambda: Defer(-1), "Defer takes a number of seconds"),
        (lambda: Defer(float("inf")), "Defer takes a number of seconds"),
    ],
)
def test_a_wrong_value_is_refused_where_it_is_written(make, error):
    with pytest.raises((ConfigurationError, ValueError)) as raised:
        make()
    assert error in str(raised.value)
