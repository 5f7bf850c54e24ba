"""Corrects the aggregate id that operators see on rows which version 0.1 stored.

It showed Java's numeric keys and Connect's JSON keys as raw text, which `--key 1042` cannot find.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence

from eventbus.core.work import Delivery, LaneKey, RoutingDeferred
from eventbus.models import DeadLetter
from eventbus.store.claims import Claim
from eventbus.text import printable

MOST_CORRECTED = 100
"""Lanes at one assignment. The rest wait for the next."""


def shows_raw_key(lane: LaneKey, shown_ids: Collection[str]) -> bool:
    """Whether a row may show its lane's name, where that is an encoded key."""
    is_encoded = isinstance(lane, str) and (lane < " " or lane.startswith(("\\", "{")))
    return is_encoded and printable(str(lane), 255) in shown_ids


def correct_shown_id(
    claim: Claim, lane: LaneKey, route: Callable[[DeadLetter], Sequence[Delivery] | None]
) -> None:
    """Only the label changes: the rows keep their lane."""
    rows = DeadLetter.objects.using(claim.using).filter(
        lane_id=claim.lane_id(lane), aggregate_id=printable(str(lane), 255)
    )
    with contextlib.suppress(RoutingDeferred):
        found = route(row) if (row := rows.first()) else None
        if found and (message := found[0].message) and message.lane == lane:
            rows.update(aggregate_id=printable(message.aggregate_id, 255))
