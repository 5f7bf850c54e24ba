"""Reports, history, and the formats in which they are stored."""

from datetime import timedelta
from uuid import UUID

import msgspec

from eventbus import Envelope, RetryAfter
from eventbus.admin.charts import lag_chart, throughput_chart
from eventbus.brokers.base import GroupPosition, OffsetRange
from eventbus.models import LastReading, Presence, Sample
from eventbus.models.console import decode, group_id
from eventbus.operations.health.subscribers import subscriber_named
from eventbus.operations.reporting import history, lag_samples, reports
from eventbus.operations.reporting import monitor as monitoring
from eventbus.operations.reporting.lag_samples import LagPoint, LagSample
from eventbus.operations.reporting.reports import ProcessReport
from tests.waiting import wait_until

STORED_REPORT = (
    b'{"version":1,"group":"g","process":"host:7","at":100.0,"uptime":9.0,'
    b'"holdings":[["order",0,5,2,8,90.5,9.0,6.0,false,false]],'
    b'"blockers":[{"topic":"order","partition":0,"offset":5,"activity":"running","age":6.0,'
    b'"pins_commit":true,"aggregate_id":"o-1"}],'
    b'"handlers":[{"name":"work","rate":1.0,"error_rate":0.0,"busy":0.5,"running":1,'
    b'"succeeded":3,"failed":0,"outage":null}],"busiest":{"o-1":2}}'
)
STORED_READING = (
    b'{"version":1,"subscriber":"shop","connection":"default","group":"g","topics":["order"],'
    b'"places":[["order",0,1,10,5,5,5,94.0,8,null,null]],'
    b'"now":[100.0,5,10,8],"past":[[90.0,0,5,5]],"peaks":{"10":5}}'
)


def test_stored_documents_are_still_read_and_written():
    report, sample = decode(STORED_REPORT, ProcessReport), decode(STORED_READING, LagSample)
    reported, entry = report.partitions[0], sample.partitions[0]
    assert (reported.level, reported.pending, reported.finished, reported.pinned_for) == (
        5,
        2,
        8,
        6,
    )
    assert (entry.start, entry.end, entry.lag, entry.finished) == (1, 10, 5, 8)
    assert list(map(msgspec.json.encode, (report, sample))) == [
        # Version 0.1 passes over the fields that it does not know.
        STORED_REPORT[:-1].replace(b"false]]", b'false,"",null]]').replace(b',"outage":null', b"")
        + b',"troubles":[],"unknown_types":[],"pauses_changed_at":null,"deferred":[]'
        + b',"tenants":{},"does_repairs":false}',
        STORED_READING[:-1]
        .replace(b"10,8]", b"10,8,null]")
        .replace(b"5,5]]", b"5,5,null]]")
        .replace(b"null,null]]", b"null,null,0.0]]")
        + b',"growths":[],"unknown":[],"skips":[]}',
    ]
    assert group_id("shop.billing") == UUID("629dbb79-0057-57c8-939a-f9fa6dedc795")


def test_a_document_of_a_later_version_is_passed_over():
    assert decode(STORED_REPORT.replace(b'"version":1', b'"version":2'), ProcessReport) is None


def test_a_report_names_the_failing_event_and_the_longest_queue(shop):
    def work(envelope: Envelope[dict]):
        if envelope.aggregate_id == "o-2":
            raise RetryAfter(600)

    shop.declare(handler=work)
    shop.send("o-1", 0)
    shop.send("o-2", 0, 1, 2)
    shop.start()

    snapshot = shop.wait(lambda snapshot: snapshot.blockers and snapshot.lag == 3)

    (blocker,), (report,) = snapshot.blockers, snapshot.reports
    assert (blocker.aggregate_id, blocker.offset, blocker.handler) == ("o-2", 1, "work")
    assert (blocker.activity, blocker.attempt, blocker.behind) == ("retrying", 2, 2)
    assert blocker.error.startswith("RetryAfter")
    assert report.busiest == {"o-2": 3}
    assert [(each.name, each.succeeded, each.failed) for each in report.handlers] == [
        ("work", 1, 1)
    ]
    assert shop.lag() == [(1, 4, 3, "backing_off")]


def test_a_report_counts_only_until_it_lapses(db, monkeypatch):
    report = decode(STORED_REPORT, ProcessReport)
    reports.save({UUID(int=1): report}, "default")
    monkeypatch.setattr(reports, "LIFETIME", timedelta(seconds=-1))
    reports.save({UUID(int=2): report}, "default")

    assert reports.live(["g", "other"], "default") == {"g": [report], "other": []}
    reports.prune("default")
    assert [row.pk for row in Presence.objects.all()] == [UUID(int=1)]


def test_a_consumer_samples_by_itself_and_prunes_what_is_gone(shop, monkeypatch):
    monkeypatch.setattr(monitoring, "SAMPLE_EVERY", 0.1)
    shop.declare()
    lag_samples.save([old := decode(STORED_READING, LagSample)], "default", subscription=False)
    history.record([old], "default")
    shop.start()

    shop.send("o-1", 0, 1)

    wait_until(lambda: Sample.objects.filter(step=1800, arrived=2, handled=2).exists())
    wait_until(lambda: not Sample.objects.filter(group_id=group_id("g")).exists())
    assert [row.group_id for row in LastReading.objects.all()] == [group_id(shop.group)]


def test_history_reuses_its_rows_and_keeps_peaks(shop):
    shop.declare()
    config, sample = subscriber_named("shop"), None
    week = history.PERIODS["week"]
    for at, lag in [(0, 1), (week.seconds, 2), (week.seconds + 1, 90), (week.seconds + 2, 3)]:
        entry = {
            "partition": (shop.topic, 0),
            "offset_range": OffsetRange(0, lag),
            "committed": 0,
            "lag": lag,
        }
        positions = [GroupPosition(group=config.group, **entry)]
        sample = lag_samples.next_sample(sample, config, positions, {}, at, history.STEPS)
        history.record([sample], "default")

    assert sorted(Sample.objects.values_list("step", "lag")) == [(10, 90), (300, 90), (1800, 90)]


def test_a_chart_leaves_a_gap_where_nothing_is_known():
    points = [
        LagPoint(0, 0, 0, 0),
        LagPoint(10, 40, 50, 10),
        LagPoint(90, 20, 50, 30),
        LagPoint(100, 0, 50, 50),
    ]
    lag = lag_chart(points, history.PERIODS["hour"], 100, noise=0)
    assert lag.lines[0].line == "M0.0,100.0 100.0,0.0h0M900.0,50.0 1000.0,100.0h0"
    assert lag.levels == ["40", "20", "0"]
    throughput = throughput_chart(points, history.PERIODS["hour"], 100)
    assert throughput.tooltips[0].text == "Thu 1 Jan 00:00:10: 1.0/s handled, 5.0/s arriving"
