"""A seek keeps to its preview, whatever happens in between. On Apache Kafka."""

import pytest

from eventbus.core.records import Partition
from eventbus.models import Control
from eventbus.operations.actions import controls
from eventbus.operations.health.subscribers import OperationRefused, subscriber_named
from tests.operations.conftest import CONSOLE, confirm, text_of

SEEK = f"{CONSOLE}subscribers/shop/seek/"
TO_THE_END = f"{SEEK}?to=latest"


@pytest.fixture
def shop(shop, kafka):
    shop.connect(kafka.url)
    shop.declare()
    return shop


def test_what_is_handled_after_a_preview_to_the_end_is_not_repeated(shop, operator):
    shop.send("o-1", 0)
    shop.start()
    shop.settle()
    preview = operator.get(TO_THE_END)
    assert "No event will be repeated or skipped." in text_of(preview)
    shop.send("o-2", *range(6))
    shop.settle()

    assert "shop is that far already" in confirm(operator, TO_THE_END, preview)

    shop.settle()
    assert (len(shop.seen), shop.lag("committed")) == (7, [(7,)])


def test_the_owner_does_not_go_back_for_a_seek_that_it_has_passed(shop):
    shop.send("o-1", 0, 1, 2)
    shop.start()
    shop.settle()

    controls.seek(subscriber_named("shop"), {Partition(shop.topic, 0): 1}, "", forward_only=True)
    shop.wait(lambda snapshot: not snapshot.controls.seeks)
    shop.send("o-1", 3)
    shop.settle()

    assert [step for _, step in shop.seen] == [0, 1, 2, 3]


@pytest.mark.parametrize("is_running", [True, False])
def test_skipping_a_stuck_event_keeps_what_has_finished_above_it(shop, operator, is_running):
    shop.failing |= {"stuck", "late"}
    shop.send("stuck", 0)
    shop.start()
    preview = operator.get(TO_THE_END)
    for order in ("o-1", "late", "o-2"):
        shop.send(order, 0)
    shop.wait(lambda snapshot: snapshot.partitions[0].finished == 2)
    if not is_running:
        shop.stop()

    assert "shop will move" in confirm(operator, TO_THE_END, preview)
    shop.failing.remove("late")
    if not is_running:
        shop.start()
    shop.settle()

    assert sorted(shop.seen) == [("late", 0), ("o-1", 0), ("o-2", 0)]
    assert shop.lag("committed") == [(4,)]


def test_a_broker_that_would_repeat_what_has_finished_since_is_not_moved(shop, nats):
    shop.connect(nats.url)
    shop.create_topic()
    shop.failing.add("stuck")
    shop.send("stuck", 0)
    shop.start()
    moves = controls.preview_seek(subscriber_named("shop"), "latest")
    shop.send("o-1", 0)
    shop.wait(lambda snapshot: snapshot.partitions[0].finished > snapshot.partitions[0].level)

    with pytest.raises(OperationRefused, match="Pause it first"):
        controls.seek_as_previewed(subscriber_named("shop"), moves, "")


def test_a_preview_from_before_a_rewind_skips_nothing(shop, operator):
    shop.send("o-1", 0, 1, 2)
    shop.command("seek", "shop", "--offset", 2, "--yes")
    preview = operator.get(TO_THE_END)
    assert "1 event will be skipped" in text_of(preview)
    shop.command("seek", "shop", "--earliest", "--yes")

    assert "has been moved back since the preview" in confirm(operator, TO_THE_END, preview)
    assert shop.lag("committed") == [(0,)]


def test_a_form_that_was_changed_gets_a_new_preview_and_moves_nothing(shop, operator):
    shop.send("o-1", 0, 1, 2)
    token = operator.get(TO_THE_END).context["token"]

    changed = operator.post(TO_THE_END, {"moves": token, "to": "offset", "offset": 1}, follow=True)

    assert "The form was changed after the preview" in text_of(changed)
    assert "1 event will be skipped" in text_of(changed)
    assert (shop.lag("committed"), Control.objects.count()) == ([(None,)], 0)


@pytest.mark.parametrize("is_running", [True, False])
def test_what_a_seek_skips_is_not_counted_as_handled(shop, is_running):
    shop.command("pause", "shop")
    shop.send("o-1", *range(5))
    if is_running:
        shop.start()

    shop.command("seek", "shop", "--latest", "--yes")

    assert shop.wait(lambda snapshot: snapshot.lag == 0).sample.latest.handled == 0
