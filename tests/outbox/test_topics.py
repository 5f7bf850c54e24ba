"""`eventbus topics`, on real Kafka."""

import io
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command

from eventbus import schedule
from tests.outbox.conftest import Site
from tests.outbox.events import Step
from tests.services.managed_kafka import ManagedKafka
from tests.waiting import wait_until


def topics(*words):
    """The exit status, and everything printed."""
    output = io.StringIO()
    try:
        call_command("eventbus", "topics", *words, stdout=output, stderr=output)
    except CommandError as error:
        return error.returncode, f"{output.getvalue()}{error}"
    return 0, output.getvalue()


def described(site, name):
    return site.admin.describe_topics([site.topic(name)], 30).get(site.topic(name))


def await_match():
    """Brokers hear of a change a moment after the controller has made it."""
    wait_until(lambda: topics("plan")[0] == 0, message=lambda: topics("plan")[1], interval=0.1)


def test_plan_changes_nothing_and_apply_creates(site):
    config = {"retention.ms": 60_000, "preallocate": False, "min.cleanable.dirty.ratio": 1}
    site.configure(TOPICS={"order": {"PARTITIONS": 2, "REPLICATION": 1, "CONFIG": config}})
    status, output = topics("plan")
    assert (status, output.splitlines()[0]) == (2, f"+ {site.topic('order')}")
    assert described(site, "order") is None

    assert topics("apply")[0] == 0
    made = described(site, "order")
    assert (made.partitions, made.config["retention.ms"]) == (2, "60000")
    assert topics("plan") == (0, f"= {site.topic('order')}\n")


def test_adding_partitions_needs_the_flag_but_settings_do_not(site):
    site.configure(TOPICS={"walk": {"PARTITIONS": 4, "CONFIG": {"retention.ms": 60_000}}})
    status, output = topics("apply")
    assert status == 2
    assert "retention.ms: -1 -> 60000" in output
    assert "needs --add-partitions" in output
    wait_until(lambda: described(site, "walk").config["retention.ms"] == "60000")
    assert described(site, "walk").partitions == 3

    assert topics("apply", "--add-partitions")[0] == 0
    assert described(site, "walk").partitions == 4


def test_what_apply_cannot_do_is_named_and_left(site):
    site.configure(TOPICS={"walk": {"PARTITIONS": 2, "REPLICATION": 3}})
    status, output = topics("apply", "--add-partitions")
    assert status == 2
    assert "Partitions cannot be removed" in output
    assert "Its replication is 1, and 3 is declared" in output
    assert described(site, "walk").partitions == 3


def test_a_topic_that_the_broker_refuses_does_not_stop_the_others(site):
    bad = {"PARTITIONS": 1, "CONFIG": {"retention.mss": 1}}
    site.configure(TOPICS={"bad": bad, "good": {"PARTITIONS": 1}})
    status, output = topics("apply")
    assert status == 1
    assert "retention.mss" in output
    assert described(site, "good").partitions == 1


def test_schedule_topics_get_the_defaults_under_the_users_own_declaration(site):
    site.configure(
        SCHEDULES={"shop.schedules": {}, "reminders": {"STATES_SUFFIX": ".status"}},
        TOPICS={"reminders": {"PARTITIONS": 2, "CONFIG": {"segment.ms": 5000}}},
    )
    assert topics("apply")[0] == 0
    defaults = {
        "cleanup.policy": "compact",
        "min.cleanable.dirty.ratio": "0.1",
        "segment.ms": "3600000",
        "delete.retention.ms": "3600000",
        "segment.bytes": "52428800",
    }
    for name, partitions, config in [
        ("shop.schedules", 5, defaults),
        ("shop.schedules_states", 5, defaults),
        ("reminders", 2, defaults | {"segment.ms": "5000"}),
        ("reminders.status", 2, defaults),
    ]:
        made = described(site, name)
        assert (made.partitions, {key: made.config[key] for key in config}) == (partitions, config)


def test_a_project_that_schedules_nothing_is_planned_no_schedule_topic(site):
    assert topics("plan") == (0, 'EVENTBUS["default"]["TOPICS"] declares no topics.\n')


def test_an_uncompacted_schedule_topic_is_reported_and_mended(site, kafka):
    kafka.create_topic(site.topic("shop.schedules"), partitions=2)
    status, output = topics("plan")
    assert status == 2
    assert "DELETE SCHEDULES THAT HAVE NOT FIRED" in output
    assert topics("apply")[0] == 0
    await_match()
    assert described(site, "shop.schedules_states").partitions == 2


def test_compaction_is_all_that_an_existing_schedule_topic_must_have(site, kafka):
    """F62"""
    kafka.create_topic(site.topic("shop.schedules"), config={"cleanup.policy": "compact"})
    kafka.create_topic(site.topic("shop.schedules_states"))
    assert topics("plan")[0] == 0


@pytest.fixture(scope="module")
def managed_kafka(start_module_service):
    return start_module_service(ManagedKafka())


@pytest.mark.slow
@pytest.mark.django_db
@pytest.mark.parametrize("maker", ["apply", "the relay"])
@pytest.mark.parametrize(
    ("name", "segment_bytes"), [("reminders", "52428800"), ("vague", "1073741824")]
)
def test_a_schedule_topic_is_made_without_the_settings_that_the_broker_refuses(
    settings, spawn, managed_kafka, maker, name, segment_bytes
):
    """F62"""
    site = Site(settings, spawn, managed_kafka.url)
    site.configure(SCHEDULES={name: {}})
    if maker == "the relay":
        schedule(Step(walker="ann"), delay=timedelta(0), topic=name)
        assert site.drain() == 1
    assert topics("apply")[0] == 0
    await_match()
    config = described(site, name).config
    assert (config["cleanup.policy"], config["segment.bytes"]) == ("compact", segment_bytes)


@pytest.mark.slow
def test_a_declared_setting_that_the_broker_refuses_is_an_error(settings, spawn, managed_kafka):
    site = Site(settings, spawn, managed_kafka.url)
    site.configure(TOPICS={"shop.schedules": {"CONFIG": {"segment.ms": 5000}}})
    status, output = topics("apply")
    assert (status, "segment.ms cannot be set here" in output) == (1, True)
    assert described(site, "shop.schedules") is None


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"order": {}}, 'lacks "PARTITIONS"'),
        ({"order": {"PARTITION": 1}}, 'Did you mean "PARTITIONS"'),
        ({"shop.schedules_states": {"PARTITIONS": 2}}, "follows its schedule topic"),
    ],
)
def test_a_wrong_declaration_is_an_error_with_its_fix(memory, declared, message):
    memory.configure(TOPICS=declared, SCHEDULES={"shop.schedules": {}})
    status, output = topics("plan")
    assert (status, message in output) == (1, True)
