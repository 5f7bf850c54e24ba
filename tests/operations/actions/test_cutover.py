"""`eventbus cutover`, from the test database to real Kafka."""

import contextlib
import io
import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest
from celery import shared_task
from django.core.management import CommandError, call_command

from eventbus import Subscriber, cancel, publish, publish_many, schedule
from eventbus.brokers.base import OutgoingRecord, TopicSpec, partition_for
from eventbus.brokers.database.admin import DatabaseAdmin
from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.producer import KafkaProducer
from eventbus.core.acks import AckManager
from eventbus.core.records import Partition
from eventbus.executors.celery.redis_state import RedisState, ReportDetail, TaskLease
from eventbus.executors.celery.settings import redis_for
from eventbus.models import Control, DeadLetter, LastReading, LogCommit, OutboxRow, RelayLease
from eventbus.models.console import group_id
from eventbus.models.log import log_key
from eventbus.operations.actions.cutover import state, steps
from eventbus.operations.actions.cutover.plan import KafkaTarget
from eventbus.operations.actions.cutover.topic_copy import HandledOffsets
from eventbus.operations.health.subscribers import known_subscribers
from eventbus.outbox.lease import RelayLeaseHolder
from eventbus.outbox.table import OutboxTable
from eventbus.scheduler.records import read_key, read_record
from eventbus.store.claims import Claim, take
from eventbus.store.handovers import replace_leases
from tests.outbox.conftest import Site
from tests.outbox.events import Step
from tests.services import free_port

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.usefixtures("only_own_declarations"),
]


class Crash(BaseException):
    pass


class Project(Site):
    """On the database broker, with the topic of `Step`."""

    def __init__(self, settings, kafka):
        super().__init__(settings, None, "database://")
        self.configure(OUTBOX_DATABASES=["default"])
        self.kafka = kafka
        self.walk = self.topic("walk")

    @property
    def target(self):
        return KafkaTarget(self.connection, self.kafka.url)

    def log(self, walkers, numbers):
        publish_many(Step(walker=each, number=n) for n in numbers for each in walkers)
        self.drain()

    def handle(self, name, is_handled):
        """Commits what a consumer would, if it had finished only these events."""
        group = self.topic(f"shop.{name}")
        ranges, records = self.admin.offset_ranges([self.walk], 30), self.records()
        self.admin.set_offsets(group, dict.fromkeys(ranges, 0), 30)
        for partition in ranges:
            acks = AckManager(0)
            for record in (each for each in records if each.partition == partition.number):
                acks.track(record)
                if is_handled(*json.loads(record.value).values()):
                    acks.ack(record.offset)
            point = acks.checkpoint(4096)
            row = LogCommit.objects.filter(id=log_key(group, *partition))
            row.update(log_offset=point.level, metadata=point.metadata)

    def cutover(self, *words, to=None):
        """The exit status, and everything printed."""
        output = io.StringIO()
        words = words if "--cancel" in words else ("--to", to or self.kafka.url, *words)
        try:
            call_command("eventbus", "cutover", *words, stdout=output)
        except CommandError as error:
            return error.returncode, f"{output.getvalue()}{error}"
        return 0, output.getvalue()

    def move(self):
        status, output = self.cutover("--yes")
        assert status == 0, output
        return output

    def on_kafka(self, name="walk"):
        admin = self.target.admin
        return admin.read(admin.offset_ranges([self.topic(name)], 30), 30)

    def left_for(self, name):
        """{walker: the numbers that a consumer on Kafka would handle, in order}"""
        admin, found = self.target.admin, defaultdict(list)
        partitions = list(admin.offset_ranges([self.walk], 30))
        commits = admin.commits(self.topic(f"shop.{name}"), partitions, 30)
        acks = {each.number: AckManager(*commits[each][:2]) for each in partitions}
        for record in self.on_kafka():
            assert record.partition == partition_for(record.key, len(partitions))
            tracker = acks[record.partition]
            if record.offset >= tracker.next and tracker.track(record):
                event = json.loads(record.value)
                found[event["walker"]].append(event["number"])
        return dict(found)


@pytest.fixture
def project(settings, kafka):
    return Project(settings, kafka)


def subscriber(name, **options):
    def work(event: Step): ...

    Subscriber(name, **options).handler("walk")(work)


