"""Reruns, rebuilds and edits, with real processes that die and a release that is older."""

import json
from collections import defaultdict

import pytest
from confluent_kafka import TopicPartition

from tests.acceptance.brokers import broker, only_on_kafka
from tests.acceptance.site import in_sequence, interleaved
from tests.released import install_release
from tests.waiting import wait_until

__all__ = ["broker"]
pytestmark = pytest.mark.slow

PROJECTION = """
    @handler("order", dedupe=True)
    {decorator}
    def project(event: Stepped):
        if event.step < 0:
            raise GiveUp("A step is never negative.")
        with connection.cursor() as cursor:
            cursor.execute(
                "INSERT INTO effect (order_id, step) VALUES (%s, %s)", [event.order_id, event.step]
            )
        if is_open("trap") and (event.order_id, event.step) == ("o-0", 5):
            note("trapped", event)
            wait_for("freed")
"""
RERUN = ("eventbus", "rerun", "project", "--key", "o-0", "--yes")


def install(site, broker, partitions=1, decorator="", **settings):
    broker.create_topic(site.topic, partitions)
    site.sql("CREATE TABLE effect (id serial, order_id text, step integer)")
    site.install(PROJECTION.format(decorator=decorator), **settings)


def effects(site):
    found = defaultdict(list)
    for order_id, step in site.sql("SELECT order_id, step FROM effect ORDER BY id"):
        found[order_id].append(step)
    return dict(found)


def wait_for_effects(site, count):
    wait_until(lambda: site.sql("SELECT count(*) FROM effect")[0][0] >= count, 180)


def twice(orders, steps):
    return {order: once * 2 for order, once in in_sequence(orders, steps).items()}


def kill_the_trapped(site, consumers):
    """Kills the consumer that is inside step 5 of o-0, with that effect uncommitted."""
    (trapped,) = wait_until(lambda: site.notes("trapped"), 120)
    site.close("trap")
    next(each for each in consumers if each.pid == trapped.pid).kill()


def test_the_next_consumer_carries_out_what_was_asked_while_none_ran(site, broker):
    install(site, broker, partitions=2)
    site.produce([*interleaved(4, 3), ("bad", -1), ("bad", 1)])
    output = site.run("consume", "--until-idle")
    assert "shop has 1 dead letter, and 1 event held behind. See `manage.py eventbus" in output

    site.run(*RERUN)
    (letter, _) = site.dead_letters()
    site.run("eventbus", "dead-letters", "replay", str(letter["id"]), "--data", '{"step": 0}')
    output = site.run("consume", "--until-idle")

    assert effects(site) == in_sequence(4, 3) | twice(1, 3) | {"bad": [0, 1]}
    assert "dead letter" not in output


def test_several_processes_end_by_naming_the_dead_letters_once(site, broker):
    install(site, broker, partitions=2)
    site.produce([("bad", -1)])
    output = site.run("consume", "--until-idle", "--processes", "2")
    assert output.count("shop has 1 dead letter.") == 1


def test_a_rerun_keeps_its_order_among_live_events(site, broker):
    install(site, broker, partitions=4)
    site.consume(), site.consume()
    site.produce(interleaved(8, 50))
    wait_for_effects(site, 400)

    rerun, sent = site.start(*RERUN), 50
    while effects(site)["o-0"].count(49) < 2:
        site.produce((f"o-{order}", sent) for order in range(8))
        sent += 1
    assert rerun.wait() == 0
    site.produce((f"o-{order}", sent) for order in range(8))
    wait_until(lambda: all(steps[-1] == sent for steps in effects(site).values()))

    found = effects(site)
    restart = found["o-0"].index(0, 1)
    everything = in_sequence(8, sent + 1)
    assert found == everything | {"o-0": [*range(restart), *everything["o-0"]]}


def test_a_rerun_whose_consumer_is_killed_has_each_effect_once_more(site, broker):
    install(site, broker, partitions=4)
    consumers = [site.consume(), site.consume()]
    site.produce(interleaved(8, 10))
    wait_for_effects(site, 80)
    site.open("trap")

    site.run(*RERUN)
    kill_the_trapped(site, consumers)

    wait_for_effects(site, 90)
    wait_until(lambda: not site.stored())
    assert effects(site) == in_sequence(8, 10) | twice(1, 10)


