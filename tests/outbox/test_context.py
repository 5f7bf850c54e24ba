"""`event_context`, and what an event inherits from a handler or a transaction."""

import asyncio
import contextvars
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy

from eventbus import (
    Envelope,
    Event,
    GiveUp,
    Record,
    Subscriber,
    apublish,
    event_context,
    publish,
    publish_many,
    schedule,
)
from eventbus.conf import configuration_errors
from tests.acceptance.site import Site, cloud_event
from tests.waiting import wait_until

HOUR = timedelta(hours=1)
ACME = {"tenant": "acme", "locale": "de", "secret": "s3"}
calls = []


class Ordered(Event, aggregate="meal", key="table", name="meal.ordered"):
    table: str = "t-1"


class Billed(Event, aggregate="bill", key="table", name="bill.made"):
    table: str = "t-1"


class Rollback(Exception):
    pass


def note_tenant(get_response):
    def middleware(call):
        calls.append(call.tenant)
        with event_context(headers={"via": "middleware"}):
            return get_response(call)

    return middleware


@pytest.fixture
def configure(settings):
    def configure(alias="default", **options):
        base = {"URL": f"memory://{alias}", "SERVICE": "diner"}
        settings.EVENTBUS = {**settings.EVENTBUS, alias: base | options}

    configure(TENANT_HEADER="tenant", PROPAGATE_HEADERS=["locale"])
    return configure


@pytest.fixture
def on(configure, only_own_declarations):
    return Subscriber("diner").handler


def own_headers(bus):
    """Of each published event, the headers that are not the format's."""
    return [
        {name: text.decode() for name, text in record.headers if not name.startswith(("ce_", "co"))}
        for record in bus.records
    ]


def correlation_ids(bus):
    return [dict(r.headers).get("ce_correlationid", b"").decode() or None for r in bus.records]


def test_contexts_nest_and_the_calls_own_headers_win(bus):
    with event_context(headers={"tenant": "acme", "locale": "de"}, correlation_id="r-1"):
        with pytest.raises(Rollback), event_context(headers={"Locale": "fr"}, correlation_id=""):
            publish(Ordered())
            raise Rollback
        with event_context(correlation_id=uuid.UUID(int=7)):
            publish_many([Ordered()], headers={"TENANT": "bijou"})
        publish(Ordered())
    publish(Ordered())

    assert own_headers(bus) == [
        {"tenant": "acme", "Locale": "fr"},
        {"TENANT": "bijou", "locale": "de"},
        {"tenant": "acme", "locale": "de"},
        {},
    ]
    assert correlation_ids(bus) == ["r-1", "00000000-0000-0000-0000-000000000007", "r-1", None]


def test_a_context_keeps_its_own_copy_in_plain_text(configure, on, bus):
    configure(TENANT_HEADER="tenant", AGGREGATES={"meal": {"FORMAT": "eventuate"}})
    seen = []

    @on("meal")
    def note(envelope: Envelope[Ordered]):
        seen.append((envelope.tenant, envelope.headers["title"], envelope.correlation_id))

    headers = {"tenant": mark_safe("acme"), "title": gettext_lazy("Soup")}
    with event_context(headers=headers, correlation_id=mark_safe("r-1")):
        headers["tenant"] = "changed"
        publish(Ordered())
    bus.drain()
    assert seen == [("acme", "Soup", "r-1")]


def test_a_wrong_context_is_refused_where_it_is_made():
    with pytest.raises(TypeError, match='The header "tenant" must be a str, not int'):
        event_context(headers={"tenant": 7})
    with pytest.raises(TypeError, match="headers must be a dictionary, not str"):
        event_context(headers="acme")
    with pytest.raises(TypeError, match="correlation_id must be a str, not bytes"):
        event_context(correlation_id=b"r-1")


def test_each_task_has_its_own_context(bus):
    shared = event_context(headers={"locale": "de"})

    async def request(tenant, barrier):
        with shared, event_context(headers={"tenant": tenant}):
            await barrier.wait()
            await apublish(Ordered(table=tenant))

    async def both():
        barrier = asyncio.Barrier(2)
        await asyncio.gather(request("a", barrier), request("b", barrier))

    async_to_sync(both)()
    found = {r.key: own for r, own in zip(bus.records, own_headers(bus), strict=True)}
    assert found == {b"a": {"tenant": "a", "locale": "de"}, b"b": {"tenant": "b", "locale": "de"}}


