import getpass
import json
import re
import socket
from datetime import timedelta

import msgspec
import pytest
from django.core.management import CommandError

from eventbus import clock
from eventbus.conf import get_connection
from eventbus.models import AffectedEvent, DeadLetter, OperatorAction, OutboxRow
from eventbus.operations.actions import copies
from eventbus.outbox.channels import channel_of
from tests.operations.conftest import CONSOLE, confirm, text_of
from tests.operations.repairing import declare_taxes, failed, logged, steps

LOG = f"{CONSOLE}log/"


def discard(shop, *orders):
    """Each order's step 0 is discarded, and its step 1 then runs."""
    declare_taxes(shop)
    for order in orders:
        shop.send(order, 0, country="XX")
        shop.send(order, 1)
    shop.start()
    shop.settle()
    shop.command("dead-letters", "discard", "--all")
    shop.settle()
    return OperatorAction.objects.get()


def test_commands_and_the_console_write_one_log(shop, operator, monkeypatch):
    for name in ("EVENTBUS_OPERATOR", "SUDO_USER"):
        monkeypatch.delenv(name, raising=False)
    declare_taxes(shop)
    shop.send("o-1", 0, country="XX")
    shop.start()
    letter = failed("o-1")
    shop.command("pause", "shop")
    shop.command("pause", "shop")
    confirm(operator, f"{CONSOLE}dead-letters/discard/?id={letter.pk}")
    monkeypatch.setenv("EVENTBUS_OPERATOR", "kim")
    shop.command("seek", "shop", "--earliest", "--yes")

    seek, discarded, pause = json.loads(shop.command("log", "--json"))
    host = socket.gethostname()
    assert [(e["summary"], e["by"], e["via"]) for e in (pause, discarded, seek)] == [
        ("Paused shop", f"{getpass.getuser()}@{host}", "command"),
        ("Discarded 1 dead letter", "user0", "console"),
        ("Moved shop", f"kim@{host}", "command"),
    ]
    assert [(e["aggregate_id"], e["event_id"]) for e in discarded["events"]] == [
        ("o-1", letter.event_id)
    ]
    for search in ("o-1", letter.event_id, "user0"):
        text = text_of(operator.get(LOG, {"q": search}))
        assert ("Discarded 1 dead letter" in text, "Paused" in text) == (True, False)


def test_another_namespace_s_log_is_apart(shop, operator):
    action = discard(shop, "o-1")
    shop.stop()
    shop.connect("memory://other", NAMESPACE="other")
    assert (logged(shop), shop.command("discarded", "list", "--json")) == ([], "[\n]")
    assert operator.get(f"{LOG}{action.pk}/").status_code == 404
    assert "Nothing is left" in confirm(operator, f"{LOG}{action.pk}/restore/", operator.get(LOG))


def test_a_discarded_event_is_read_restored_and_replayed_after_a_restart(shop):
    discard(shop, "o-1", "o-2")
    # The new owner finds no rows, so it has to be told to look for replays.
    shop.stop()
    shop.start()
    shop.settle()
    (kept,) = json.loads(shop.command("discarded", "list", "--key", "o-1", "--json"))
    assert json.loads(kept["data"]) == {"step": 0, "country": "XX"}
    assert "no tax rate for XX" in shop.command("discarded", "show", kept["id"])

    assert shop.command("discarded", "restore", kept["id"]).startswith("Restored 1 dead letter")
    with pytest.raises(CommandError, match="No event that can be restored"):
        shop.command("discarded", "restore", kept["id"])
    shop.send("o-1", 2)
    shop.settle()
    shop.rates.add("XX")
    shop.command("dead-letters", "replay", "--all")
    shop.settle()

    assert (steps(shop, "o-1"), steps(shop, "o-2")) == ([1, 2, 0], [1])
    assert logged(shop)[1:] == [
        ("Restored 1 discarded event", ["o-1"]),
        ("Replayed 1 dead letter", ["o-1"]),
    ]


def test_a_discard_that_no_consumer_has_seen_is_undone_with_its_order(shop):
    declare_taxes(shop)
    shop.send("o-1", 0, country="XX")
    shop.send("o-1", 1)
    shop.start()
    shop.settle()
    shop.stop()
    shop.command("dead-letters", "discard", "--all")
    shop.command("discarded", "restore", "--key", "o-1")
    shop.start()
    shop.settle()
    assert (shop.seen, failed("o-1").holds_lane) == ([], True)


def test_the_pages_keep_to_the_permissions_and_show_text_as_text(shop, staff, operator):
    action = discard(shop, "<b>o-1")
    event, viewer = AffectedEvent.objects.get(), staff("view_console")
    entry = viewer.get(f"{LOG}{action.pk}/")
    assert "<b>o-1" in text_of(entry)
    assert not re.search("Read|Restore", text_of(entry))
    assert viewer.get(f"{LOG}events/{event.pk}/").status_code == 403
    assert viewer.post(f"{LOG}{action.pk}/restore/").status_code == 403

    assert '"country": "XX"' in text_of(operator.get(f"{LOG}events/{event.pk}/"))
    assert "Restored 1 dead letter" in confirm(operator, f"{LOG}{action.pk}/restore/")
    assert DeadLetter.objects.get().aggregate_id == "<b>o-1"


def test_a_copy_lasts_7_days_and_an_entry_a_year(shop, monkeypatch):
    action, start = discard(shop, "o-1"), clock.now()
    shop.stop()

    def after(**time):
        monkeypatch.setattr(clock, "now", lambda: start + timedelta(**time))
        restorable = len(json.loads(shop.command("discarded", "list", "--json")))
        shop.command("prune")
        return restorable, AffectedEvent.objects.exclude(copy=None).count(), len(logged(shop))

    assert after(days=6, hours=23) == (1, 1, 1)
    assert after(days=7, hours=1) == (0, 0, 1)
    assert "o-1" in shop.command("log", action.pk)
    assert after(days=366) == (0, 0, 0)
    assert not AffectedEvent.objects.exists()


def test_a_discarded_outbox_event_is_restored(shop, operator):
    shop.declare()
    fields = {"channel": channel_of(get_connection()), "lane": 1, "topic": shop.topic}
    fields |= {"key": b"o-1", "value": b'{"total": 42}', "headers": b"\x90", "event_id": "e-1"}
    row = OutboxRow.objects.create(**fields, state=OutboxRow.State.FAILED, created_at=clock.now())
    confirm(operator, f"{CONSOLE}outbox/discard/?connection=default&database=default&id={row.pk}")
    row.delete()

    assert "42" in shop.command("discarded", "show", "--key", "e-1")
    assert shop.command("discarded", "restore", "--key", "o-1") == "Put 1 event back in the outbox."
    assert OutboxRow.objects.filter(**fields, state=OutboxRow.State.READY).count() == 1


def test_a_copy_of_version_1_is_read():
    columns = {"lane_id": "b0aaf009-b349-9e83-6971-a406fb9eaa0a", "value": b"{}", "gone": 1}
    stored = {"version": 1, "table": "dead_letter", "database": "default", "columns": columns}
    row = copies.row_of(AffectedEvent(copy=msgspec.msgpack.encode(stored)))
    assert (row.lane_id.hex[:8], row.value, row.holds_lane) == ("b0aaf009", b"{}", True)
    assert (
        copies.row_of(AffectedEvent(copy=msgspec.msgpack.encode(stored | {"version": 2}))) is None
    )
