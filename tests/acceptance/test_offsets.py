"""Commits on real Kafka, where the log is not the tidy one that was expected."""

from confluent_kafka import Consumer, Producer, TopicPartition

from eventbus.core.metadata import decode
from tests.acceptance.site import cloud_event
from tests.waiting import wait_until

FIRST_STEP_WAITS = """
    @handler("order")
    def work(event: Stepped):
        note("began", event)
        if event.step == 3:
            wait_for("slow")
"""


def commit_by_hand(site, kafka, offset, metadata):
    consumer = Consumer({"bootstrap.servers": kafka.bootstrap, "group.id": site.group()})
    consumer.commit(offsets=[TopicPartition(site.topic, 0, offset, metadata)], asynchronous=False)
    consumer.close()


def leave_a_gap_at_3(site, kafka):
    """Returns the metadata that says 4 to 9 are finished."""
    site.install(FIRST_STEP_WAITS, DRAIN_TIMEOUT=0.1)
    site.produce((f"o-{step}", step) for step in range(10))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.seen("began")) == 10)

    def recorded():
        (commit,) = kafka.commits(site.group())
        return decode(3, commit.metadata or "").ranges == [range(4, 10)] and commit.metadata

    metadata = consumer.wait_until(recorded)
    assert consumer.stop() == 0
    site.sql("DELETE FROM eventbus_handover")
    (site.folder / "journal").write_text("")
    site.open("slow")
    return metadata


def test_nothing_is_committed_past_a_record_that_has_not_run(site, kafka):
    """F2"""
    kafka.create_topic(site.topic)
    site.install(FIRST_STEP_WAITS, DRAIN_TIMEOUT=0.1, COMMIT_INTERVAL=0.001)
    site.produce(("o-1", step) for step in range(3, 5000))
    consumer = site.consume()
    consumer.wait_until(lambda: site.seen("began"))

    assert consumer.stop() == 0

    assert kafka.committed(site.group(), site.topic) == {0: 0}


def test_transactions_leave_no_lag_and_aborted_records_are_not_handled(site, kafka):
    """F14"""
    kafka.create_topic(site.topic)
    site.install(FIRST_STEP_WAITS)
    producer = Producer({"bootstrap.servers": kafka.bootstrap, "transactional.id": site.topic})
    producer.init_transactions(60)
    for step, end in enumerate(["commit", "abort", "commit"]):
        producer.begin_transaction()
        key, value, headers = cloud_event("o-1", step)
        producer.produce(site.topic, value, key, headers=headers)
        producer.flush(60)
        getattr(producer, f"{end}_transaction")(60)
    wait_until(lambda: kafka.end_offsets(site.topic) == {0: 6})

    site.run("consume", "--until-idle")

    assert site.steps("began") == {"o-1": [0, 2]}
    assert kafka.committed(site.group(), site.topic) == {0: 6}


def test_a_rewind_ignores_the_finished_offsets_that_it_carries_along(site, kafka):
    """F15"""
    kafka.create_topic(site.topic)
    commit_by_hand(site, kafka, 1, leave_a_gap_at_3(site, kafka))

    site.run("consume", "--until-idle")

    assert sorted(step for _, step in site.seen("began")) == list(range(1, 10))


def test_a_recreated_topic_ignores_the_finished_offsets_of_the_old_one(site, kafka):
    """F15"""
    kafka.create_topic(site.topic)
    metadata = leave_a_gap_at_3(site, kafka)
    admin = kafka.admin()
    admin.delete_topics([site.topic])[site.topic].result(60)
    wait_until(lambda: not kafka.commits(site.group()))
    kafka.create_topic(site.topic)
    site.produce((f"new-{step}", step) for step in range(10))
    commit_by_hand(site, kafka, 3, metadata)

    site.run("consume", "--until-idle")

    assert sorted(step for _, step in site.seen("began")) == list(range(3, 10))


def test_records_lost_to_retention_are_counted_aloud(site, kafka):
    """F16"""
    kafka.create_topic(site.topic)
    site.install(FIRST_STEP_WAITS)
    site.produce(("o-1", step) for step in range(10))
    commit_by_hand(site, kafka, 1, "")
    admin = kafka.admin()
    (deleted,) = admin.delete_records([TopicPartition(site.topic, 0, 8)]).values()
    deleted.result(60)

    output = site.run("consume", "--until-idle")

    assert site.steps("began") == {"o-1": [8, 9]}
    (line,) = (line for line in output.splitlines() if "ERROR" in line)
    assert " 7 " in line


def test_start_latest_is_committed_before_anything_can_be_missed(site, kafka):
    kafka.create_topic(site.topic, partitions=2)
    site.install('\n    shop = Subscriber("shop", start="latest")' + FIRST_STEP_WAITS)
    site.produce([("old", 0)], partition=0)
    site.run("consume", "--until-idle")
    assert kafka.committed(site.group(), site.topic) == {0: 1, 1: 0}

    site.produce([("new", 0)], partition=1)
    site.run("consume", "--until-idle")

    assert site.seen("began") == [("new", 0)]
