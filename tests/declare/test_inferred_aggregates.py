"""`@handler` with no aggregate, and annotations that span several."""

import io
import json

import pytest
from django.core import checks
from django.core.management import call_command

from eventbus import Subscriber, handler
from eventbus.conf import get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.registry import resolve_all, subscribed_handlers
from eventbus.declare.subscribers import declared
from eventbus.models import KnownHandler
from eventbus.operations.actions.topics import topics_in_use
from eventbus.store import known_handlers

EVENTS = """
import functools, msgspec
from collections.abc import Sequence
from typing import Annotated, Any, Union

class Audited(Event): ...

class Sent(Audited, aggregate="shipment", key="shipment_id", name="shipment.sent"):
    shipment_id: str

class Refunded(Audited, aggregate="payment", name="payment.refunded"): ...

class Customer(Event, aggregate="customer"):
    id: int

class Row(msgspec.Struct):
    id: int

Either = Placed | Sent
"""
PLACED, SENT = {"order": ["order.placed"]}, {"shipment": ["shipment.sent"]}
TOMBSTONE = "eventbus.tombstone"
AUDIT = "@billing.handler\ndef audit(event: Placed | Sent): ..."


def taken():
    (handlers,) = subscribed_handlers().values()
    return {each.aggregate: sorted(each.signature.events) for each in handlers}


def output_of(*arguments):
    call_command("eventbus", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue()


@pytest.mark.parametrize("postponed", [False, True], ids=["plain", "postponed"])
@pytest.mark.parametrize(
    ("annotation", "events"),
    [
        ("Placed", PLACED),
        ("OrderEvent", {"order": ["order.paid", "order.placed"]}),
        ("Sent | Placed", PLACED | SENT),
        ("Union[Placed, 'Sent']", PLACED | SENT),
        ("'Either'", PLACED | SENT),
        ("Annotated[Either, 'a note']", PLACED | SENT),
        ("Envelope[Either]", PLACED | SENT),
        ("Envelope[Placed] | Envelope[Sent]", PLACED | SENT),
        ("list[Either]", PLACED | SENT),
        ("Sequence[Envelope[Either]]", PLACED | SENT),
        ("Audited", {"payment": ["payment.refunded"]} | SENT),
        ("Audited | Sent", {"payment": ["payment.refunded"]} | SENT),
        (
            "Tombstone | Either",
            {"order": [TOMBSTONE, "order.placed"], "shipment": [TOMBSTONE, "shipment.sent"]},
        ),
        ("Change[Customer] | Sent", {"customer": ["c", "d", "debezium.change", *"rtu"]} | SENT),
    ],
)
def test_the_annotation_names_the_aggregates(declare, annotation, events, postponed):
    options = "(batch=5)" if annotation.startswith(("list", "Sequence")) else ""
    declare(f"{EVENTS}@billing.handler{options}\ndef f(it: {annotation}): ...", postponed=postponed)
    assert taken() == events


@pytest.mark.parametrize("decorator", ["billing.handler", "billing.handler()"])
@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("async def f(event: Either): ...", "async"),
        ("@shared_task(bind=True)\ndef f(self, event: Either): ...", "celery"),
        ("def g(extra, event: Either): ...\nf = functools.partial(g, 1)", "thread"),
        ("class F:\n    def __call__(self, event: Either): ...\nf = F()", "thread"),
        ("class F:\n    def g(self, event: Either): ...\nf = F().g", "thread"),
    ],
)
def test_any_callable_is_returned_as_it_was(declare, celery_app, decorator, source, kind):
    shop = declare(f"{EVENTS}{source}\nsame = {decorator}(f)")
    assert not celery_app.finalized
    assert shop.same is shop.f
    assert taken() == PLACED | SENT
    assert {each.policy.pool for each in subscribed_handlers()["billing"]} == {kind}


def test_the_plain_decorator_takes_both_forms(only_own_declarations):
    assert handler(print) is handler(dedupe=True)(print) is print
    assert [(each.subscriber, each.aggregate, each.options) for each in declared.handlers] == [
        (None, None, {}),
        (None, None, {"dedupe": True}),
    ]


def test_a_subclass_of_another_aggregate_that_is_imported_later_is_included(declare):
    declare("""
        @billing.handler
        def f(event: Placed): ...
        class Quoted(Placed, aggregate="quote", name="quote.made"): ...
    """)
    assert taken() == PLACED | {"quote": ["quote.made"]}


