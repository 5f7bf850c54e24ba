"""What a chaos run must have left behind."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.acceptance.site import interleaved

ORDERS = 500
DEDUPLICATED = ("single", "batch", "celery")
PLAIN = ("thread", "coroutine", "task")
"""Subscribers without `dedupe`, which may see an event again after a fault."""


@dataclass
class Audit:
    lost: int = 0
    twice: int = 0
    out_of_order: int = 0
    dead_letters: int = 0


def audit(effects, begins, steps, dead_letters=0):
    """Both are (subscriber, order id, step): `effects` as committed, and `begins` as begun.

    Without `dedupe` a new owner may go back, but then takes every step again. So a step that a
    former owner begins late is followed by a jump, or is the order's last.
    """
    effects, begins = ([e for e in each if e[1].startswith("o-")] for each in (effects, begins))
    expected = {
        (name, *each) for name in DEDUPLICATED + PLAIN for each in interleaved(ORDERS, steps)
    }
    disordered = [seen for seen in _lanes(effects) if seen != sorted(seen)]
    for seen in _lanes(begins):
        if seen[-1] != max(seen) or any(b > a + 1 for a, b in pairwise([-1, *seen])):
            disordered.append(seen)
    return Audit(
        lost=len(expected - {*effects, *begins}),
        twice=len(effects) - len(set(effects)),
        out_of_order=len(disordered),
        dead_letters=dead_letters,
    )


def _lanes(entries):
    lanes = defaultdict(list)
    for subscriber, order_id, step in entries:
        lanes[subscriber, order_id].append(step)
    return lanes.values()