@pytest.mark.django_db(transaction=True)
def test_a_thread_has_its_own_context_unless_it_is_given_a_copy(bus):
    entered, published = threading.Event(), threading.Event()

    def other_request():
        with event_context(headers={"tenant": "other"}):
            entered.set()
            published.wait(30)

    def work():
        publish(Ordered(), outbox=False)

    with ThreadPoolExecutor() as pool, event_context(headers={"tenant": "acme"}):
        pool.submit(other_request)
        entered.wait(30)
        work()
        pool.submit(contextvars.copy_context().run, work).result()
        published.set()
    assert own_headers(bus) == [{"tenant": "acme"}, {"tenant": "acme"}]


@pytest.mark.parametrize("kind", ["thread", "dedupe", "async", "celery", "record", "batch"])
def test_a_handler_passes_on_the_tenant_and_the_listed_headers(on, bus, celery_app, kind):
    def bill(event: Ordered):
        publish(Billed())
        schedule(Billed(), delay=HOUR)

    async def coroutine(event: Ordered):
        await asyncio.create_task(apublish(Billed()))
        await apublish(Billed())

    def raw(record: Record):
        bill(None)

    def batch(events: list[Ordered]):
        bill(None)

    targets = {"async": coroutine, "celery": celery_app.task(bill), "record": raw, "batch": batch}
    options = {"dedupe": {"dedupe": True}, "batch": {"batch": 10}}
    on("meal", **options.get(kind, {}))(targets.get(kind, bill))
    with event_context(headers=ACME, correlation_id="r-1"):
        publish(Ordered())
    with event_context(
        headers={"tenant": "of the test", "more": "x"}, correlation_id="of the test"
    ):
        bus.advance(HOUR)

    assert own_headers(bus)[1:] == [{"tenant": "acme", "locale": "de"}] * 2
    assert correlation_ids(bus)[1:] == ["r-1", "r-1"]


def test_a_handlers_own_context_outranks_what_it_inherits(on, bus):
    seen = []

    @on("meal")
    def bill(event: Ordered):
        with event_context(headers={"tenant": ""}, correlation_id="c-2"):
            publish(Billed())

    @on("bill")
    def note(envelope: Envelope[Billed]):
        seen.append((envelope.tenant, envelope.headers["locale"], envelope.correlation_id))
        seen.append(envelope.causation_id)

    first = publish(Ordered(), headers=ACME)
    bus.drain()
    assert seen == [(None, "de", "c-2"), first]


def test_a_batch_passes_on_its_causes_headers_or_else_those_that_all_share(on, bus):
    @on("meal", batch=10)
    def bill(events: list[Ordered]):
        publish_many(Billed(table=table) for table in ("t-1", "t-2", "all", "again"))

    publish(Ordered(table="t-1"), headers={"tenant": "acme", "locale": "de"})
    publish(Ordered(table="t-2"), headers={"tenant": "acme", "locale": "fr"})
    bus.drain()
    assert own_headers(bus)[2:] == [
        {"tenant": "acme", "locale": "de"},
        {"tenant": "acme", "locale": "fr"},
        {"tenant": "acme"},
        {"tenant": "acme"},
    ]


def test_a_replay_passes_on_the_tenant_of_the_stored_event(on, bus):
    bus.production, broken = True, [True]

    @on("meal")
    def bill(event: Ordered):
        if broken:
            raise GiveUp
        publish(Billed())

    bus.deliver(Ordered(), headers=ACME)
    broken.clear()
    bus.replay()
    assert own_headers(bus) == [{"tenant": "acme", "locale": "de"}]


def test_middleware_is_told_the_tenant_and_may_open_a_context(configure, on, bus):
    configure(TENANT_HEADER="tenant", MIDDLEWARE=[f"{__name__}.note_tenant"])
    calls.clear()

    @on("meal", dedupe=True, batch=1)
    def bill(events: list[Ordered]):
        publish(Billed())

    bus.deliver(Ordered(), headers=ACME)
    bus.deliver(Ordered())
    assert calls == ["acme", None]
    assert own_headers(bus) == [{"tenant": "acme", "via": "middleware"}, {"via": "middleware"}]


def test_without_the_settings_nothing_is_a_tenant_and_nothing_is_passed_on(configure, on, bus):
    configure()
    tenants = []

    @on("meal")
    def bill(envelope: Envelope[Ordered]):
        tenants.append(envelope.tenant)
        publish(Billed())

    bus.deliver(Ordered(), headers=ACME)
    assert (tenants, own_headers(bus)) == ([None], [{}])


