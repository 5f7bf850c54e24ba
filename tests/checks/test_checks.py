import re
import subprocess
import sys

import pytest
from django.core import checks

from tests.spawning import ROOT


@pytest.fixture
def found(declare, configure):
    def run(source="", *, deploy=False):
        declare(source)
        messages = checks.run_checks(tags=["eventbus"], include_deployment_checks=deploy)
        return [f"{each.id.removeprefix('eventbus.')} {each.msg} {each.hint}" for each in messages]

    return lambda source="", **options: run(HANDLER + source.replace("\n    ", "\n"), **options)


HANDLER = """
@billing.handler("order")
def invoice(event: Placed): ...
"""
TASK = """
@billing.handler("order")
@shared_task
def render(event: Paid): ...
"""


def ids(messages):
    return sorted(message.split()[0] for message in messages)


def test_a_sound_project_has_nothing_to_report(found):
    assert ids(found(TASK, deploy=True)) == ["I001"]


def test_every_mistake_is_reported_at_once(found, settings):
    settings.EVENTBUS = {
        "default": {
            "URL": "kafak://127.0.0.1:1",
            "SERVICE": "shop",
            "MIDDLEWARE": ["nowhere.timing"],
            "AGGREGATES": {"order": {"FORMAT": "sprng"}},
            "TOPICS": {"order": {}},
            "OUTBOX_DATABASES": ["elsewhere"],
        },
        "audit": {"URL": "127.0.0.1", "SERVCE": "shop", "DRAIN_TIMEOUT": -1},
    }
    source = """
    @billing.handler("customer")
    def welcome(event: Placed): ...

    @billing.handler("order")
    def bare(event): ...
    """
    assert ids(found(source)) == [
        *("E002", "E003", "E003", "E005", "E006", "E021", "E022", "E030", "E110", "E114")
    ]


def test_a_missing_setting_is_one_error(found, settings):
    del settings.EVENTBUS
    assert ids(found()) == ["E001"]


def test_a_subscriber_on_an_unknown_connection(found):
    source = """
    @Subscriber("audit", connection="defualt").handler("order")
    def audit(event: Paid): ...
    """
    assert found(source) == [
        'E001 The subscriber "audit" uses the connection "defualt", which is not in EVENTBUS. '
        'Did you mean "default"?'
    ]


def test_a_bad_key_on_an_event_that_no_handler_takes(found):
    source = """
    class Joined(Event, aggregate="customer", key="customer", name="joined"):
        customer_id: str
    """
    assert found(source) == [
        'E103 shop.Joined is keyed by "customer", which is not one of its fields. '
        'Did you mean "customer_id"?'
    ]


@pytest.mark.parametrize("name", ["order.paid", "order.placed"])
def test_a_wire_name_used_twice_is_reported_once_whether_or_not_it_is_handled(found, name):
    (message,) = found(f"class Again(OrderEvent, name='again', aliases=['{name}']): ...")
    assert message.startswith("E104 shop.P")
    assert f'and shop.Again both go by the wire name "{name}"' in message


def test_two_aggregates_may_share_a_wire_name_unless_they_share_a_topic(found, configure):
    source = "class Other(Event, aggregate='cart', name='order.paid'): ..."
    assert found(source) == []
    configure(AGGREGATES={"cart": {"TOPIC": "order"}})
    assert [each.id for each in checks.run_checks(tags=["eventbus"])] == ["eventbus.E104"]


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        ("list[Group]", "django.contrib.auth.models.Group is not plain data"),
        ("'Missing'", "name 'Missing' is not defined"),
        ("Placed | Paid", "must be tagged"),
    ],
)
def test_a_field_that_cannot_be_read(found, annotation, cause):
    source = f"""
    from django.contrib.auth.models import Group
    class Odd(OrderEvent, name="odd"):
        field: {annotation}
    """
    (message,) = found(source)
    assert message.startswith("E105") and "shop.Odd" in message and cause in message


@pytest.mark.parametrize(
    ("decorator", "parameters", "consequence"),
    [
        ("shared_task", "event: Paid", "never reach Celery"),
        ("shared_task(bind=True)", "self, event: Paid", "never reach Celery"),
        ("shared_task(autoretry_for=[OSError])", "event: Paid", "never reach Celery"),
        ("transaction.atomic", "event: Paid", "which its events would bypass"),
    ],
)
def test_decorators_in_the_wrong_order(found, decorator, parameters, consequence):
    source = f"""
    @{decorator}
    @billing.handler("order")
    def wrong({parameters}): ...

    @billing.handler("order")
    @{decorator}
    def right({parameters}): ...
    """
    (message,) = found(source)
    assert message.startswith("E118 shop.wrong has") and consequence in message


def test_subscribers_that_share_a_group(found):
    source = """
    @Subscriber("audit", group="shop.billing").handler("order")
    def audit(event: Paid): ...
    """
    assert ids(found(source)) == ["E124"]


