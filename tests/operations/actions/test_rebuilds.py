import json

import pytest
from django.core.management import CommandError
from django.db import OperationalError

from eventbus import GiveUp, Record
from eventbus.models import Control, InboxEntry, Rebuild
from eventbus.models.console import group_id
from eventbus.operations.reporting import repairs
from eventbus.store import inbox
from tests.operations.actions.test_reruns import handled, settle
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.operations.repairing import declare_taxes, failed, logged, steps
from tests.waiting import wait_until

PAGE = f"{CONSOLE}subscribers/shop/"


def test_a_seek_says_that_dedupe_will_pass_over_what_it_repeats(shop, operator):
    handled(shop, dedupe=True)
    warning = "But work has dedupe=True, and will pass over the events that it has handled before"

    assert warning in shop.command("seek", "shop", "--earliest", "--dry-run")
    assert warning in text_of(operator.get(f"{PAGE}seek/?to=earliest"))
    assert "dedupe" not in shop.command("seek", "shop", "--latest", "--dry-run")


def test_a_seek_says_that_it_skips_no_stored_event(shop):
    def work(record: Record):
        raise GiveUp("no")

    shop.declare(handler=work)
    shop.send("o-1", 0, 1, 2)
    shop.start()
    shop.settle()

    assert "2 events will stay" in shop.command("seek", "shop", "--latest", "--dry-run")


def test_a_rebuild_runs_each_event_once_more_and_a_duplicate_not_at_all(shop):
    declare_taxes(shop, dedupe=True, partitions=2)
    attributes = {"specversion": b"1.0", "type": b"order.stepped", "source": b"/t", "id": b"e-1"}
    for _ in range(2):
        shop.send_raw(b"o-1", b'{"step": 0}', [(f"ce_{k}", v) for k, v in attributes.items()])
    shop.send("o-2", 0, 1, partition=1)
    shop.start()
    shop.settle()

    output = shop.command("rebuild", "shop", "--yes", "--wait")

    assert "shop will handle 4 events from the start" in output
    assert output.endswith("It has finished, after 4 events.")
    assert (steps(shop, "o-1"), steps(shop, "o-2")) == ([0, 0], [0, 1, 0, 1])
    assert (InboxEntry.objects.count(), logged(shop)) == (3, [("Rebuilt shop", [])])


def test_a_failure_while_it_prepares_is_shown_and_nothing_runs_meanwhile(shop, monkeypatch):
    handled(shop, dedupe=True)
    clear = inbox.clear

    def refuse(keys, using):
        raise OperationalError("the disk is full")

    monkeypatch.setattr(repairs, "_RETRY_AFTER", 0.0)
    monkeypatch.setattr(inbox, "clear", refuse)
    shop.command("rebuild", "shop", "--yes")
    wait_until(lambda: "the disk is full" in shop.command("rebuild", "shop", "--status"))
    shop.send("o-1", 3)
    shop.stop()
    shop.start()
    monkeypatch.setattr(inbox, "clear", clear)
    settle(shop)

    assert steps(shop, "o-1") == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_hung_handler_puts_it_off_and_stops_no_other_aggregate(shop, monkeypatch):
    monkeypatch.setattr(repairs, "_RESUME_FOR", 0.5)
    shop.declare(dedupe=True)
    shop.send("o-1", 0)
    shop.start()
    shop.settle()
    shop.slow.add("o-1")
    shop.send("o-1", 1)
    shop.wait(lambda snapshot: snapshot.blockers)

    shop.command("rebuild", "shop", "--yes")
    wait_until(lambda: "still running" in shop.command("rebuild", "shop", "--status"))
    shop.send("o-2", 0)
    wait_until(lambda: steps(shop, "o-2") == [0])
    shop.slow.clear()
    settle(shop)

    assert (steps(shop, "o-1"), steps(shop, "o-2")) == ([0, 1, 0, 1], [0, 0])