@pytest.mark.parametrize(
    ("options", "headers"), [({"TENANT_HEADER": "x-org"}, {"x-org": "acme"}), ({}, {})]
)
def test_another_connections_settings_say_what_it_inherits(configure, on, bus, options, headers):
    configure("partner", **options)

    @on("meal")
    def bill(event: Ordered):
        publish(Billed(), connection="partner")

    bus.deliver(Ordered(), headers=ACME)
    assert own_headers(bus) == [headers]


def check_one_id_for_each_transaction(bus):
    @transaction.atomic
    def request():
        first = publish(Ordered())
        with pytest.raises(Rollback), transaction.atomic():
            publish(Ordered())
            raise Rollback
        with transaction.atomic():
            publish(Billed())
        schedule(Billed(), delay=HOUR)
        return first

    with pytest.raises(Rollback), transaction.atomic():
        publish(Ordered())
        raise Rollback
    one, two = request(), request()
    publish(Ordered())
    assert correlation_ids(bus) == [one, one, two, two, None]
    bus.advance(HOUR)
    assert sorted(correlation_ids(bus)[5:]) == sorted([one, two])


@pytest.mark.django_db(transaction=True)
def test_the_events_of_a_transaction_share_the_first_ones_id(bus):
    check_one_id_for_each_transaction(bus)


def test_inside_a_tests_transaction_the_outermost_atomic_block_counts(bus):
    check_one_id_for_each_transaction(bus)


@pytest.mark.django_db(transaction=True)
def test_a_commit_by_hand_ends_the_shared_id(bus):
    transaction.set_autocommit(False)
    try:
        one, _ = publish(Ordered()), publish(Ordered())
        connection.commit()
        two = publish(Ordered())
        connection.commit()
    finally:
        transaction.set_autocommit(True)
    assert correlation_ids(bus) == [one, one, two]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"TENANT_HEADER": ""}, "1 to 200 ASCII characters"),
        ({"TENANT_HEADER": "the tenant"}, "without spaces"),
        ({"TENANT_HEADER": True}, "Expected `str | None`, got `bool`"),
        ({"TENANT_HEADER": "ce_source"}, '["TENANT_HEADER"] names "ce_source", which eventbus'),
        ({"PROPAGATE_HEADERS": "locale"}, "Expected `list`, got `str`"),
        ({"PROPAGATE_HEADERS": ["locale", "a\n"]}, "1 to 200 ASCII characters"),
        ({"PROPAGATE_HEADERS": ["Correlation-ID"]}, "passed on with no setting"),
    ],
)
def test_a_wrong_setting_is_named(configure, options, text):
    configure(**options)
    (error,) = configuration_errors()
    assert text in str(error)


HANDLERS = """
from datetime import timedelta
from asgiref.sync import sync_to_async
from eventbus import event_context, publish, schedule

def following(envelope):
    event, headers = envelope.event, envelope.headers
    note(f"{envelope.tenant},{headers.get('locale')},{envelope.correlation_id}", event)
    return Stepped(order_id=event.order_id, step=event.step + 1)

@handler("order")
def in_thread(envelope: Envelope[Stepped]) -> None:
    if envelope.event.step == 0:
        publish(following(envelope))
    elif envelope.event.step == 3:
        following(envelope)

@handler("order")
@shared_task
def in_worker(envelope: Envelope[Stepped]) -> None:
    if envelope.event.step == 1:
        schedule(following(envelope), delay=timedelta(0))

@handler("order")
async def in_coroutine(envelope: Envelope[Stepped]) -> None:
    if envelope.event.step == 2:
        with event_context(headers={"locale": "fr"}):
            await asyncio.get_running_loop().run_in_executor(None, publish, following(envelope))
"""


@pytest.mark.slow
def test_the_context_crosses_kafka_a_celery_worker_and_a_schedule(
    tmp_path, kafka, postgres_url, redis_server, spawn
):
    site = Site(tmp_path / "site", spawn, kafka.url, postgres_url, redis_server.url)
    kafka.create_topic(site.topic)
    site.install(HANDLERS, TENANT_HEADER="tenant", PROPAGATE_HEADERS=["locale"])
    key, value, headers = cloud_event("o-1", 0)
    site.produce_raw([(key, value, [*headers, ("tenant", b"acme"), ("locale", b"de")])])
    site.worker()
    site.consume()

    wait_until(lambda: len(site.notes()) == 4, 120)
    assert [note.label for note in site.notes()] == [
        "acme,de,None",
        "acme,de,o-1-0",
        "acme,de,o-1-0",
        "acme,fr,o-1-0",
    ]
