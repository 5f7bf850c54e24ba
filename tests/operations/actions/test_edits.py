import json
import re
from contextlib import closing
from html import unescape

import msgspec
import pytest
from django.core.management import CommandError
from django.db import connection

from eventbus import Change, Envelope, GiveUp, Record, Subscriber
from eventbus.conf import get_connection
from eventbus.models import DeadLetter
from tests.formats.stand_in import StandIn
from tests.operations.conftest import CONSOLE, text_of
from tests.operations.repairing import Step, declare_taxes, failed, logged, steps
from tests.waiting import wait_until

GOOD = '{"order_id": "o-1", "step": 0, "country": "SE"}'
BAD = '{"order_id": "o-1", "step": 0, "country": "XX"}'
STRUCTURED = [("content-type", b"application/cloudevents+json")]
CLOUD_EVENT = (
    '{"specversion": "1.0", "id": "e", "source": "/t", "type": "order.stepped", "data": %s}'
)
BINARY = [("ce_specversion", b"1.0"), ("ce_id", b"e"), ("ce_source", b"/t")]
BINARY += [("ce_type", b"order.stepped")]
EVENTUATE = {"headers": {"ID": "e", "event-type": "order.stepped", "event-aggregate-id": "o-1"}}


def broken(shop, **options):
    declare_taxes(shop, **options)
    shop.send("o-1", 0, country="XX")
    shop.send("o-1", 1)
    shop.start()
    return failed("o-1")


def edit(shop, letter, data, *more):
    return shop.command("dead-letters", "replay", letter.pk, "--data", data, *more)


@pytest.mark.parametrize(
    ("value", "headers"),
    [
        (BAD, BINARY),
        ('{"step": 0, "count', BINARY),
        ('{"step": "first"}', BINARY),
        (CLOUD_EVENT % BAD, STRUCTURED),
        (BAD, [("__TypeId__", b"order.stepped")]),
        (json.dumps(EVENTUATE | {"payload": BAD}), []),
    ],
    ids=["binary", "cut short", "wrong type", "structured", "spring", "eventuate"],
)
def test_corrected_data_is_replayed_ahead_of_what_is_held(shop, value, headers):
    declare_taxes(shop, dedupe=True)
    shop.send_raw(b"o-1", value.encode(), headers)
    shop.send("o-1", 1)
    shop.start()

    edit(shop, failed("o-1"), GOOD)
    shop.settle()

    assert (steps(shop, "o-1"), DeadLetter.objects.count()) == ([0, 1], 0)


def test_the_command_shows_a_diff_and_the_log_keeps_the_original(shop, operator):
    letter = broken(shop)
    data = shop.command("dead-letters", "show", letter.pk).replace("XX", "SE")
    diff = '  {\n    "step": 0,\n-   "country": "XX"\n+   "country": "SE"\n  }'

    assert edit(shop, letter, data, "--dry-run") == diff.strip()
    assert logged(shop) == []
    edit(shop, letter, data)
    shop.settle()

    (entry,) = json.loads(shop.command("log", "--json"))
    assert entry["summary"] == f"Edited and replayed dead letter {letter.pk}"
    assert shop.command("log", entry["id"]).endswith(diff)
    page = operator.get(f"{CONSOLE}log/{entry['id']}/").content.decode()
    kept = text_of(operator.get(re.search(r'href="([^"]*)">See the edit', page)[1]))
    assert 'as it was published { "step": 0, "country": "XX" }' in kept


WRONG_EDITS = [
    ('{"step": "first"}', r"Expected `int`, got `str` - at `\$.step`"),
    ('{"country": "SE"}', "missing required field `step`"),
    ('{"step": 0, "order_id": "o-2"}', "moves the event to the aggregate 'o-2'"),
    ('{"step": 0', "not JSON"),
    ("", "not JSON"),
    ("[]", "must be a JSON object"),
    ("[" * 100_000, "not JSON"),
    ('{"step": 0, "country": "\udcff"}', "not valid UTF-8"),
    (" " * 600_000, "limit of 512 KiB"),
]


def test_a_wrong_edit_is_refused(shop):
    letter = broken(shop)
    for data, error in WRONG_EDITS:
        with pytest.raises(CommandError, match=f"{error}.* Nothing was replayed."):
            edit(shop, letter, data)
    letter.refresh_from_db()
    assert (letter.state, letter.edited_data, logged(shop)) == ("failed", None, [])


def test_only_one_failed_dead_letter_can_be_edited(shop):
    broken(shop)
    held = wait_until(DeadLetter.objects.filter(state="held").first)
    with pytest.raises(CommandError, match="has not failed"):
        edit(shop, held, GOOD)
    with pytest.raises(CommandError, match="corrects one dead letter"):
        shop.command("dead-letters", "replay", "--all", "--data", GOOD)


def test_an_edit_that_fails_again_keeps_the_row_the_edit_and_the_original(shop, operator):
    letter = broken(shop)
    assert "misspelt" in edit(shop, letter, BAD.replace('"step"', '"contry": "SE", "step"'))
    shop.settle()
    edit(shop, letter, BAD.replace("XX", "NO"))
    shop.settle()

    again = failed("o-1")
    assert (again.pk, again.error) == (letter.pk, "GiveUp: no tax rate for NO")
    assert again.record == letter.record
    assert '+ "country": "NO"' in text_of(operator.get(f"{CONSOLE}dead-letters/{letter.pk}/"))
    shop.rates.add("NO")
    shop.command("dead-letters", "replay", "--all")
    shop.settle()
    assert steps(shop, "o-1") == [0, 1]


