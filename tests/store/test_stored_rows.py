"""Rows as the first version of the tables holds them. Later releases must keep reading these."""

from uuid import UUID

from django.db import connection
from django.utils import timezone

from eventbus import Envelope
from eventbus.core.records import Record
from eventbus.models import Control, DeadLetter, InboxEntry
from eventbus.models.console import group_id
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from eventbus.store.identity import storable
from tests.consumer.conftest import Tick

DEAD_LETTER = {
    "identity": "ad411ea5-95ac-deda-06de-ecaff7159f32",
    "subscriber": "s",
    "group": "t.s",
    "handler": "h",
    "peers": ["h"],
    "state": "failed",
    "lane": '"a"',
    "lane_id": "b0aaf009-b349-9e83-6971-a406fb9eaa0a",
    "partition_id": "55535e80-a744-23b4-a653-9abf02cac855",
    "topic": "clock",
    "partition": 0,
    "offset": 0,
    "timestamp": 1_700_000_000_000,
    "key": b"a",
    "value": b'{"clock":"a","number":1}',
    "headers": b"\x94\x92\xaece_specversion\xc4\x031.0\x92\xa7ce_type\xc4\x0cclock.ticked"
    b"\x92\xa9ce_source\xc4\x05/here\x92\xa5ce_id\xc4\x03e-1",
    "size": 25,
}
IDEMPOTENCY_KEY = "4156806f-fd8a-58c1-8ccd-5d3089bfab85"


def test_a_stored_dead_letter_holds_its_lane_and_is_replayed(rig):
    seen = []

    @rig.handler(name="h")
    def work(envelope: Envelope[Tick]):
        seen.append(envelope)

    # Only MariaDB changes any of them: it never could store those.
    keys = {
        name: storable(UUID(DEAD_LETTER[name]), "default")
        for name in ("identity", "lane_id", "partition_id")
    }
    assert connection.vendor == "mysql" or all(DEAD_LETTER[n] == str(k) for n, k in keys.items())
    DeadLetter.objects.create(**DEAD_LETTER | keys)
    rig.send("b")
    rig.send("a", 2)
    rig.settle()
    assert [each.event for each in seen] == [Tick(clock="b")]

    actions.replay(dead_letters.stored())
    rig.settle()

    assert [each.event.number for each in seen[1:]] == [1, 2]
    assert seen[1].idempotency_key == IDEMPOTENCY_KEY
    assert not DeadLetter.objects.exists()


def test_a_stored_dead_letter_gives_back_its_record():
    assert DeadLetter(**DEAD_LETTER).record == Record(
        *("clock", 0, 0, b"a", b'{"clock":"a","number":1}'),
        headers=[
            ("ce_specversion", b"1.0"),
            ("ce_type", b"clock.ticked"),
            ("ce_source", b"/here"),
            ("ce_id", b"e-1"),
        ],
        timestamp=1_700_000_000_000,
        size=25,
    )


def test_a_stored_inbox_row_stops_its_event(rig):
    seen = []

    @rig.handler(name="h", dedupe=True)
    def work(envelope: Envelope[Tick]):
        seen.append(envelope.id)

    InboxEntry.objects.create(id=IDEMPOTENCY_KEY, handled_at=timezone.now())
    rig.send("a", id="e-1")
    rig.send("a", id="e-2")
    rig.settle()

    assert seen == ["e-2"]


def test_a_stored_pause_is_found_by_its_group(db):
    Control.objects.create(
        group_id="898c88b4-4101-567a-9715-d0bb96cf1f12", kind="pause", asked_at=0
    )
    assert Control.objects.get(group_id=group_id("t.s")).kind == Control.Kind.PAUSE
