"""The console's pages of sagas."""

import re
import time
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.test import Client

from eventbus import GiveUp
from eventbus.conf import get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.models import AffectedEvent, KeptEvent, OperatorAction
from eventbus.store.journal.entries import EventFacts, JournalEntry
from eventbus.store.journal.table import JournalTable
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.sagas.conftest import NAME, CheckoutSteps, Placed, Sent, Taken, history, kept, saga

SAGAS = f"{CONSOLE}sagas/"
CHECKOUT = f"{SAGAS}{NAME}/"
HOUR = timedelta(hours=1)


def client_with(*codenames):
    user = User.objects.create_user(f"user{User.objects.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    client = Client()
    client.force_login(user)
    return client


@pytest.fixture
def operator(bus):
    return client_with("view_console", "view_payloads", "operate")


@pytest.fixture
def checkout(own_sagas, bus):
    """One cancelled, one shipping and two paying, and a payment that has waited for two hours."""
    model = saga(CheckoutSteps)
    bus.deliver(Placed(sale="late"))
    bus.deliver(Taken(charge="c-stray", sale="stray"))
    bus.advance(2 * HOUR)
    bus.deliver(Sent(sale="late"))
    bus.deliver(Placed(sale="first", total=4242), Placed(sale="second"), Placed(sale="paid"))
    bus.deliver(Taken(sale="paid"), Sent(parcel="p-early", sale="first"))
    return model


def test_the_overview_counts_by_state_and_draws_the_transitions_seen(checkout, operator):
    checkout.objects.create(key="odd", state="packing")
    response = operator.get(SAGAS)
    text = text_of(response)

    for row in ("paying 2 first", "shipping 1 paid", "done 0", "cancelled finished 1 late"):
        assert row in text
    assert "packing Not declared 1 odd" in text
    assert "1 unmatched event , kept for over 1 h." in text
    assert "2 early events kept" in text
    assert re.findall(r"<title>(From .*?)</title>.*?>(\w+ \W\d)<", response.content.decode()) == [
        ("From the start to paying by placed", "placed \N{MULTIPLICATION SIGN}4"),
        ("From paying to shipping by paid", "paid \N{MULTIPLICATION SIGN}1"),
        ("From paying to cancelled by unpaid", "unpaid \N{MULTIPLICATION SIGN}1"),
    ]


@pytest.mark.django_db(databases=["default", "other"])
def test_the_consoles_first_page_tells_of_unmatched_events(checkout, operator):
    assert "The saga till.checkout has 1 unmatched event" in text_of(operator.get(CONSOLE))
    assert re.search("1 saga needs? a look", text_of(operator.get(CONSOLE)))


def test_a_states_sagas_are_listed_with_the_longest_there_first(checkout, operator):
    def keys(query):
        return re.findall(r"<code>(\w+)</code>", operator.get(CHECKOUT + query).content.decode())

    assert keys("?state=paying") == ["first", "second"]
    assert keys("") == ["paid", "second", "first", "late"]
    assert keys("?state=nowhere") == []


def test_an_instance_shows_its_timeout_history_and_early_events(checkout, operator):
    response = operator.get(f"{CHECKOUT}instance/?key=first")
    first, late = text_of(response), text_of(operator.get(f"{CHECKOUT}instance/?key=late"))

    assert "Timeout Due in" in first
    assert "placed sale.placed sale first" in first
    assert "parcel.sent parcel p-early" in first
    assert f'href="{CONSOLE}timeline/?q=first"' in response.content.decode()
    assert "unpaid Timeout paying → cancelled" in late
    assert "No step parcel.sent" in late
    assert "Not started" in text_of(operator.get(f"{CHECKOUT}instance/?key=stray"))


def test_fields_and_data_need_the_permission_for_payloads(checkout, operator):
    viewer = client_with("view_console")
    for key, secrets in [("first", ["4242", '"parcel":"p-early"']), ("late", ['"parcel":"p-1"'])]:
        shown, hidden = (
            text_of(each.get(f"{CHECKOUT}instance/?key={key}")) for each in (operator, viewer)
        )
        assert all(secret in shown and secret not in hidden for secret in secrets)
        assert "Discard" not in hidden


def test_discarding_an_event_is_confirmed_and_logged(checkout, operator):
    row = KeptEvent.objects.get(key="first")
    address = f"{CHECKOUT}early/discard/?id={row.pk}"
    assert client_with("view_console", "view_payloads").post(address).status_code == 403
    assert "Discard 1 early event?" in text_of(operator.get(address))
    assert len(kept()) == 2

    text = confirm(operator, address)

    assert "Discarded 1 early event of till.checkout." in text
    assert (kept(), history()[-1]) == (["charge.taken"], ("discarded", "paying", "paying"))
    assert OperatorAction.objects.values_list("by", "subscriber").get() == ("user0", NAME)
    assert AffectedEvent.objects.get().event_id == row.event_id
    assert "No such event is kept any more." in text_of(operator.post(address, follow=True))


def test_discarding_the_unmatched_takes_only_those_that_were_shown(checkout, operator):
    address = f"{CHECKOUT}early/discard/"
    shown = operator.get(address)
    assert "stray charge.taken" in text_of(shown)
    KeptEvent.objects.update(at="2020-01-01T00:00Z")

    confirm(operator, address, shown)

    assert kept() == ["parcel.sent"]


def test_a_failed_early_event_is_shown_and_can_be_retried(own_sagas, bus, operator):
    faults = [GiveUp("No such account.")] * 2

    @saga
    class Checkout(CheckoutSteps):
        def paid(self, event: Taken) -> None:
            if faults:
                raise faults.pop()
            self.goto("shipping")

    bus.production = True
    bus.deliver(Taken())
    bus.deliver(Placed())
    assert "A step has failed for 1 early event" in text_of(operator.get(SAGAS))
    assert "Failed GiveUp: No such account." in text_of(operator.get(f"{CHECKOUT}early/"))

    confirm(operator, f"{CHECKOUT}early/retry/?id={KeptEvent.objects.get().pk}")
    bus.drain()
    bus.replay()

    assert Checkout.objects.get().state == "shipping"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("nowhere/", 404),
        (f"{NAME}/instance/", 400),
        (f"{NAME}/instance/?key=%00", 400),
        (f"{NAME}/instance/?key={'x' * 256}", 400),
        (f"{NAME}/instance/?key=a%2Fb%3F&page=x&early=-1", 200),
        (f"{NAME}/?state=%00", 400),
        (f"{NAME}/early/discard/?id={10**30}", 400),
    ],
)
def test_a_wrong_address_is_refused(own_sagas, operator, path, status):
    saga(CheckoutSteps)
    assert operator.get(SAGAS + path).status_code == status


def test_a_saga_is_neither_rerun_nor_rebuilt(checkout):
    (config,) = subscriber_configs()
    handler = config.handlers[0].name
    for arguments in (["rebuild", config.name], ["rerun", handler, "--key", "first"]):
        with pytest.raises(CommandError, match="is a saga, whose steps run once"):
            call_command("eventbus", *arguments, "--yes")


def test_no_page_offers_to_rerun_or_rebuild_a_saga(checkout, operator, settings):
    more = {"JOURNAL_DAYS": 1, "OUTBOX_DATABASES": ["default"]}
    settings.EVENTBUS = {"default": settings.EVENTBUS["default"] | more}
    table, facts = JournalTable(get_connection()), EventFacts("e1", aggregate_id="first")
    table.insert([table.row_of(JournalEntry("done", time.time(), facts, NAME, f"{NAME}.sale"))])

    story = text_of(operator.get(f"{CONSOLE}timeline/", {"q": "first"}))
    subscriber = text_of(operator.get(f"{CONSOLE}subscribers/{NAME}/"))

    assert "Handled" in story and "Rerun" not in story
    assert "Seek" in subscriber and not re.search("Rerun|Rebuild", subscriber)
