import logging
import re
from argparse import ArgumentTypeError

import pytest
from django.core.management import CommandError, call_command

from eventbus.conf import get_connection
from eventbus.core.records import Record
from eventbus.core.work import Delivery
from eventbus.management import services
from eventbus.operations.metrics.catalogue import CATALOGUE
from eventbus.tracing.context import handling
from eventbus.tracing.spans import traced_call, traced_draft
from tests.spawning import ROOT

ALERTS = (ROOT / "docs" / "alerts.yml").read_text().split("- alert: ")[1:]


def test_the_manual_lists_exactly_the_catalogue():
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    rows = re.findall(r"^\| `(eventbus_\w+)` \| (.*) \| (.*) \|$", manual, re.MULTILINE)
    assert rows == [(each.name, ", ".join(each.labels), each.help) for each in CATALOGUE.values()]


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule.split()[0])
def test_an_alert_uses_only_metrics_and_labels_that_exist(rule):
    names = set(re.findall(r"eventbus_\w+", rule))
    assert names and names <= CATALOGUE.keys()
    grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule)))
    used = {*grouped, *re.findall(r"\$labels\.(\w+)", rule)} - {"instance"}
    for name in names:
        assert used <= set(CATALOGUE[name].labels)


def test_nothing_is_wrapped_while_opentelemetry_has_no_provider():
    import opentelemetry.trace  # noqa: F401

    call, draft = object(), object()
    assert traced_call(call, None, get_connection()) is call
    assert traced_draft(draft, get_connection()) is draft


def fields_logged_while_handling(unit):
    token = handling.set(unit)
    record = logging.getLogger("shop").makeRecord("shop", logging.INFO, "", 0, "Hello", (), None)
    handling.reset(token)
    return {name: value for name, value in vars(record).items() if name.startswith("eventbus_")}


def undecoded(key):
    return Delivery("shop.work", 0, Record("order", 2, 7, key, b"", [], 0, 0))


def test_a_key_cannot_start_a_line_of_the_log():
    fields = fields_logged_while_handling(undecoded(b"o-1\nERROR"))
    assert fields["eventbus_aggregate_id"] == "o-1\\nERROR"


def test_a_batch_names_no_single_event():
    fields = fields_logged_while_handling([undecoded(b"o-1"), undecoded(b"o-2")])
    assert fields == {"eventbus_handler": "shop.work", "eventbus_batch_size": 2}


def test_records_outside_a_handler_are_left_alone():
    assert fields_logged_while_handling(None) == {}


@pytest.mark.parametrize("text", ["9100", ":9100", "localhost", "localhost:65536", "::1:9100"])
def test_an_address_needs_a_host_and_a_port(text):
    with pytest.raises(ArgumentTypeError, match="is not HOST:PORT"):
        services.http_address(text)


def test_call_command_cannot_start_processes():
    with pytest.raises(CommandError, match="as a process"):
        call_command("consume", processes=2)