def test_a_rebuild_survives_a_kill_while_it_prepares_and_another_while_it_runs(site, broker):
    install(site, broker, partitions=6)
    consumers = [site.consume() for _ in range(3)]
    site.produce(interleaved(100, 20))
    wait_for_effects(site, 2000)
    site.open("trap")

    with site.connect() as locker:
        locker.execute("BEGIN; LOCK eventbus_inboxentry")
        site.run("eventbus", "rebuild", "shop", "--yes")
        stuck = wait_until(lambda: [each for each in consumers if "cannot rebuild" in each.output])
        stuck[0].kill()
        site.produce((f"o-{order}", 20) for order in range(100))
    kill_the_trapped(site, consumers)
    site.consume()

    wait_for_effects(site, 4100)
    status = site.run("eventbus", "rebuild", "shop", "--status", "--wait")
    assert "It has finished, after 2,000 events." in status
    assert effects(site) == {order: [*steps, 20] for order, steps in twice(100, 20).items()}


@only_on_kafka
def test_a_celery_task_is_edited_rerun_and_rebuilt_past_dedupe(site, broker):
    install(site, broker, decorator="@shared_task")
    site.worker()
    site.consume()
    site.produce([("o-0", 0), ("o-0", 1)])
    wait_for_effects(site, 2)

    site.run(*RERUN)
    wait_for_effects(site, 4)
    site.run("eventbus", "rebuild", "shop", "--yes", "--wait")
    site.produce([("o-0", -1)])
    (letter,) = wait_until(site.dead_letters)
    site.run("eventbus", "dead-letters", "replay", str(letter["id"]), "--data", '{"step": 2}')

    wait_for_effects(site, 7)
    assert effects(site) == {"o-0": [0, 1, 0, 1, 0, 1, 2]}


@only_on_kafka
def test_both_say_where_retention_has_cut_the_history(site, broker):
    install(site, broker)
    site.produce(interleaved(1, 10))
    site.run("consume", "--until-idle")
    admin = broker.admin()
    for deletion in admin.delete_records([TopicPartition(site.topic, 0, 7)]).values():
        deletion.result()

    assert "Retention has deleted earlier records" in site.run(*RERUN, "--dry-run")
    assert "its first 7 records are gone" in site.run("eventbus", "rebuild", "shop", "--yes")
    site.run("consume", "--until-idle")
    assert effects(site) == {"o-0": [*range(10), 7, 8, 9]}


@only_on_kafka
def test_the_release_runs_no_unedited_data_and_leaves_repairs_to_today_s_code(
    site, broker, tmp_path
):
    broker.create_topic(site.topic)
    site.install("""
        @handler("order", dedupe=True)
        def project(event: Stepped):
            if event.step < 0 and not is_open("lenient"):
                raise GiveUp("A step is never negative.")
            note("done", event)
    """)
    site.produce([("o-0", 0), ("bad", -1), ("bad", 1)])
    site.run("consume", "--until-idle")
    (letter, _) = site.dead_letters()
    edit = ("eventbus", "dead-letters", "replay", str(letter["id"]), "--data", '{"step": 0}')
    site.open("lenient")
    release = {"SITE_PACKAGE": install_release(tmp_path / "release")}

    old = site.consume(env=release)
    site.produce([("o-0", 1)])
    old.wait_until(lambda: site.steps("done") == {"o-0": [0, 1]})
    old.wait_until(lambda: site.sql("SELECT id FROM eventbus_presence"))
    assert "Finish the deploy first." in site.run(*edit, status=1)
    assert "no consumer of an earlier release" in site.run(*RERUN)
    assert (old.stop(), site.steps("done")) == (0, {"o-0": [0, 1]})
    site.run("consume", "--until-idle")
    assert site.steps("done") == {"o-0": [0, 1, 0, 1]}

    site.run(*edit)
    site.run("eventbus", "rebuild", "shop", "--yes")
    site.produce([("o-0", 2)])
    old = site.consume(env=release)
    old.wait_until(lambda: site.steps("done")["o-0"][-1] == 2 and "NoHandler" in errors(site))
    assert old.stop() == 0
    assert -1 not in site.steps("done").get("bad", [])
    site.run("consume", "--until-idle")
    assert site.steps("done")["o-0"] == [0, 1, 0, 1, 2, 0, 1, 2]
    assert len(json.loads(site.run("eventbus", "log", "--json"))) == 3


def errors(site):
    return [error for (error,) in site.sql("SELECT error_type FROM eventbus_deadletter")]
