from tests.acceptance.site import interleaved
from tests.chaos.run import ORDERS, ROUND, SUBSCRIBERS, Audit, Chaos, audit
from tests.services import Kafka, Postgres, Redis


def test_a_short_run_loses_repeats_and_reorders_nothing(tmp_path, spawn, start_service):
    servers = [start_service(each) for each in (Kafka(), Redis(persistent=False), Postgres())]
    chaos = Chaos(tmp_path / "site", spawn, *servers, seed=1)

    found = chaos.run(events=7000, kills=len(ROUND))

    assert found == Audit(lost=0, twice=0, out_of_order=0, dead_letters=0)
    assert chaos.kills.keys() == set(ROUND)


def test_the_audit_finds_each_kind_of_damage():
    effects = [(name, *each) for name in SUBSCRIBERS for each in interleaved(ORDERS, 2)]
    effects.remove(("batch", "o-1", 1))
    effects.remove(("celery", "o-2", 0))
    effects += [("celery", "o-2", 0), ("single", "o-3", 1)]

    assert audit(effects, steps=2) == Audit(lost=1, twice=1, out_of_order=1, dead_letters=0)