def test_a_held_aggregate_is_rebuilt_in_order_after_its_replay(shop):
    handled(shop, 2, dedupe=True)
    shop.send("o-1", 2, country="NO")
    letter = failed("o-1")

    assert "! shop has 1 dead letter." in shop.command("rebuild", "shop", "--yes")
    settle(shop)
    assert shop.seen == [("o-2", 0)]
    assert "3 in all, have yet to run" in shop.command("rebuild", "shop", "--status")

    shop.rates.add("NO")
    shop.command("dead-letters", "replay", letter.pk)
    settle(shop)
    assert steps(shop, "o-1") == [0, 1, 2]


def test_a_paused_subscriber_is_prepared_and_rebuilds_when_resumed(shop, operator):
    handled(shop, dedupe=True)
    shop.command("pause", "shop")
    preview = operator.get(f"{PAGE}rebuild/")

    assert "will start when shop is resumed" in confirm(operator, f"{PAGE}rebuild/", preview)
    settle(shop)
    assert "It has handled 0 of 4 events (0%)." in text_of(operator.get(PAGE))
    assert "rebuilt since that preview" in confirm(operator, f"{PAGE}rebuild/", preview)

    shop.command("resume", "shop")
    wait_until(lambda: "It has finished, after 4 events." in text_of(operator.get(PAGE)))
    assert steps(shop, "o-1") == [0, 1, 2]

    shop.command("seek", "shop", "--earliest", "--yes")
    assert "rebuild" not in text_of(operator.get(PAGE))


def test_a_waiting_rebuild_refuses_a_seek_and_another_and_can_be_cancelled(shop):
    shop.declare()
    shop.send("o-1", 0)
    assert "when a consumer of shop starts" in shop.command("rebuild", "shop", "--yes")
    assert shop.command("rebuild", "shop", "--status") == "It is waiting for a consumer."
    for arguments, error in [
        (["rebuild", "shop", "--yes"], "waiting to start already"),
        (["seek", "shop", "--latest", "--yes"], "Cancel it first"),
        (["rebuild", "shop", "--status", "--wait"], "has no consumer"),
    ]:
        with pytest.raises(CommandError, match=error):
            shop.command(*arguments)

    assert (
        shop.command("rebuild", "shop", "--cancel") == "The rebuild is cancelled for 1 partition."
    )
    assert not Control.objects.exists()


def test_both_previews_warn_that_a_discarded_event_comes_back(shop):
    handled(shop)
    shop.send("o-1", 3, country="NO")
    shop.command("dead-letters", "discard", failed("o-1").pk)

    assert "discarded or edited 1 dead letter." in shop.command("rebuild", "shop", "--dry-run")
    assert "edited 1 of these" in shop.command("rerun", "work", "--key", "o-1", "--dry-run")
    assert "edited" not in shop.command("rerun", "work", "--key", "o-2", "--dry-run")


@pytest.mark.slow
def test_a_backlog_in_the_database_does_not_count_as_rebuilt(shop, monkeypatch):
    shop.declare(max_pending=4)
    shop.send("o-1", *range(20))
    shop.start()
    shop.settle()
    shop.stop()
    monkeypatch.setattr("eventbus.executors.jobs.HUNG_AFTER", 0.05)
    shop.command("rebuild", "shop", "--yes")
    shop.slow.add("o-1")
    shop.start()
    shop.wait(lambda snapshot: snapshot.stored.draining == 20 and not snapshot.lag)

    assert "handled 0 of 20" in shop.command("rebuild", "shop", "--status")


def test_a_request_and_a_record_of_version_1_are_read(shop):
    handled(shop, dedupe=True)
    row = {"group_id": group_id(shop.group), "topic": shop.topic, "partition": 0, "asked_at": 0}
    request = b'{"version":1,"handler":"","aggregate_id":"","reached":0,"problem":""}'
    record = {"version": 1, "asked_by": "ada", "asked_at": 0, "partitions": [[shop.topic, 0, 0, 4]]}
    Rebuild.objects.create(group_id=row["group_id"], document=json.dumps(record).encode())
    Control.objects.create(kind="rebuild", offset=0, document=request, **row)

    assert shop.command("rebuild", "shop", "--status", "--wait").endswith("after 4 events.")
    assert steps(shop, "o-1") == [0, 1, 2]
