import pytest

from tests.acceptance.site import interleaved
from tests.chaos.audit import DEDUPLICATED, ORDERS, PLAIN, Audit, audit
from tests.chaos.run import KILLS, LASTING, Chaos, on_the_database
from tests.services import Kafka, Postgres, Redis

SLOW = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.mark.parametrize(
    ("kinds", "events"),
    [
        pytest.param(KILLS, 3500, id="kills", marks=pytest.mark.timeout(600)),
        pytest.param([*LASTING], 13_000, id="lasting", marks=SLOW),
    ],
)
def test_a_short_run_loses_repeats_and_reorders_nothing(
    tmp_path, spawn, start_service, kinds, events
):
    servers = [start_service(each) for each in (Kafka(), Redis(persistent=False), Postgres())]
    chaos = Chaos(tmp_path / "site", spawn, *servers, seed=1)

    found = chaos.run(events, chaos.plan(kinds, len(kinds)))

    assert found == Audit(lost=0, twice=0, out_of_order=0, dead_letters=0)
    assert chaos.faults.keys() == set(kinds)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("faults", [KILLS, LASTING], ids=["kills", "lasting"])
def test_a_short_run_on_the_database_broker(
    tmp_path, spawn, start_service, django_db_blocker, faults
):
    servers = [start_service(each) for each in (Redis(persistent=False), Postgres())]
    kinds = on_the_database(faults)
    with django_db_blocker.unblock():
        chaos = Chaos(tmp_path / "site", spawn, None, *servers, seed=1)

        found = chaos.run(1000 * len(kinds), chaos.plan(kinds, len(kinds)))

    assert found == Audit(lost=0, twice=0, out_of_order=0, dead_letters=0)
    assert chaos.faults.keys() == set(kinds)


def complete(subscribers, steps):
    return [(name, *each) for name in subscribers for each in interleaved(ORDERS, steps)]


def test_the_audit_finds_each_kind_of_damage():
    effects = complete(DEDUPLICATED, 2)
    effects.remove(("batch", "o-1", 1))
    effects.remove(("celery", "o-2", 0))
    effects += [("celery", "o-2", 0), ("single", "o-3", 1)]

    assert audit(effects, complete(PLAIN, 2), steps=2) == Audit(lost=1, twice=1, out_of_order=1)


@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        ([0, 1, 2, 1, 2, 3], Audit()),
        ([0, 1, 2, 1, 3], Audit(out_of_order=1)),
        ([0, 1, 2, 3, 1], Audit(out_of_order=1)),
        ([0, 1, 2], Audit(lost=1)),
    ],
)
def test_the_audit_tells_a_redelivery_from_a_former_owner_that_begins_late(begun, expected):
    begins = [each for each in complete(PLAIN, 4) if each[:2] != ("thread", "o-1")]
    begins += [("thread", "o-1", step) for step in begun]

    assert audit(complete(DEDUPLICATED, 4), begins, steps=4) == expected
