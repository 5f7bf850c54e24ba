"""Real engines among modelled brokers, databases and workers, with everything going wrong.

EVENTBUS_SEEDS=1234 replays one seed, and shows its history if it fails. EVENTBUS_SEEDS=0:50000
runs a range.
"""

import os

import pytest

from tests.simulation.checkers import CHECKERS
from tests.simulation.history import Measured
from tests.simulation.scenario import Scenario
from tests.simulation.world import World

_first, _, _last = os.environ.get("EVENTBUS_SEEDS", "0:3000").partition(":")
SEEDS = range(int(_first), int(_last or int(_first) + 1))
BLOCKS = [SEEDS[start : start + 500] for start in range(0, len(SEEDS), 500)]
if "EVENTBUS_SEEDS" not in os.environ:
    BLOCKS[2:] = [pytest.param(each, marks=pytest.mark.slow) for each in BLOCKS[2:]]


@pytest.mark.parametrize("seeds", BLOCKS, ids=lambda seeds: f"{seeds.start}:{seeds.stop}")
def test_every_promise_is_kept(seeds):
    for seed in seeds:
        world = World(scenario := Scenario(seed))
        try:
            world.live()
            for checker in CHECKERS:
                checker(scenario, world.history)
        except Exception as error:
            error.add_note(f"Replay it: EVENTBUS_SEEDS={seed} pytest tests/simulation\n{scenario}")
            if len(SEEDS) == 1:
                print(*(each for each in world.history if type(each) is not Measured), sep="\n")
            raise


def test_a_seed_always_gives_the_same_history():
    first, second = (repr(World(Scenario(7)).live()) for _ in range(2))
    assert first == second
