"""Keys that the released version read as raw text, while both versions run."""

import pytest

from tests.acceptance.site import Site
from tests.formats.samples import as_bytes
from tests.released import install_release

pytestmark = pytest.mark.slow

HANDLERS = """
    def work(label, event):
        if event.step == 0 and event.order_id != "fine" and not is_open("mended"):
            raise GiveUp("no")
        note(label, event)

    @handler("order", dedupe=True)
    def in_thread(event: Stepped):
        work("done", event)

    @Subscriber("tasks").handler("order")
    @shared_task
    def in_task(event: Stepped):
        if event.order_id == "7" and event.step == 0:
            note("began", event)
            wait_for("finish")
        note("task", event)
"""
KEYS = {"1042": (1042).to_bytes(8), "7": (7).to_bytes(4), "9": b'{"id":9}', "fine": b"fine"}
AGGREGATES = {"order": {"FORMAT": "json", "TYPE": "order.stepped"}}


@pytest.fixture
def site(tmp_path, spawn, kafka, postgres_url, private_redis):
    site = Site(tmp_path / "site", spawn, kafka.url, postgres_url, private_redis.url)
    site.old = {"SITE_PACKAGE": install_release(tmp_path / "release")}
    kafka.create_topic(site.topic)
    site.install(HANDLERS, AGGREGATES=AGGREGATES, DRAIN_TIMEOUT=0.2)
    return site


def produce(site, step):
    values = {id: as_bytes({"order_id": id, "step": step}) for id in KEYS}
    site.produce_raw([(KEYS[id], value, []) for id, value in values.items()])


def consume_all(site, env=None):
    process = site.consume("shop", "--until-idle", env=env)
    assert process.wait(120) == 0, process.describe()


def test_each_version_holds_an_aggregate_behind_the_others_dead_letter(site):
    for step, env in enumerate([site.old, None, site.old, None]):
        produce(site, step)
        consume_all(site, env)
    assert site.steps("done") == {"fine": [0, 1, 2, 3]}

    site.open("mended")
    for id in ("1042", "7", "9"):
        site.run("eventbus", "dead-letters", "replay", "--key", id)
    consume_all(site)

    assert site.steps("done") == {id: [0, 1, 2, 3] for id in KEYS}
    assert site.stored() == []


def test_what_the_release_handled_with_dedupe_is_not_handled_again(site, kafka):
    site.open("mended")
    produce(site, 0)
    consume_all(site, site.old)
    produce(site, 1)

    site.run("eventbus", "seek", "shop", "--earliest", "--yes")
    consume_all(site)

    assert site.steps("done") == {id: [0, 1] for id in KEYS}


def test_todays_consumer_waits_for_a_task_that_the_release_sent(site):
    """F23"""
    site.worker(env=site.old)
    produce(site, 0)
    old = site.consume("tasks", env=site.old)
    old.wait_until(lambda: site.seen("began") and len(site.seen("task")) == 3)
    assert old.stop() == 0

    produce(site, 1)
    new = site.consume("tasks")
    new.wait_until(lambda: {(id, 1) for id in ("1042", "9", "fine")} <= set(site.seen("task")))
    assert ("7" in site.steps("task"), len(site.seen("began"))) == (False, 1)
    site.open("finish")

    new.wait_until(lambda: ("7", 1) in site.seen("task"))
    assert site.steps("task")["7"] in ([0, 1], [0, 0, 1])
