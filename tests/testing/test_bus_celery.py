"""F30: under the `bus` fixture, each way in which a task can end has the result of a worker."""

from datetime import timedelta

import pytest
from celery.exceptions import Ignore, Retry
from django.contrib.auth.models import Group

from eventbus import Event, RetryPolicy, Subscriber


class Weighed(Event, aggregate="crate", key="crate", name="crate.weighed"):
    crate: str = "c-1"


@pytest.fixture
def on(only_own_declarations, bus):
    bus.production = True
    return Subscriber("crates").handler("crate", dedupe=True, retry=RetryPolicy(attempts=1))


def groups():
    return sorted(Group.objects.values_list("name", flat=True))


def test_f30_an_ignored_task_commits(bus, on, celery_app):
    @on
    @celery_app.task
    def label(event: Weighed):
        Group.objects.create(name="kept")
        raise Ignore

    bus.deliver(Weighed())
    assert (groups(), list(bus.dead_letters)) == (["kept"], [])


def test_f30_a_replaced_task_commits_and_goes_no_further(bus, on, celery_app):
    @celery_app.task
    def successor():
        Group.objects.create(name="successor")

    @on
    @celery_app.task(bind=True)
    def label(self, event: Weighed):
        Group.objects.create(name="kept")
        self.replace(successor.s())
        Group.objects.create(name="unreachable")

    bus.deliver(Weighed())
    assert (groups(), list(bus.dead_letters)) == (["kept", "successor"], [])


@pytest.mark.parametrize("then", ["returns it", "returns nothing", "raises Ignore"])
def test_f30_a_retry_that_is_not_raised_rolls_back_and_comes_later(bus, on, celery_app, then):
    @on
    @celery_app.task(bind=True)
    def label(self, event: Weighed):
        Group.objects.create(name=f"try {self.request.retries}")
        if self.request.retries:
            return None
        retry = self.retry(countdown=60, throw=False)
        if then == "raises Ignore":
            raise Ignore
        return retry if then == "returns it" else None

    bus.deliver(Weighed())
    assert groups() == []
    bus.advance(timedelta(seconds=61))
    assert (groups(), list(bus.dead_letters)) == (["try 1"], [])


def test_f30_a_retry_that_was_never_sent_is_a_failed_attempt(bus, on, celery_app):
    @on
    @celery_app.task(name="label")
    def label(event: Weighed):
        raise Retry(when=60)

    bus.deliver(Weighed())
    assert [letter.error for letter in bus.dead_letters] == [
        "RetryNotSent: label raised Retry, which sends nothing. Call self.retry() instead."
    ]