@pytest.mark.parametrize(
    "partitions", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 8, 11))]
)
def test_each_group_is_left_with_exactly_what_it_had_yet_to_handle(project, partitions):
    walkers = [f"w{number}" for number in range(20)]
    project.log(walkers, range(4))
    project.handle("quick", lambda walker, number, _: walker != "w3" or number < 2)
    project.handle("slow", lambda walker, number, _: number == 0 or walker == "w7")
    ids = {(r.key, r.value): dict(r.headers)["ce_id"] for r in project.records()}
    project.configure(TOPICS={"walk": {"PARTITIONS": partitions}})

    project.move()
    assert project.left_for("quick") == {"w3": [2, 3]}
    assert project.left_for("slow") == {each: [1, 2, 3] for each in walkers if each != "w7"}
    copied = project.on_kafka()
    assert len(copied) == 19 * 3
    assert all(dict(r.headers)["ce_id"] == ids[r.key, r.value] for r in copied)


@pytest.mark.slow
def test_a_subscriber_that_has_never_run_keeps_its_start(project):
    project.log(["ann"], [1, 2])
    between = datetime.fromtimestamp((project.records()[-1].timestamp + 1) / 1000, UTC)
    project.log(["ann"], [3])
    for name, start in [("first", "earliest"), ("since", between), ("last", "latest")]:
        subscriber(name, start=start)
    project.move()
    assert project.left_for("first") == {"ann": [1, 2, 3]}
    assert project.left_for("since") == {"ann": [3]}
    assert project.left_for("last") == {}


@pytest.mark.slow
def test_an_aggregate_that_changed_partitions_in_the_log_keeps_its_order(project):
    walkers = [f"w{number}" for number in range(20)]
    project.admin.create_topic(TopicSpec(name=project.walk, partitions=3), 30)
    project.log(walkers, [1])
    project.admin.alter_topic(TopicSpec(name=project.walk, partitions=4), 30)
    project.log(walkers, [2])
    subscriber("all")
    project.move()
    assert project.left_for("all") == {each: [1, 2] for each in walkers}


def test_metadata_that_a_consumer_would_ignore_skips_nothing(project):
    """F15"""
    project.log(["ann"], [1, 2, 3])
    project.handle("odd", lambda walker, number, _: number == 2)
    commit = LogCommit.objects.exclude(metadata="").get()
    version, level, _, runs = commit.metadata.split(":")
    commit.metadata = f"{version}:{level}:bad:{runs}"
    commit.save()
    project.move()
    assert project.left_for("odd") == {"ann": [1, 2, 3]}


@pytest.mark.slow
def test_a_compacted_topic_comes_whole_and_is_still_not_handled_again(project):
    project.configure(TOPICS={"walk": {"PARTITIONS": 2, "CONFIG": {"cleanup.policy": "compact"}}})
    project.log(["ann", "bob"], [1])
    project.handle("done", lambda *_: True)
    project.move()
    assert (len(project.on_kafka()), project.left_for("done")) == (2, {})


def test_only_pending_schedules_come_and_they_go_where_the_relay_will_look(project):
    later = timedelta(days=1)
    schedule(Step(walker="kept"), delay=later, id="kept")
    schedule(Step(walker="replaced", number=1), delay=later, id="replaced")
    schedule(Step(walker="replaced", number=2), delay=later, id="replaced")
    cancel(schedule(Step(walker="cancelled"), delay=later))
    schedule(Step(walker="fired"), delay=later, id="fired")
    project.drain()
    (fired,) = (r for r in project.records("shop.schedules") if r.key.startswith(b"fired/"))
    project.write("shop.schedules", (fired.key, None), partition=fired.partition)
    project.configure(TOPICS={"shop.schedules": {"PARTITIONS": 3}})

    project.move()
    copied = project.on_kafka("shop.schedules")
    events = [json.loads(read_record(each.value).value) for each in copied]
    assert sorted((e["walker"], e["number"]) for e in events) == [("kept", 0), ("replaced", 2)]
    assert all(r.partition == partition_for(read_key(r.key)[0], 3) for r in copied)
    name = project.topic("shop.schedules")
    made = project.target.admin.describe_topics([name], 30)[name]
    assert made.config["cleanup.policy"] == "compact"