@pytest.mark.parametrize(("scheme", "expected"), [("embedded", ["E126"]), ("kafka", [])])
def test_a_start_time_needs_a_broker_that_can_seek_by_time(found, configure, scheme, expected):
    configure(URL=f"{scheme}://127.0.0.1:1")
    source = """
    from datetime import UTC, datetime
    @Subscriber("audit", start=datetime(2030, 1, 1, tzinfo=UTC)).handler("order")
    def audit(event: Paid): ...
    """
    assert ids(found(source)) == expected


def test_a_subscriber_without_handlers_is_a_warning_unless_they_are_only_wrong(found):
    source = """
    Subscriber("biling")
    @Subscriber("audit").handler("order")
    def audit(event): ...
    """
    assert ids(found(source)) == ["E110", "W101"]
    assert [each.is_serious() for each in checks.run_checks(tags=["eventbus"])] == [True, False]


@pytest.mark.parametrize("url", ["embedded://127.0.0.1:1", "memory://"])
@pytest.mark.parametrize(("deploy", "expected"), [(False, []), (True, ["E010", "I001"])])
def test_a_broker_that_forgets_is_refused_for_deployment(found, configure, url, deploy, expected):
    configure(URL=url)
    assert ids(found(deploy=deploy)) == expected


@pytest.mark.parametrize(("format", "expected"), [("spring", ["E011"]), ("cloudevents", [])])
def test_aggregates_on_one_topic_need_one_format(found, configure, format, expected):
    configure(AGGREGATES={"cart": {"TOPIC": "order", "FORMAT": format}})
    assert ids(found()) == expected


def test_aggregates_on_one_topic_need_one_kind_of_key(found, configure):
    configure(AGGREGATES={"cart": {"TOPIC": "order", "KEY_TYPE": "long"}})
    assert ids(found()) == ["E011"]


def test_a_misspelt_aggregate_in_the_settings(found, configure):
    configure(AGGREGATES={"orders": {"TOPIC": "orders.v1"}, "shipment": {}})
    assert found() == [
        'W001 EVENTBUS["default"]["AGGREGATES"] has "orders", to which no event or handler '
        'belongs. Did you mean "order"?'
    ]


def test_celerys_dangers_are_reported(found, celery_app):
    celery_app.conf.update(broker_url="memory://", task_always_eager=True)
    assert ids(found(TASK)) == ["E201", "W201"]


def test_the_manual_lists_exactly_the_ids_in_the_source():
    sources = "".join(path.read_text() for path in (ROOT / "eventbus").rglob("*.py"))
    manual = (ROOT / "docs/reference/checks.md").read_text()
    listed = re.findall(r"^\| `([EIW]\d{3})` \|", manual, re.MULTILINE)
    assert sorted(listed) == sorted(set(re.findall(r'"(?:eventbus\.)?([EIW]\d{3})"', sources)))


def test_checks_imports_and_migrate_connect_to_nothing(listeners, tmp_path, spawn):
    kafka, redis, nats, registry = (listeners.add() for _ in range(4))
    (tmp_path / "offline.py").write_text(f"""
from project.settings import *
EVENTBUS = {{
    "default": {{"URL": "kafka://{kafka}", "SERVICE": "shop", "TENANT_HEADER": "tenant"}},
    "embedded": {{"URL": "embedded://{kafka}", "SERVICE": "shop"}},
    "nats": {{"URL": "nats://{nats}", "SERVICE": "shop"}},
    "avro": {{
        "URL": "kafka://{kafka}",
        "SERVICE": "shop",
        "OPTIONS": {{"linger.ms": 5}},
        "SCHEMA_REGISTRY": {{"url": "http://{registry}"}},
        "AGGREGATES": {{"order": {{"FORMAT": "registry"}}}},
    }},
}}
""")
    script = """
import pkgutil, sys, django, eventbus
from importlib import import_module
from django.core.management import call_command
django.setup()
for module in pkgutil.walk_packages(eventbus.__path__, "eventbus."):
    import_module(module.name)
call_command("check")
call_command("migrate", skip_checks=False)
call_command("eventbus", "asyncapi")
print("Offline so far.")
sys.stdin.read()
from eventbus import publish
from project.orders.events import OrderCancelled
publish(OrderCancelled(order_id="o-1", reason=""), outbox=False)
"""
    variables = {
        "DJANGO_SETTINGS_MODULE": "offline",
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
        "DEMO_DIR": tmp_path,
        "DATABASE_URL": None,
        "REDIS_URL": f"redis://{redis}/0",
    }
    process = spawn([sys.executable, "-c", script], env=variables, stdin=subprocess.PIPE)
    process.wait_for_line("Offline so far.", 120)
    assert listeners.called() == []

    # The listeners do notice a client.
    process.popen.stdin.close()
    assert process.wait_until(listeners.called) == [kafka]
