import threading
from datetime import timedelta

from eventbus.brokers.base import Assignment
from eventbus.consumer.broker_thread import Committer
from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.loop import EngineLoop
from eventbus.core.records import Partition
from eventbus.models import Handover, Ownership
from tests.consumer.conftest import Tick
from tests.waiting import wait_until

P = Partition("clock", 0)


def test_a_revoke_that_the_loop_hears_late_does_not_end_the_next_assignment(rig):
    """The broker thread stops waiting for a stalled loop, and may then get the partition back."""

    @rig.handler()
    def work(event: Tick): ...

    loop, answers = EngineLoop(subscriber_configs()[0]), []
    assignment = Assignment(partition=P, offset=0, metadata="", end=0)
    loop.assigned({1: assignment})

    loop.revoke([P], 0, answers.append)
    loop.assigned({2: assignment})
    loop.turn()
    loop.close()

    assert {each.partition: each.epoch for each in loop.snapshot().engine.partitions} == {P: 2}


def test_a_handed_over_lane_is_leased_for_as_long_as_its_thread_runs(rig, monkeypatch):
    monkeypatch.setattr("eventbus.consumer.handover._RENEW_EVERY", 0.02)
    rig.configure(DRAIN_TIMEOUT=0.05)
    began, may_end = threading.Event(), threading.Event()

    @rig.handler()
    def work(event: Tick):
        began.set()
        may_end.wait(60)

    rig.send("a")
    rig.start()
    assert began.wait(60)
    rig.stop()

    later = wait_until(Handover.objects.first).expires_at + timedelta(milliseconds=50)
    wait_until(Handover.objects.filter(expires_at__gt=later).exists)
    may_end.set()
    wait_until(lambda: not Handover.objects.exists())


def test_a_stop_does_not_wait_out_a_commit_that_the_broker_never_answers(rig, monkeypatch, caplog):
    asked, answers = threading.Event(), threading.Event()
    monkeypatch.setattr("eventbus.consumer.loop._BROKER_TIMEOUT", 0.05)
    monkeypatch.setattr(Committer, "_send", lambda *_: asked.set() or (answers.wait(120) and {}))

    @rig.handler()
    def work(event: Tick): ...

    rig.send("a")
    rig.start()
    assert asked.wait(60)

    rig.stop()
    token = Ownership.objects.get().token
    answers.set()

    assert token is None
    assert "s stops without an answer from its broker" in caplog.text
