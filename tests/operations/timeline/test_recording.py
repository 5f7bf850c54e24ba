"""What `trace` says of each thing that can happen to an event."""

import threading

import pytest
from django.core.management import CommandError
from django.db import OperationalError

from eventbus import publish, publish_many
from eventbus.executors import jobs
from eventbus.models import DeadLetter, JournalGap, JournalRow, OutboxRow
from eventbus.store.journal import writer
from eventbus.store.journal.table import JournalTable
from tests.waiting import wait_until


def history(delivery):
    return [(each["outcome"], each["error"]) for each in delivery["history"]]


def test_a_story_follows_causes_across_aggregates_and_holds_no_payload(site):
    shop = site.declare("""
        @billing.handler("order")
        def ship(event: Placed):
            publish(Shipped(shipment_id=f"s-{event.order_id}"))

        @Subscriber("mail").handler("shipment")
        async def tell(event: Shipped):
            await apublish(Paid(order_id="o-9"))
    """)
    placed = publish(shop.Placed(order_id="o-1", total=987654321))
    publish(shop.Paid(order_id="o-2"))
    site.run_until_idle()

    first, second, third = site.trace("order", "o-1")
    assert [
        (e["type"], e["aggregate_type"], e["aggregate_id"]) for e in (first, second, third)
    ] == [
        ("order.placed", "order", "o-1"),
        ("shipment.sent", "shipment", "s-o-1"),
        ("order.paid", "order", "o-9"),
    ]
    assert (first["id"], first["causation_id"], second["causation_id"]) == (placed, None, placed)
    assert (third["causation_id"], third["correlation_id"]) == (second["id"], placed)
    assert site.outcomes() == [
        ("order.placed", "ship", "done", 1),
        ("shipment.sent", "tell", "done", 1),
    ]
    assert (third["deliveries"], third["passed_over_by"]) == ([], ["billing"])
    assert site.stderr == ""
    assert site.trace(placed) == site.trace(third["id"]) == [first, second, third]
    assert site.trace("shipment", "s-o-1") == [second, third]
    assert site.trace("shipment", "o-1") == []
    lines = site.command("trace", "order", "o-1").splitlines()
    assert [len(each) - len(each.lstrip()) for each in lines if "published" in each] == [0, 4, 8]
    assert not any(b"987654321" in bytes(row.document) for row in JournalRow.objects.all())


def test_each_call_has_its_own_duration_in_a_thread_a_coroutine_or_a_future(site):
    shop = site.declare("""
        @billing.handler("order")
        def plain(event: Placed):
            time.sleep(event.total / 10)

        @Subscriber("a").handler("order")
        async def coroutine(event: Placed):
            await asyncio.sleep(event.total / 10)

        @Subscriber("b").handler("order")
        def later(event: Placed):
            threading.Timer(event.total / 10, (future := Future()).set_result, [None]).start()
            return future
    """)
    publish_many(shop.Placed(order_id="o-1", total=int(n == 30)) for n in range(31))
    site.drain()
    site.run_until_idle()

    story = site.trace("order", "o-1")
    assert [len(event["deliveries"]) for event in story] == [3] * 31
    assert [event["offset"] for event in story] == list(range(31))
    assert [each["seconds"] >= 0.099 for each in story[-1]["deliveries"]] == [True] * 3


def test_retries_a_dead_letter_and_its_replay_are_one_history(site):
    site.declare("""
        @billing.handler("order", retry=QUICKLY)
        def charge(event: Placed | Paid):
            if isinstance(event, Placed) and not calls:
                raise ValueError("No tax rate")
    """)
    site.send("o-1", "e1")
    site.send("o-1", "e2", "order.paid")
    site.run_until_idle()
    assert site.outcomes() == [
        ("order.placed", "charge", "failed", 3),
        ("order.paid", "charge", "held", 0),
    ]
    (dead,) = site.trace("e1")[0]["deliveries"]
    assert (dead["error"], dead["dead_letter"]) == (
        "ValueError: No tax rate",
        DeadLetter.objects.get(state="failed").pk,
    )

    site.command("dead-letters", "replay", "--all")
    assert site.outcomes()[0] == ("order.placed", "charge", "replaying", 3)
    site.module.calls.append("mended")
    site.run_until_idle()

    assert site.outcomes() == [
        ("order.placed", "charge", "done", 4),
        ("order.paid", "charge", "done", 1),
    ]
    (done,) = site.trace("e1")[0]["deliveries"]
    error = "ValueError: No tax rate"
    assert history(done) == [("retrying", error)] * 2 + [("failed", error), ("done", None)]
    assert done["error"] is None
    assert "Replayed 1 dead letter (shop.charge)" in site.command("trace", "order", "o-1")


