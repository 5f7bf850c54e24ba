"""The relay and the scheduler inside `consume`."""

import pytest

from eventbus import publish
from eventbus.models import OutboxRow
from tests.acceptance.site import Site
from tests.outbox.events import Step

HANDLERS = """
from datetime import timedelta
from eventbus import publish, schedule

@handler("order", dedupe=True, retry=RetryPolicy(attempts=3, delay=0.01))
def step(envelope: Envelope[Stepped]) -> None:
    event = envelope.event
    following = Stepped(order_id=event.order_id, step=event.step + 1)
    if event.step == 0:
        publish(following)
        if envelope.attempt == 1:
            raise RuntimeError("rolled back, with what it published")
    elif event.step == 1:
        schedule(following, delay=timedelta(0))
    note(f"{envelope.id},{envelope.correlation_id},{envelope.causation_id}", event)
"""


def test_a_deduplicated_handler_publishes_once_and_passes_on_its_lineage(
    tmp_path, kafka, postgres_url, spawn
):
    site = Site(tmp_path / "site", spawn, kafka.url, postgres_url)
    kafka.create_topic(site.topic)
    site.install(HANDLERS)
    site.produce([("o-1", 0), ("o-1", 0)])
    site.run("consume", "--until-idle")

    assert [note.step for note in site.notes()] == [0, 1, 2]
    first, second, third = (note.label.split(",") for note in site.notes())
    assert first == ["o-1-0", "None", "None"]
    assert second[1:] == ["o-1-0", "o-1-0"]
    assert third[1:] == ["o-1-0", second[0]]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("processes", ["1", "2"])
def test_until_idle_fails_on_a_row_that_is_always_refused(site, processes):
    publish(Step(walker="ann"))
    OutboxRow.objects.update(version=2, attempts=4)
    job = site.python("-m", "django", "consume", "--until-idle", "--processes", processes)
    job.wait_for_line("The outbox cannot be emptied.")
    assert job.wait() == 1
