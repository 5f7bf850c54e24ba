"""`publish(outbox=False)` on real Kafka."""

import pytest
from django.db import transaction

from eventbus import PublishFailed, publish, publish_many
from eventbus.models import OutboxRow
from tests.outbox.conftest import Site
from tests.outbox.events import Hop, Step
from tests.services.service import free_port

pytestmark = pytest.mark.django_db(transaction=True)


def test_it_is_on_the_broker_as_soon_as_the_transaction_has_committed(site):
    with transaction.atomic():
        publish_many([Step(walker="ann", number=1), Step(walker="ann", number=2)], outbox=False)
        with transaction.atomic():
            publish(Step(walker="ann", number=3), outbox=False)
            transaction.set_rollback(True)
        assert site.numbers() == {}
    assert site.numbers() == {"ann": [1, 2]}
    assert not OutboxRow.objects.exists()


def test_a_refused_event_raises_outside_a_transaction(site):
    site.configure(OPTIONS={"topic.metadata.propagation.max.ms": 100})
    with pytest.raises(PublishFailed, match="does not exist") as failure:
        publish_many([Step(walker="ann"), Hop(walker="ann")], outbox=False)
    (refused,) = failure.value.event_ids
    assert refused.encode() != dict(site.records()[0].headers)["ce_id"]


def test_a_failure_at_the_commit_is_logged_and_stops_no_later_callback(site, caplog):
    site.configure(OPTIONS={"topic.metadata.propagation.max.ms": 100})
    called = []
    with transaction.atomic():
        lost = publish(Hop(walker="ann"), outbox=False)
        publish(Step(walker="ann", number=1), outbox=False)
        transaction.on_commit(lambda: called.append("later"))
    assert (site.numbers(), called) == ({"ann": [1]}, ["later"])
    assert [r.levelname for r in caplog.records if lost in r.getMessage()] == ["ERROR"]


def test_a_silent_broker_raises_after_the_timeout(settings, spawn):
    site = Site(settings, spawn, f"kafka://127.0.0.1:{free_port()}")
    site.configure(PUBLISH_TIMEOUT=0.2, OPTIONS={"delivery.timeout.ms": 5000})
    with pytest.raises(PublishFailed, match=r"no answer within 0\.2 s"):
        publish(Step(walker="ann"), outbox=False)


def test_f5_a_child_forked_after_the_producer_was_made_can_publish(site):
    assert site.python("-m", "tests.outbox.forking").wait() == 0
    assert site.numbers() == {"parent": [1, 2], "child 0": [1], "child 1": [1]}
