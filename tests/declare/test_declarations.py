import dataclasses
import enum
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Literal

import msgspec
import pytest

from eventbus import Envelope, Event, RetryPolicy, Subscriber, handler, publish
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import aggregate_id_of
from eventbus.declare.registry import discover, resolve_all, subscribed_handlers

BOTH = ["order.paid", "order.placed"]
IMPORTS = """
import functools, typing
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Annotated, Any, Optional, Union
"""
postponed_or_not = pytest.mark.parametrize("postponed", [False, True], ids=["plain", "postponed"])


def only_handler():
    ((found,),) = subscribed_handlers().values()
    return found


@postponed_or_not
@pytest.mark.parametrize(
    ("annotation", "shape", "names"),
    [
        ("Placed", "event", ["order.placed"]),
        ("'Placed'", "event", ["order.placed"]),
        ("OrderEvent", "event", BOTH),
        ("Placed | Paid", "event", BOTH),
        ("Placed | OrderEvent", "event", BOTH),
        ("Union[Placed, 'Paid']", "event", BOTH),
        ("Annotated[Placed, 'a note']", "event", ["order.placed"]),
        ("Placed | Tombstone", "event", ["eventbus.tombstone", "order.placed"]),
        ("Change[dict]", "event", ["c", "d", "debezium.change", "r", "t", "u"]),
        ("Envelope[Placed]", "envelope", ["order.placed"]),
        ("Envelope['Placed']", "envelope", ["order.placed"]),
        ("Envelope[Placed | Paid]", "envelope", BOTH),
        ("Envelope[Placed] | Envelope[Paid]", "envelope", BOTH),
        ("Envelope[dict]", "envelope", None),
        ("Envelope[dict[str, Any]]", "envelope", None),
        ("Record", "record", None),
        ("list[Placed]", "event", ["order.placed"]),
        ("list['Placed']", "event", ["order.placed"]),
        ("typing.List[Placed | Paid]", "event", BOTH),
        ("Sequence[Envelope[OrderEvent]]", "envelope", BOTH),
        ("list[Envelope[dict]]", "envelope", None),
        ("list[Record]", "record", None),
    ],
)
def test_the_annotation_selects_what_a_handler_gets(declare, annotation, shape, names, postponed):
    batch = 5 if annotation.startswith(("list", "typing.List", "Sequence")) else None
    source = f"@billing.handler('order', batch={batch})\ndef f(it: {annotation}): ..."
    declare(IMPORTS + source, postponed=postponed)
    signature = only_handler().signature
    assert (signature.shape, signature.events and sorted(signature.events)) == (shape, names)


@postponed_or_not
@pytest.mark.parametrize(
    ("source", "name", "kind"),
    [
        ("def f(event: Placed, /, extra=1, *, more=2): ...", "shop.f", "thread"),
        ("async def f(event: Placed): ...", "shop.f", "async"),
        ("@transaction.atomic\ndef f(event: Placed): ...", "shop.f", "thread"),
        ("@shared_task\ndef f(event: Placed): ...", "shop.f", "celery"),
        ("@shared_task(bind=True)\ndef f(self, event: Placed): ...", "shop.f", "celery"),
        (
            "@shared_task(bind=True, autoretry_for=[OSError])\ndef f(self, event: Placed): ...",
            "shop.f",
            "celery",
        ),
        ("class A:\n def f(self, event: Placed): ...\nf = A().f", "shop.A.f", "thread"),
        ("class A:\n async def __call__(self, event: Placed): ...\nf = A()", "shop.A", "async"),
        (
            "async def g(rate, event: Placed): ...\nf = functools.partial(g, 19)",
            "shop.g",
            "async",
        ),
    ],
)
def test_any_callable_can_be_a_handler_and_is_returned(declare, source, name, kind, postponed):
    shop = declare(f"{IMPORTS}{source}\nsame = billing.handler('order')(f)", postponed=postponed)
    found = only_handler()
    assert shop.same is shop.f
    assert (found.name, found.policy.pool, [*found.signature.events]) == (
        name,
        kind,
        ["order.placed"],
    )


@pytest.mark.parametrize("annotation", ["Either", "Envelope[Either]", "Wrapped"])
def test_a_type_alias_stands_for_its_value(declare, annotation):
    declare(f"""
        from typing_extensions import TypeAliasType
        Either = TypeAliasType("Either", Placed | Paid)
        Wrapped = TypeAliasType("Wrapped", Envelope[Either])
        @billing.handler("order")
        def f(it: {annotation}): ...
    """)
    assert sorted(only_handler().signature.events) == BOTH


def test_a_task_that_is_a_handler_is_still_an_ordinary_task(declare):
    shop = declare("@billing.handler('order')\n@shared_task\ndef f(e: Placed): return e.total")
    event = shop.Placed(order_id="o-1", total=3)
    assert (shop.f(event), shop.f.apply([event]).get(), shop.f.name) == (3, 3, "shop.f")


