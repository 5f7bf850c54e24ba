import threading

import pytest
from django.core.management import CommandError

from eventbus import Record, Subscriber
from eventbus.consumer.history import HistoryReader
from eventbus.models import Control, DeadLetter
from eventbus.operations.actions import reruns
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.operations.repairing import Step, declare_taxes, failed, logged, steps
from tests.waiting import wait_until

RERUN = ("rerun", "work", "--key", "o-1", "--yes")


def settle(shop):
    wait_until(lambda: not Control.objects.exclude(kind="pause").exists())
    shop.settle()


def handled(shop, count=3, **options):
    declare_taxes(shop, **options)
    shop.send("o-1", *range(count))
    shop.send("o-2", 0)
    shop.start()
    shop.settle()
    shop.seen.clear()


def test_one_handler_runs_again_for_one_aggregate_past_dedupe(shop):
    subscriber, others = Subscriber("shop", dedupe=True), []

    @subscriber.handler("order", name="app.work")
    def work(event: Step):
        shop.seen.append((event.order_id, event.step))

    @subscriber.handler("order", name="app.other")
    def other(event: Step):
        others.append(event.step)

    shop.send("o-1", 0, 1)
    shop.send("o-2", 7)
    shop.start()
    shop.settle()

    output = shop.command(*RERUN)
    settle(shop)

    assert "o-1 has 2 events for app.work." in output
    assert "back to the very first record." in output
    assert (steps(shop, "o-1"), steps(shop, "o-2")) == ([0, 1, 0, 1], [7])
    assert (sorted(others), DeadLetter.objects.count()) == ([0, 1, 7], 0)
    assert logged(shop) == [("Reran app.work for o-1", ["o-1", "o-1"])]

    shop.command("seek", "shop", "--earliest", "--yes")
    settle(shop)
    assert steps(shop, "o-1") == [0, 1, 0, 1]


@pytest.mark.parametrize("dedupe", [False, True])
def test_events_that_come_before_it_starts_run_once_after_it(shop, dedupe):
    handled(shop, dedupe=dedupe)
    shop.command("pause", "shop")
    shop.wait_until_paused(0)
    assert "when shop is resumed" in shop.command(*RERUN)
    shop.settle()
    shop.stop()
    shop.send("o-1", 3, 4)
    shop.command("resume", "shop")
    shop.start()
    settle(shop)

    # The consumer may get to them before it has stopped the lane. They then run again in turn.
    assert steps(shop, "o-1") in ([0, 1, 2, 3, 4], [3, 0, 1, 2, 3, 4], [3, 4, 0, 1, 2, 3, 4])


def test_an_event_handled_while_the_log_is_read_is_rerun_too(shop, monkeypatch):
    """Otherwise the handler would end on an older event than it has seen."""
    handled(shop, dedupe=True)
    forwards, has_sent = HistoryReader.forwards, threading.Event()

    def with_traffic(self, partition, start, end):
        yield from forwards(self, partition, start, end)
        if not has_sent.is_set():
            has_sent.set()
            shop.send("o-1", 3)
            wait_until(lambda: steps(shop, "o-1") == [3])
        else:
            # The lane is stopped by now, and its neighbour is not.
            shop.send("o-1", 4)
            shop.send("o-2", 1)
            wait_until(lambda: steps(shop, "o-2") == [1])

    monkeypatch.setattr(HistoryReader, "forwards", with_traffic)
    shop.command(*RERUN)
    settle(shop)
    assert steps(shop, "o-1") == [3, 0, 1, 2, 3, 4]


def test_it_waits_for_a_running_call_and_others_go_on(shop):
    shop.declare()
    shop.send("o-1", 0)
    shop.start()
    shop.settle()
    shop.slow.add("o-1")
    shop.send("o-1", 1, 2)
    shop.wait(lambda snapshot: snapshot.blockers)

    shop.command(*RERUN)
    service = shop._running[0][0]
    wait_until(lambda: service.loop.repairs.assignment((shop.topic, 0)).store.on_hold)
    shop.send("o-2", 0)
    wait_until(lambda: steps(shop, "o-2") == [0])
    shop.slow.clear()
    settle(shop)

    assert steps(shop, "o-1") == [0, 1, 0, 1, 2]