def test_an_edited_replay_and_a_rerun_belong_to_the_same_event(site):
    site.declare("""
        @billing.handler("order", dedupe=True)
        def charge(event: Placed):
            if not event.total and not calls:
                raise GiveUp("No total")
            calls.append(event)
    """)
    site.send("o-1", "e1")
    site.run_until_idle()
    data = '{"order_id": "o-1", "total": 5}'
    site.command("dead-letters", "replay", DeadLetter.objects.get().pk, "--data", data)
    assert site.outcomes() == [("order.placed", "charge", "replaying", 1)]
    site.run_until_idle()
    assert site.outcomes() == [("order.placed", "charge", "done", 2)]

    site.command("rerun", "shop.charge", "--key", "o-1", "--yes")
    site.start(monitor=True)
    site.await_outcomes(("order.placed", "charge", "done", 3))


def test_a_discarded_event_stays_in_the_story(site):
    site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            raise GiveUp("No")
    """)
    site.send("o-1", "e1")
    site.run_until_idle()
    site.command("dead-letters", "discard", "--all")
    assert site.outcomes() == [("order.placed", "charge", "discarded", 1)]
    site.run_until_idle()

    assert not DeadLetter.objects.exists()
    assert site.outcomes() == [("order.placed", "charge", "discarded", 1)]


@pytest.mark.parametrize(
    ("body", "outcome", "attempts"),
    [("raise RetryAfter(600)", "retrying", 1), ("gate.wait(60)", "running", 0)],
)
def test_a_stuck_event_shows_with_those_that_wait_behind_it(
    site, monkeypatch, body, outcome, attempts
):
    monkeypatch.setattr(jobs, "HUNG_AFTER", 0.05)
    site.declare(f"""
        @billing.handler("order")
        def charge(event: Placed | Paid):
            {body}
    """)
    site.send("o-1", "e1")
    site.send("o-1", "e2", "order.paid")
    site.start()

    site.await_outcomes(
        ("order.placed", "charge", outcome, attempts), ("order.paid", "charge", "waiting", 0)
    )
    site.send("o-1", "e3", "order.paid")
    wait_until(lambda: len(site.outcomes()) == 3)
    assert history(site.trace("e2")[0]["deliveries"][0]) == [("waiting", None)]


def test_a_deferral_is_no_attempt_and_no_error_and_a_long_run_of_them_is_thinned(site):
    site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            calls.append(event)
            if event.order_id == "o-2" or len(calls) <= 40:
                raise Defer(600 if event.order_id == "o-2" else 0.001)
    """)
    site.send("o-1", "e1")
    site.start()
    site.await_outcomes(("order.placed", "charge", "done", 1))
    site.send("o-2", "e2")
    site.await_outcomes(("order.placed", "charge", "deferred", 0), id="o-2")

    (delivery,) = site.trace("e1")[0]["deliveries"]
    assert history(delivery) == [("deferred", None)] * 12 + [("done", None)]
    assert "deferred, next try 10 min later" in site.command("trace", "order", "o-2")


def test_debounce_supersedes_all_but_the_newest(site):
    site.declare("""
        @billing.handler("order", debounce=0.2)
        def reindex(event: Placed):
            pass
    """)
    for number in range(3):
        site.send("o-1", f"e{number}")
    site.run_until_idle()

    assert [each[2:] for each in site.outcomes()] == [*[("superseded", 0)] * 2, ("done", 1)]


def test_only_the_culprit_of_a_failed_batch_has_used_attempts(site):
    site.declare("""
        @billing.handler("order", batch=10, retry=QUICKLY)
        def export(events: list[Placed]):
            if any(each.order_id == "o-2" for each in events):
                raise KeyError("bad")
    """)
    for number in (1, 2):
        site.send(f"o-{number}", f"e{number}")
    site.run_until_idle()

    assert site.outcomes("o-1") == [("order.placed", "export", "done", 1)]
    assert site.outcomes("o-2") == [("order.placed", "export", "failed", 3)]
    (innocent,) = site.trace("e1")[0]["deliveries"]
    assert history(innocent) == [("split", "KeyError: 'bad'"), ("done", None)]


@pytest.mark.parametrize("shape", ["", "batch=10"])
def test_a_repeat_that_dedupe_skips_is_the_same_event(site, shape):
    site.declare(f"""
        @billing.handler("order", dedupe=True, {shape})
        def charge(event: {"list[Placed]" if shape else "Placed"}):
            pass
    """)
    site.send("o-1", "e1")
    site.send("o-1", "e1")
    site.send("o-1", "e1", source="another")
    site.run_until_idle()

    repeated, other = site.trace("order", "o-1")
    assert site.outcomes() == [("order.placed", "charge", "done", 1)] * 2
    assert history(repeated["deliveries"][0]) == [("done", None), ("duplicate", None)]
    assert history(other["deliveries"][0]) == [("done", None)]

    JournalRow.objects.all().delete()
    site.send("o-1", "e1")
    site.run_until_idle()
    assert site.outcomes() == [("order.placed", "charge", "duplicate", 0)]