@pytest.mark.parametrize(
    ("annotation", "code", "words"),
    [
        ("Record", "E119", "its decorator names none, and Record may belong to any. Name it in"),
        ("Envelope[dict[str, Any]]", "E119", "Envelope[dict] may belong"),
        ("Event", "E119", "Event may belong"),
        ("Tombstone", "E119", "Tombstone may belong"),
        ("Change", "E119", "Change[dict] may belong"),
        ("Change[Row] | Placed", "E119", "Change[Row] may belong"),
        ("Placed | None", "E113", "NoneType, which is not an event"),
        ("Customer | Placed", "E115", "neither Customer nor a subclass of it is an event of"),
        ("list[Placed]", "E111", "Change the decorator to @handler(batch=100)"),
        ("'Absent'", "E112", "name 'Absent' is not defined"),
    ],
)
def test_an_annotation_that_does_not_tell(declare, annotation, code, words):
    declare(f"{EVENTS}@billing.handler\ndef f(it: {annotation}): ...")
    (error,) = resolve_all().errors
    assert error.code == code
    assert "shop.f" in error.problem and words in str(error)


def test_a_named_aggregate_still_refuses_the_events_of_another(declare):
    declare(f"{EVENTS}@billing.handler('order')\ndef f(it: Either): ...")
    (error,) = resolve_all().errors
    assert error.fix.endswith("To handle several aggregates, write @handler with none.")


@pytest.mark.parametrize("given", ["Placed", "Either", "Union[Placed, Sent]", "['order']", "''"])
def test_events_in_place_of_the_aggregate_are_refused_at_once(declare, given):
    with pytest.raises(ConfigurationError, match="in place of an aggregate type"):
        declare(f"{EVENTS}@billing.handler({given})\ndef f(it: Placed): ...")


def test_a_wrong_option_names_the_decorator_as_written(only_own_declarations):
    with pytest.raises(ConfigurationError, match=r'^@handler has no option "retries"'):
        Subscriber("audit").handler(retries=3)


def test_a_second_handler_of_its_name_is_refused_once(declare):
    declare(f"{EVENTS}{AUDIT}\n{AUDIT}")
    assert [error.code for error in resolve_all().errors] == ["E123"]


@pytest.mark.parametrize("aggregates", [{}, {"shipment": {"TOPIC": "order"}}], ids=["two", "one"])
def test_it_is_one_handler_on_one_topic_or_two(declare, configure, aggregates):
    configure(AGGREGATES=aggregates)
    declare(EVENTS + AUDIT.replace("handler", "handler(debounce=1)"))
    (config,) = subscriber_configs()
    assert [each.name for each in config.handlers] == ["shop.audit"]
    assert [len(own) for own in config.topics.values()] == [1] * (2 - len(aggregates))
    assert checks.run_checks(tags=["eventbus"]) == []


def test_the_table_of_handlers_and_the_plan_of_topics_have_each_topic(declare, configure):
    declare(EVENTS + AUDIT)
    assert [line.split() for line in output_of("handlers").splitlines()[2:]] == [
        ["billing", "order", "shop.audit", "order.placed", "thread"],
        ["billing", "shipment", "shop.audit", "shipment.sent", "thread"],
    ]
    assert topics_in_use(get_connection()) == {"order": ["shop.audit"], "shipment": ["shop.audit"]}


def test_asyncapi_has_an_operation_for_each_aggregate(declare, configure):
    declare(EVENTS + AUDIT)
    operations = json.loads(output_of("asyncapi"))["operations"]
    assert {name: each["messages"] for name, each in operations.items()} == {
        "shop.audit.order": [{"$ref": "#/channels/order/messages/order.placed"}],
        "shop.audit.shipment": [{"$ref": "#/channels/shipment/messages/shipment.sent"}],
    }


def test_the_lock_file_has_its_events_of_each_aggregate(declare, configure, tmp_path):
    declare(EVENTS + AUDIT)
    output_of("contracts", "write", str(tmp_path / "lock"))
    events = json.loads((tmp_path / "lock").read_text())["events"]
    handled = [each["name"] for each in events if "handled_by" in each]
    assert handled == ["order.placed", "shipment.sent"]


@pytest.mark.django_db
def test_f49_its_move_to_another_subscriber_is_noticed(declare, configure):
    def start(name):
        known_handlers.register(name, f"shop.{name}", subscribed_handlers(), get_connection())

    declare(EVENTS + AUDIT)
    start("billing")
    assert KnownHandler.objects.count() == 1
    declared.handlers.clear()
    declared.subscribers.clear()
    declare(EVENTS + AUDIT.replace("billing", "Subscriber('other')"))
    with pytest.raises(ConfigurationError, match=r'"billing"\).handler\(name="shop.audit"\)'):
        start("other")