def test_the_plan_changes_nothing(project):
    project.log(["ann"], [1, 2, 3])
    project.handle("theirs", lambda walker, number, _: number == 1)
    status, output = project.cutover()
    assert (status, output.splitlines()[-1]) == (1, "Nothing was moved. Add --yes to go ahead.")
    rows = [line.split() for line in output.splitlines()]
    assert [project.walk, "to", "create", "8", "2"] in rows
    assert [project.topic("shop.theirs"), project.walk, "2"] in rows
    assert f"are not this project's: {project.topic('shop.theirs')}." in output
    assert project.admin.moved_to(30) == ""
    assert project.target.admin.describe_topics([project.walk], 30) == {}


def test_everything_in_the_way_is_named_at_once(project, kafka):
    subscriber("billing")
    group = project.topic("shop.billing")
    project.log(["ann"], [1])
    kafka.create_topic(project.walk)
    producer = project.target.broker.producer()
    producer.send(OutgoingRecord(project.walk, b"ann", b"theirs"), lambda error: None)
    assert producer.flush(30) == 0
    ids = dict.fromkeys(["identity", "lane_id", "partition_id"], group_id(group))
    DeadLetter.objects.create(subscriber="billing", group=group, partition=0, offset=0, **ids)
    for kind in Control.Kind:
        Control.objects.create(
            group_id=group_id(group), kind=kind, topic=project.walk, partition=0, asked_at=0
        )
    assert RelayLeaseHolder(project.topic("default"), "default", 60).acquire()

    status, output = project.cutover("--yes")
    assert [line.partition(".")[0][:32] for line in output.splitlines() if line[:1] == "!"] == [
        f"! A relay is running at {RelayLease.objects.get().holder}".partition(".")[0][:32],
        "! billing has 1 dead letter, hel",
        "! billing has a seek waiting",
        "! billing has a rerun or a rebui",
        "! billing has a paused partition",
        f'! "{project.namespace}',
    ]
    assert "on Kafka has had records that are not this cutover's" in output
    assert (status, project.admin.moved_to(30)) == (1, "")


def test_positions_that_no_commit_could_list_are_in_the_way(project, monkeypatch):
    project.log(["ann"], range(200))
    project.handle("patchy", lambda walker, number, _: number % 7 in (1, 4))
    project.handle("behind", lambda *_: False)
    fits = HandledOffsets.fits
    monkeypatch.setattr(HandledOffsets, "fits", lambda self, limit: fits(self, 20))
    status, output = project.cutover("--yes")
    assert (status, "so some would be repeated" in output) == (1, True)


def test_a_dead_letter_that_comes_after_the_plan_leaves_the_log_open(project, monkeypatch):
    project.log(["ann"], [1])
    project.handle("billing", lambda *_: True)
    group = project.topic("shop.billing")
    ids = dict.fromkeys(["identity", "lane_id", "partition_id"], group_id(group))
    letter = DeadLetter(subscriber="billing", group=group, partition=0, offset=0, **ids)
    monkeypatch.setattr("eventbus.management.subcommands.cutover.confirm", lambda _: letter.save())
    status, output = project.cutover()
    assert (status, "billing has 1 dead letter" in output) == (1, True)
    project.log(["ann"], [2])
    assert project.numbers() == {"ann": [1, 2]}


def crash(project, monkeypatch, owner, name, call=1):
    """Runs a cutover that dies just after that call of that function."""
    original, calls = getattr(owner, name), []

    def dying(*arguments, **options):
        result = original(*arguments, **options)
        calls.append(name)
        if len(calls) == call:
            raise Crash
        return result

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, name, dying)
        project.cutover("--yes")
    # As if its lease had run out.
    RelayLease.objects.filter(channel="eventbus cutover").delete()