def test_f17_unknown_unreadable_and_hostile_records_are_all_recorded(site):
    site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            raise GiveUp("\\0\\ud800" + "x" * 100_000)
    """)
    site.send("o-1", "e1", "order.invented")
    site.send_raw(b"o-1", b"\xff not JSON")
    site.send_raw(None, None)
    hostile = "\0\x1b[31m'); --" + "\N{PILE OF POO}" * 1000
    site.send(hostile, "e2")
    site.run_until_idle()

    unknown, unreadable = site.trace("order", "o-1")
    assert (unknown["type"], unknown["passed_over_by"]) == ("order.invented", ["billing"])
    assert site.outcomes() == [("", "(decoding)", "failed", 1)]
    assert unreadable["deliveries"][0]["error"].startswith("DecodeError: The record is in no known")
    assert site.outcomes(hostile) == [("order.placed", "charge", "failed", 1)]
    assert "\x1b" not in site.command("trace", "order", hostile)
    assert not JournalGap.objects.exists()


def test_a_handler_of_undecoded_records_shares_the_event_and_its_effects(site):
    site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            pass

        @Subscriber("raw").handler("order")
        def copy(record: Record):
            publish(Shipped(shipment_id="s-1"))
    """)
    site.send("o-1", "e1")
    site.run_until_idle()

    placed, shipped = site.trace("order", "o-1")
    assert {each["subscriber"] for each in placed["deliveries"]} == {"billing", "raw"}
    assert (shipped["aggregate_id"], shipped["state"]) == ("s-1", "published")


def test_an_event_is_followed_from_the_outbox_to_its_handler(site):
    shop = site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            pass
    """)
    id = publish(shop.Placed(order_id="o-1"))
    OutboxRow.objects.update(error="No such topic")

    def states():
        return [(e["id"], e["state"], e["error"], e["unrecorded"]) for e in site.trace("o-1")]

    assert states() == [(id, "outbox", "No such topic", [])]
    site.run_until_idle(subscribers=False)
    assert states() == [
        (id, "published", None, [{"subscriber": "billing", "handler": "shop.charge"}])
    ]
    site.run_until_idle()
    assert states() == [(id, "published", None, [])]


def test_a_journal_that_cannot_write_delays_nothing_and_admits_its_gap(site, monkeypatch):
    shop = site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            calls.append(event)
    """)
    may_write, insert = threading.Event(), JournalTable.insert

    def refuse_for_now(self, rows):
        if not may_write.is_set():
            raise OperationalError("The table is locked")
        insert(self, rows)

    monkeypatch.setattr(JournalTable, "insert", refuse_for_now)
    monkeypatch.setattr(writer, "MAX_ENTRIES", 1)
    site.start(relay=False)
    for number in range(3):
        site.send("o-1", f"e{number}")
        wait_until(lambda: site._running[0][0].is_idle())
    assert len(shop.calls) == 3
    may_write.set()
    site.stop()

    assert [event["id"] for event in site.trace("order", "o-1")] == ["e0"]
    assert "The journal has a gap from" in site.stderr
    assert "(billing) dropped 2 entries" in site.stderr


def test_with_the_setting_off_nothing_is_recorded_and_dead_letters_still_show(site):
    site.configure(JOURNAL_DAYS=None)
    shop = site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            calls.extend(each.name for each in threading.enumerate())
            if event.order_id == "o-1":
                raise GiveUp("No")
    """)
    publish_many(shop.Placed(order_id=id) for id in ("o-1", "o-1", "o-2"))
    site.run_until_idle()

    assert shop.calls and "eventbus-journal" not in shop.calls
    assert not (JournalRow.objects.exists() or JournalGap.objects.exists())
    assert site.outcomes() == [
        ("order.placed", "charge", "failed", 1),
        ("order.placed", "charge", "held", 0),
    ]
    assert "The journal is off" in site.stderr
    with pytest.raises(CommandError, match="JOURNAL_DAYS"):
        site.trace("order", "o-2")


def test_the_bus_fixture_starts_no_journal(site, request):
    shop = site.declare("""
        @billing.handler("order")
        def charge(event: Placed):
            calls.extend(each.name for each in threading.enumerate())
    """)
    bus = request.getfixturevalue("bus")
    publish(shop.Placed(order_id="o-1"))
    bus.drain()

    assert shop.calls and "eventbus-journal" not in shop.calls


@pytest.mark.parametrize("broker_url", ["database://"])
def test_events_that_the_relay_sends_at_once_are_in_the_order_of_publishing(site):
    shop = site.declare("""
        @billing.handler
        def note(event: Placed | Shipped):
            pass
    """)
    order, shipment = shop.Placed(order_id="o-1"), shop.Shipped(shipment_id="o-1")
    published = publish_many([order, order, shipment, order, shipment, shipment])
    site.run_until_idle()

    assert [event["id"] for event in site.trace("o-1")] == published