def test_only_the_events_annotation_has_to_be_importable(declare):
    source = "@billing.handler('order')\ndef f(e: Placed, x: Absent = None) -> Absent: ..."
    declare(source, postponed=True)
    assert only_handler().name == "shop.f"


def test_a_subclass_that_is_imported_after_the_handler_still_reaches_it(declare):
    declare("""
        @billing.handler("order")
        def f(event: Placed): ...
        class Rushed(Placed, name="order.rushed", aliases="com.example.Rushed"): ...
    """)
    assert [*only_handler().signature.events] == [
        "order.placed",
        "order.rushed",
        "com.example.Rushed",
    ]


@postponed_or_not
@pytest.mark.parametrize(
    ("options", "definition", "code", "words"),
    [
        ("", "def f(): ...", "E110", "shop.f cannot be called with one argument"),
        ("", "def f(a: Placed, b): ...", "E110", "give any others defaults"),
        ("", "def f(event): ...", "E110", '"event" has no annotation'),
        ("", "def f(e: list[Placed]): ...", "E111", '@handler("order", batch=100)'),
        ("batch=5", "def f(e: Placed): ...", "E111", "or remove batch="),
        ("batch=5", "def f(e: list): ...", "E111", "Annotate it list[...]"),
        ("batch=5", "def f(e: typing.List): ...", "E111", "Annotate it list[...]"),
        ("", "def f(e: 'Absent'): ...", "E112", "name 'Absent' is not defined"),
        ("", "def f(e: dict): ...", "E113", "annotated dict, which is not an event"),
        ("", "def f(e: Optional[Placed]): ...", "E113", "which is not an event"),
        ("", "def f(e: Envelope): ...", "E113", "Envelope[dict] takes every event"),
        ("", "def f(e: Envelope[Record]): ...", "E113", "annotated Record"),
        ("", "def f(e: Envelope[Placed] | Paid): ...", "E113", "which is not an event"),
        ("dedupe=True", "async def f(e: Placed): ...", "E116", "cannot hold a Django transaction"),
        ("dedupe=True", "def f(e: Placed) -> Future[None]: ...", "E116", "idempotency_key"),
        ("", "def f(e: Placed): yield", "E117", "Remove the yield"),
        ("", "@shared_task\nasync def f(e: Placed): ...", "E117", "Celery would never await"),
    ],
)
def test_a_wrong_handler_is_explained(declare, options, definition, code, words, postponed):
    declare(f"{IMPORTS}@billing.handler('order', {options})\n{definition}", postponed=postponed)
    (error,) = resolve_all().errors
    assert (error.code, words in str(error)) == (code, True), error


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            "@billing.handler('customer')\ndef f(e: Placed): ...",
            'shop.f handles "customer", but its argument is annotated Placed, an event of "order". '
            'Change the decorator to @handler("order"), or annotate an event of "customer".',
        ),
        (
            "class Base(OrderEvent): ...\n@billing.handler('order')\ndef f(e: Base): ...",
            'shop.f would never run: neither Base nor a subclass of it is an event of "order" with '
            'a wire name. Declare one, as in class Base(..., aggregate="order", name="...").',
        ),
        (
            "Subscriber('billing')",
            'Subscriber("billing") is declared twice. Declare it once, and import it where it is '
            "needed.",
        ),
        (
            "@handler('order')\ndef f(e: Placed): ...",
            "shop.f is in no installed app, so it has no subscriber. Add its app to "
            'INSTALLED_APPS, or declare it with Subscriber("name").handler(...).',
        ),
        (
            "@billing.handler('order', name='a')\ndef f(e: Placed): ...\n"
            "@billing.handler('order', name='a')\ndef g(e: Paid): ...",
            'The subscriber "billing" has two handlers named "a". Give one of them its own name=.',
        ),
    ],
)
def test_nothing_runs_while_a_declaration_is_wrong(declare, source, text):
    declare(source)
    with pytest.raises(ConfigurationError) as raised:
        subscribed_handlers()
    assert str(raised.value) == text


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        (lambda: handler(Event), "in place of an aggregate type"),
        (lambda: handler("order", retries=3), 'has no option "retries". Did you mean "retry"?'),
        (lambda: handler("order", retry=3), "given retry=3. Give it a RetryPolicy"),
        (lambda: handler("order", on_failure="drop"), '"hold" or "skip" or "stop"'),
        (lambda: handler("order", batch=True), "a whole number above zero"),
        (lambda: handler("order", timeout=0), "seconds, above zero"),
        (lambda: handler("order", timeout=float("inf")), "seconds, above zero"),
        (lambda: handler("order", rate="0/s"), 'such as "100/s"'),
        (lambda: handler("order", name="a\nb"), "text of up to 200 characters"),
        (lambda: Subscriber("my app"), "'my app' cannot name a subscriber"),
        (lambda: Subscriber("a", concurrency=0), 'Subscriber("a") was given concurrency=0'),
        (lambda: Subscriber("a", start=datetime.fromisoformat("2030-01-01")), "with a time zone"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(only_own_declarations, declaration, words):
    with pytest.raises(ConfigurationError) as raised:
        declaration()
    assert words in str(raised.value)
    assert resolve_all().handlers == {}


@pytest.mark.parametrize("target", ["'text'", "classmethod(print)"])
def test_what_is_not_a_function_is_a_mistake_and_not_a_crash(declare, target):
    with pytest.raises(ConfigurationError, match="which cannot be called"):
        declare(f"billing.handler('order')({target})")


def test_every_installed_apps_handlers_are_found(only_own_declarations, tmp_path, request):
    sources = {
        "found_sales/events.py": "from eventbus import Event\n"
        "class Sold(Event, aggregate='found_sale', name='sold'): ...",
        "found_stock/handlers/__init__.py": "from . import more",
        "found_stock/handlers/more.py": "from eventbus import *\n"
        "Subscriber('found_stock', concurrency=3, dedupe=True, retry=RetryPolicy(attempts=2))\n"
        "@handler('found_sale')\ndef second(event: Event): ...\n"
        "@handler('found_sale', dedupe=False, rate='30/m')\ndef first(event: Event): ...",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    request.getfixturevalue("monkeypatch").syspath_prepend(tmp_path)
    request.getfixturevalue("settings").INSTALLED_APPS = ["found_stock", "found_sales"]
    discover()

    second, first = subscribed_handlers()["found_stock"]
    assert (second.name, [*second.signature.events]) == (
        "found_stock.handlers.more.second",
        ["sold"],
    )
    assert (second.subscriber.concurrency, second.policy.retry) == (3, RetryPolicy(attempts=2))
    assert (second.dedupe, first.dedupe, first.policy.rate) == (True, False, 0.5)


class Colour(enum.Enum):
    RED = "red"


class Line(msgspec.Struct, frozen=True):
    price: Decimal


@dataclasses.dataclass
class Address:
    city: str


class Sampled(Event, aggregate="sample", key="id", name="sampled"):
    id: uuid.UUID | int
    amount: Decimal = Decimal("0.10")
    at: datetime = datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)
    day: date = date(2030, 1, 2)
    hour: time = time(3, 4)
    span: timedelta = timedelta(days=1, microseconds=1)
    colour: Colour = Colour.RED
    side: Literal["left", "right"] = "left"
    lines: tuple[Line, ...] = (Line(Decimal("1E+2")),)
    address: Address | None = None
    counts: dict[int, frozenset[str]] = {}
    raw: bytes = b"\x00\xff"
    big: int = 2**70
    text: str = "na\u00efve \U0001f4e6 \x00"


def test_every_field_type_survives_the_trip_to_a_handler(bus, only_own_declarations):
    received = []

    @Subscriber("samples").handler("sample")
    def receive(envelope: Envelope[Sampled]):
        received.append((envelope.aggregate_id, repr(envelope.event)))

    event = Sampled(id=uuid.UUID(int=1), address=Address("Oslo"), counts={1: frozenset("a")})
    publish(event)
    bus.drain()
    assert received == [("00000000-0000-0000-0000-000000000001", repr(event))]


def test_an_event_is_frozen_and_takes_only_keywords():
    with pytest.raises(AttributeError, match="immutable"):
        Sampled(id=1).id = 2
    with pytest.raises(TypeError, match="positional"):
        Sampled(1)


def test_a_key_of_zero_is_still_a_key():
    assert aggregate_id_of(Sampled(id=0)) == "0"


@pytest.mark.parametrize(
    ("bases", "words"),
    [
        ("OrderEvent", "shop.Odd has no wire name."),
        ("Placed", "shop.Odd has no wire name."),
        ("Event, name='odd'", "shop.Odd belongs to no aggregate."),
    ],
)
def test_an_incomplete_event_cannot_be_published(declare, bases, words):
    shop = declare(f"class Odd({bases}):\n    order_id: str")
    with pytest.raises(ConfigurationError, match=words):
        publish(shop.Odd(order_id="o-1"))


@pytest.mark.parametrize("options", ["name=''", "name=7", "aliases=[None]", "aliases=7", "key=id"])
def test_an_events_names_must_be_text(declare, options):
    with pytest.raises(TypeError, match="The event class Odd was given"):
        declare(f"class Odd(OrderEvent, {options}): ...")


def test_a_misspelt_class_option_is_named(declare):
    with pytest.raises(TypeError, match=r'Odd has no option "agregate"\. Did you mean "aggregate"'):
        declare("class Odd(Event, agregate='order'): ...")