@pytest.mark.slow
def test_it_can_be_run_again_after_a_crash_at_each_step(project, monkeypatch):
    walkers = [f"w{number}" for number in range(10)]
    project.log(walkers, range(3))
    project.handle("a", lambda walker, number, _: walker != "w1")
    project.handle("b", lambda walker, number, _: False)
    monkeypatch.setattr(steps, "_RECORDS_A_BATCH", 7)
    crash(project, monkeypatch, state, "record")
    crash(project, monkeypatch, DatabaseAdmin, "mark_moved")
    crash(project, monkeypatch, KafkaAdmin, "create_topic")
    crash(project, monkeypatch, KafkaProducer, "flush")
    crash(project, monkeypatch, KafkaProducer, "send", call=10)
    assert 7 <= len(project.on_kafka()) < 30
    crash(project, monkeypatch, KafkaAdmin, "set_commits")
    crash(project, monkeypatch, state, "record_copied")
    crash(project, monkeypatch, steps, "_delete_appended_rows")

    project.configure(URL=project.kafka.url)
    for command in (["consume"], ["eventbus", "relay"], ["eventbus", "scheduler"]):
        with pytest.raises(CommandError, match="the cutover to it has not finished"):
            call_command(*command, "--until-idle")
    project.configure(URL="database://")
    project.move()
    assert project.left_for("a") == {"w1": [0, 1, 2]}
    assert project.left_for("b") == {each: [0, 1, 2] for each in walkers}


@pytest.mark.slow
def test_running_it_after_the_end_does_not_rewind_kafka(project):
    project.log(["ann"], [1])
    project.handle("a", lambda *_: False)
    project.move()
    place = Partition(project.walk, partition_for(b"ann", 8))
    project.target.admin.set_offsets(project.topic("shop.a"), {place: 1}, 30)
    assert "has been copied" in project.move()
    assert project.left_for("a") == {}
    assert "cannot be cancelled" in project.cutover("--cancel")[1]


def test_a_record_that_another_producer_slips_in_stops_it_before_any_commit(project, monkeypatch):
    project.log(["ann"], [1, 2])
    project.handle("a", lambda *_: False)
    send = steps._send

    def doubling(records, *rest):
        first, *others = records
        send(iter([first, first, *others]), *rest)

    monkeypatch.setattr(steps, "_send", doubling)
    status, output = project.cutover("--yes")
    assert (status, "Delete that topic" in output) == (1, True)
    assert project.kafka.committed(project.topic("shop.a")) == {}


def test_a_row_that_a_dead_relay_had_appended_is_not_sent_again(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OutboxTable, "remove", lambda self, rows: list(rows))
        project.log(["ann"], [1])
    publish(Step(walker="ann", number=2))
    assert (project.numbers(), OutboxRow.objects.count()) == ({"ann": [1]}, 2)
    project.move()
    project.configure(URL=project.kafka.url)
    project.drain()
    assert project.numbers() == {"ann": [1, 2]}


def test_an_unfinished_cutover_can_be_cancelled_but_not_redirected(project, monkeypatch):
    project.log(["ann"], [1])
    crash(project, monkeypatch, DatabaseAdmin, "mark_moved")
    status, output = project.cutover("--yes", to=f"kafka://127.0.0.1:{free_port()}")
    assert (status, f"closed for a cutover to {project.kafka.url}" in output) == (1, True)
    assert project.cutover("--cancel")[0] == 0
    project.log(["ann"], [2])
    assert project.numbers() == {"ann": [1, 2]}


@pytest.mark.slow
def test_two_cutovers_do_not_run_at_once(project):
    project.configure(RELAY_LEASE=1)
    assert RelayLeaseHolder("eventbus cutover", "default", 60).acquire()
    status, output = project.cutover("--yes")
    assert (status, "Another cutover is running" in output) == (1, True)


@pytest.mark.parametrize(
    ("url", "to", "message"),
    [
        ("database://", "nats://127.0.0.1:1", "--to must name Kafka"),
        ("database://", "kafka://", "is not a list of hosts and ports"),
        ("memory://", "kafka://127.0.0.1:1", "A cutover starts from database://"),
    ],
)
def test_a_wrong_url_is_refused(project, url, to, message):
    project.configure(URL=url)
    status, output = project.cutover("--yes", to=to)
    assert (status, message in output) == (1, True)


@pytest.mark.slow
def test_services_that_share_the_log_move_together(project):
    """The other service's scheduler has never run, and its dead letter is seen only by itself."""
    project.log(["ann"], [1, 2])
    project.handle("billing", lambda walker, number, _: number == 1)
    cancel(schedule(Step(walker="cancelled"), delay=timedelta(days=1)))
    schedule(Step(walker="kept"), delay=timedelta(days=1), id="kept")
    project.drain()
    project.configure(SERVICE="warehouse")
    project.move()
    assert project.left_for("billing") == {"ann": [2]}
    (kept,) = project.on_kafka("shop.schedules")
    assert kept.partition == partition_for(b"kept", 5)

    group = project.topic("shop.billing")
    ids = dict.fromkeys(["identity", "lane_id", "partition_id"], group_id(group))
    DeadLetter.objects.create(subscriber="billing", group=group, partition=0, offset=0, **ids)
    project.configure(SERVICE="shop")
    assert "! This project had 1 dead letter" in project.move()
    assert len(project.on_kafka()) == 1


