"""The lease between two relays."""

from datetime import timedelta

import pytest
from django.db.models import F
from django.db.models.functions import Now

from eventbus import clock
from eventbus.models import RelayLease
from eventbus.outbox import lease as lease_module
from eventbus.outbox.lease import LeaseLost, RelayLeaseHolder

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_lease_that_was_taken_over_can_write_nothing():
    old, new = (
        RelayLeaseHolder("channel", "default", 10),
        RelayLeaseHolder("channel", "default", 10),
    )
    assert old.acquire() and not new.acquire()
    RelayLease.objects.update(expires_at=Now() - timedelta(seconds=1))
    assert new.acquire()
    with pytest.raises(LeaseLost), old.fenced():
        pass
    assert not old.valid


@pytest.fixture
def sleep_machine(monkeypatch):
    """`sleep_machine(seconds)` moves `uptime` on, but not `time.monotonic`."""
    slept, uptime = [], clock.uptime
    monkeypatch.setattr(lease_module, "uptime", lambda: uptime() + sum(slept))
    return slept.append


def test_a_lease_runs_out_while_the_machine_sleeps(sleep_machine):
    """F39"""
    lease = RelayLeaseHolder("channel", "default", 100)
    assert lease.acquire() and lease.valid
    sleep_machine(75)
    assert not lease.valid


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_jump_of_the_databases_clock_neither_ends_nor_prolongs_a_lease(sleep_machine, hours):
    """F58. MySQL's clock is local time."""
    holder, standby = (
        RelayLeaseHolder("channel", "default", 100),
        RelayLeaseHolder("channel", "default", 100),
    )
    assert holder.acquire() and not standby.acquire()
    RelayLease.objects.update(expires_at=F("expires_at") + timedelta(hours=hours))
    assert not standby.acquire()
    sleep_machine(100)
    assert standby.acquire()