def test_it_stops_at_a_dead_letter_that_holds_the_aggregate(shop):
    handled(shop, 2, dedupe=True)
    shop.send("o-1", 2, country="NO")
    shop.send("o-1", 3)
    letter = failed("o-1")

    assert f"! Dead letter {letter.pk} holds this aggregate." in shop.command(*RERUN)
    settle(shop)
    assert steps(shop, "o-1") == [0, 1]

    shop.rates.add("NO")
    shop.command("dead-letters", "replay", letter.pk)
    settle(shop)
    assert steps(shop, "o-1") == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("ordering", ["partition", "none"])
def test_it_works_with_any_ordering(shop, ordering):
    handled(shop, dedupe=True, ordering=ordering, concurrency=1)
    shop.command(*RERUN)
    settle(shop)
    assert sorted(shop.seen) == [("o-1", 0), ("o-1", 1), ("o-1", 2)]


def test_a_handler_of_records_can_be_rerun(shop):
    def work(record: Record):
        shop.seen.append((record.key.decode(), record.value))

    shop.declare(handler=work, dedupe=True)
    shop.send_raw(b"o-1", b"\xff")
    shop.start()
    shop.settle()
    shop.command(*RERUN)
    settle(shop)
    assert steps(shop, "o-1") == [b"\xff", b"\xff"]


def test_a_preview_that_runs_out_of_time_says_so_and_only_that_much_runs(shop):
    handled(shop, 150)
    output = shop.command(*RERUN, "--read-for", 0)
    settle(shop)
    assert "It ran out of time" in output
    assert "the 51 records before that will not run" in output
    assert steps(shop, "o-1") == list(range(51, 150))


def test_a_waiting_rerun_is_shown_is_not_doubled_and_can_be_dropped(shop, operator):
    shop.declare()
    shop.send("o-1", 0)
    assert "when a consumer of shop starts" in shop.command(*RERUN)
    with pytest.raises(CommandError, match="waiting for a consumer already"):
        shop.command(*RERUN)
    assert "A rerun of work for o-1 is waiting" in text_of(
        operator.get(f"{CONSOLE}subscribers/shop/")
    )

    address = f"{CONSOLE}subscribers/shop/rerun/cancel/?handler=work&key=o-1"
    assert "The rerun is dropped." in confirm(operator, address)
    assert not Control.objects.exists()


def test_the_page_previews_and_a_second_click_does_nothing(shop, operator):
    handled(shop, dedupe=True)
    address = f"{CONSOLE}subscribers/shop/rerun/?handler=work&key=o-1"
    preview = operator.get(address)
    assert "work will run again over 3 events of o-1" in text_of(preview)

    assert "has expired" in text_of(operator.post(address, {"preview": "forged"}, follow=True))
    assert "3 events within seconds" in confirm(operator, address, preview)
    settle(shop)
    assert "has been rerun since that preview" in confirm(operator, address, preview)
    assert steps(shop, "o-1") == [0, 1, 2]


WRONG_REQUESTS = [
    (["wrok", "--key", "o-1"], 'No handler is named "wrok"'),
    (["work", "--key", "o-9"], "takes no event of 'o-9'"),
    (["work", "--key", ""], "Give the aggregate's id"),
    (["work", "--key", "\udcff"], "Give the aggregate's id"),
    (["work", "--key", "o-1", "--read-for", "nan"], "a number of seconds"),
    (["work", "--key", "o-1", "--cancel"], "No such rerun"),
    (["work", "--key", "o-1"], "Nothing was rerun. Add --yes"),
    (["work", "--key", "o-2", "--yes"], "at most 2 events"),
]


def test_a_wrong_request_changes_nothing(shop, monkeypatch):
    monkeypatch.setattr(reruns, "MOST_EVENTS", 2)
    shop.declare()
    shop.send("o-1", 0)
    shop.send("o-2", 0, 1, 2)
    for arguments, error in WRONG_REQUESTS:
        with pytest.raises(CommandError, match=error):
            shop.command("rerun", *arguments)
    assert (Control.objects.count(), logged(shop)) == (0, [])