def test_a_process_with_the_old_url_cannot_seek_on_kafka_by_the_logs_offsets(project, admin_client):
    """Web processes keep the old URL for a while, and the console runs in them."""
    subscriber("billing")
    project.log(["ann"], [1, 2, 3])
    project.handle("billing", lambda walker, number, _: number < 3)
    page = "/admin/eventbus/console/subscribers/billing/seek/"
    preview = admin_client.get(page, {"to": "latest"}).context["token"]
    project.move()

    refusal = admin_client.post(page, {"moves": preview}, follow=True)
    assert not Control.objects.exists()
    assert f"has moved to {project.target.url}" in refusal.text
    with pytest.raises(CommandError, match="has moved to"):
        call_command("eventbus", "seek", "billing", "--latest", "--dry-run", stdout=io.StringIO())
    assert not LastReading.objects.exists()


@pytest.mark.slow
def test_another_services_waiting_seek_is_not_carried_out_on_kafka(project):
    project.log(["ann"], [1, 2, 3])
    project.handle("billing", lambda walker, number, _: number < 3)
    project.configure(SERVICE="warehouse")
    project.move()
    project.configure(SERVICE="shop")
    subscriber("billing")
    row = {"group_id": group_id(project.topic("shop.billing")), "asked_at": 0}
    Control.objects.create(kind="seek", topic=project.walk, partition=0, offset=1, **row)
    Control.objects.create(kind="rerun", topic=project.walk, partition=0, offset=1, **row)
    Control.objects.create(kind="pause", **row)

    output = project.move()
    assert [each.kind for each in Control.objects.all()] == ["pause"]
    assert "The waiting seek of billing is dropped" in output


def test_a_celery_task_that_has_outlived_a_clean_exit_is_in_the_way(project, redis_server):
    """Its aggregate may get another partition, whose owner would not wait for the task."""

    @Subscriber("billing").handler("walk")
    @shared_task
    def export(event: Step): ...

    project.configure(REDIS_URL=redis_server.url)
    project.log(["ann"], [1])
    project.handle("billing", lambda *_: False)
    (config,) = known_subscribers()
    lease = TaskLease("token", 0, 10, "worker-1", 7, {f"{project.walk}[0]": ["ann"]})
    with contextlib.closing(redis_for(config.handlers, project.connection)) as redis:
        tasks = RedisState(redis, project.connection, config.group)
        tasks.renew("eventbus-a-1", lease)
        assert "! A Celery task of billing is running on worker-1." in project.cutover()[1]
        tasks.finish("eventbus-a-1", lease, "done", ReportDetail())
    assert "!" not in project.cutover()[1]

    project.configure(REDIS_URL=f"redis://127.0.0.1:{free_port()}")
    assert "! Celery tasks of billing may be running. Redis at" in project.cutover()[1]


def test_work_that_a_stopped_consumer_has_left_running_is_in_the_way(project, redis_server):
    @Subscriber("billing").handler("walk")
    @shared_task
    def render(event: Step): ...

    project.configure(REDIS_URL=redis_server.url)
    project.log(["ann"], [1])
    project.handle("billing", lambda *_: False)
    claim = Claim("billing", project.topic("shop.billing"), Partition(project.walk, 0), "default")
    take({claim: 0})
    replace_leases([], [(claim, "ann")], "default")
    status, output = project.cutover("--yes")
    assert status == 1
    assert "! A handler of billing is still running." in output
    assert "! The last consumer of billing did not exit cleanly" in output


def test_an_empty_log_is_not_closed_for_a_kafka_that_does_not_answer(project, monkeypatch):
    monkeypatch.setattr("eventbus.operations.actions.cutover.plan.TIMEOUT", 1)
    status, output = project.cutover("--yes", to=f"kafka://127.0.0.1:{free_port()}")
    assert (status, project.admin.moved_to(30)) == (1, "")
    assert "Kafka" in output