def test_the_event_s_other_held_handlers_get_the_edit_and_the_id_stays(shop):
    subscriber = Subscriber("shop")
    for name in "ab":

        @subscriber.handler("order", name=name)
        def work(envelope: Envelope[Step]):
            if envelope.event.country == "XX":
                raise GiveUp("no")
            shop.seen.append((envelope.handler, envelope.id))

    shop.send_raw(b"o-1", BAD.encode(), BINARY)
    shop.start()
    assert "held for 1 more handler" in edit(shop, failed("o-1"), GOOD)
    shop.settle()
    assert shop.seen == [("a", "e"), ("b", "e")]


def test_an_undecodable_record_s_value_is_edited(shop):
    declare_taxes(shop)
    shop.send_raw(b"o-1", (CLOUD_EVENT % GOOD)[:-1].encode(), STRUCTURED)
    shop.send("o-1", 1)
    shop.start()
    letter = failed("o-1")
    assert letter.handler == "(decoding)"

    for wrong in ("{", CLOUD_EVENT % "{}"):
        with pytest.raises(CommandError, match="Nothing was replayed"):
            edit(shop, letter, wrong)
    edit(shop, letter, CLOUD_EVENT % GOOD)
    shop.settle()
    assert (steps(shop, "o-1"), DeadLetter.objects.count()) == ([0, 1], 0)


def test_a_handler_of_records_gets_the_new_value(shop):
    def work(record: Record):
        if record.value == b"\xff":
            raise GiveUp("no")
        shop.seen.append(record.value)

    shop.declare(handler=work)
    shop.send_raw(b"o-1", b"\xff")
    shop.start()
    assert "has not been checked" in edit(shop, failed("o-1"), "a;b")
    shop.settle()
    assert (shop.seen, DeadLetter.objects.count()) == ([b"a;b"], 0)


def test_the_page_replays_only_the_text_whose_diff_it_has_shown(shop, operator, staff):
    letter = broken(shop)
    address = f"{CONSOLE}dead-letters/{letter.pk}/edit/"
    assert staff("view_console", "operate").post(address, {"data": GOOD}).status_code == 403
    assert '"country": "XX"' in unescape(operator.get(address).content.decode())
    assert "missing required field" in text_of(operator.post(address, {"data": "{}"}))

    checked = operator.post(address, {"data": GOOD})
    assert '- "country": "XX" + "country": "SE"' in text_of(checked)
    form = {"replay": "", "checked": checked.context["digest"]}
    assert "nothing was replayed" in text_of(operator.post(address, form | {"data": BAD}))
    assert logged(shop) == []
    assert "will be replayed" in text_of(operator.post(address, form | {"data": GOOD}, follow=True))
    shop.settle()
    assert steps(shop, "o-1") == [0, 1]


def test_a_row_that_was_changed_by_hand_runs_once(shop):
    letter = broken(shop)
    DeadLetter.objects.filter(pk=letter.pk).update(value=GOOD.encode(), state="replayed")
    shop.settle()
    assert (steps(shop, "o-1"), DeadLetter.objects.count()) == ([0, 1], 0)


@pytest.mark.postgres
def test_a_delete_that_removes_nothing_is_reported_and_repeats_no_event(shop):
    broken(shop)
    shop.settle()
    shop.rates.add("XX")
    with connection.cursor() as cursor:
        cursor.execute("CREATE RULE keep AS ON DELETE TO eventbus_deadletter DO INSTEAD NOTHING")
        try:
            shop.command("dead-letters", "replay", "--all")
            assert "A DELETE left rows" in shop.wait_for_status("stalled").reason
        finally:
            cursor.execute("DROP RULE keep ON eventbus_deadletter")
    shop.settle()
    assert (steps(shop, "o-1"), DeadLetter.objects.count()) == ([0, 1], 0)


def test_an_avro_event_is_edited_as_json(shop):
    fields = {"order_id": "string", "step": "int", "country": "string"}
    schema = {"type": "record", "name": "order.stepped"}
    schema["fields"] = [{"name": name, "type": kind} for name, kind in fields.items()]
    with closing(StandIn()) as registry:
        aggregates = {"order": {"FORMAT": "registry"}}
        shop.connect(get_connection().url, AGGREGATES=aggregates, SCHEMA_REGISTRY=registry.settings)
        declare_taxes(shop)
        shop.send_raw(b"o-1", registry.add("AVRO", schema) + b"\x06o-1\x00\x04XX")
        shop.start()
        letter = failed("o-1")
        edit(shop, letter, shop.command("dead-letters", "show", letter.pk).replace("XX", "SE"))
        shop.settle()
    assert steps(shop, "o-1") == [0]


def test_a_debezium_change_s_new_row_is_edited(shop):
    class Row(msgspec.Struct):
        total: int

    def work(change: Change[Row]):
        shop.seen.append((change.before, change.after))

    shop.connect(get_connection().url, AGGREGATES={"order": {"FORMAT": "debezium"}})
    shop.declare(handler=work)
    change = {"op": "u", "before": {"total": 1}, "after": {"total": "two"}, "source": {}}
    shop.send_raw(b'{"id": 7}', json.dumps(change).encode())
    shop.start()
    edit(shop, failed("7"), '{"total": 2}')
    shop.settle()
    assert shop.seen == [(Row(1), Row(2))]
