"""Moves lanes to the database and back, keeping their order."""

from collections.abc import Sequence

from eventbus.core.commands import Command, Forget, Load, Park, Verdict
from eventbus.core.dispatch import Dispatcher
from eventbus.core.lanes import Lane, Limits, Owned
from eventbus.core.timers import Timers
from eventbus.core.work import Delivery, LaneKey

_MAX_PAGE = 500
_SWEEP_EVERY = 0.25


class Parking:
    """The database is the truth about a lane with rows, and sees commands in the order given.

    So such a lane runs nothing live until a load, asked for after its last park, finds no rows.
    """

    def __init__(
        self, limits: Limits, dispatcher: Dispatcher, timers: Timers, commands: list[Command]
    ) -> None:
        self._limits = limits
        self._enqueue = dispatcher.enqueue
        self._timers = timers
        self._commands = commands
        self._watched: set[Owned] = set()

    def move_on(self, lane: Lane) -> None:
        """For a lane that has just left its place."""
        if lane.queue:
            self._enqueue(lane)
        elif lane.behind is None:
            del lane.owner.lanes[lane.key]
        else:
            self._load(lane)

    def stick(self, lane: Lane) -> None:
        lane.stick(self._timers.now)
        if (owner := lane.owner) not in self._watched:
            self._watched.add(owner)
            self._timers.after(_SWEEP_EVERY, lambda: self._sweep(owner))

    def park(self, owner: Owned, waiting: list[Delivery], verdict: Verdict | None = None) -> None:
        """`waiting` are deliveries that have no rows yet."""
        owed = (
            waiting if verdict is None or verdict.delivery.stored else [verdict.delivery, *waiting]
        )
        if not (waiting or verdict):
            return
        for delivery in owed:
            delivery.stored = True
        owner.parks_under_way += 1
        offsets = [delivery.record.offset for delivery in owed]
        self._commands.append(Park(owner.partition, owner.epoch, waiting, verdict, offsets))

    def forget(self, owner: Owned, deliveries: Sequence[Delivery]) -> None:
        self._commands.append(Forget(owner.partition, owner.epoch, deliveries))

    def bury(self, lane: Lane, verdict: Verdict) -> None:
        """Stores the lane's head as a dead letter."""
        del lane.queue[0]
        lane.failure = None
        if verdict.holds_lane:
            self._hold(lane, verdict)
            return
        # Loading waits for the row, so that no later event is acked while this one is not.
        self.park(lane.owner, [], verdict)
        if lane.behind is None:
            lane.queue, lane.behind = [], lane.queue
        self.move_on(lane)

    def release(self, owner: Owned, key: LaneKey) -> None:
        """The lane has rows that may run now."""
        lane = owner.lanes.get(key)
        if lane is None:
            owner.parked.add(key)
            owner.released[key] = None
            self.revive(owner)
        else:
            self._expect_rows(lane)

    def revive(self, owner: Owned) -> None:
        """Starts on released lanes, as many as fit in memory.

        Not before the fetch has passed every row: records that come again are parked, which
        merges them with their rows, rather than run a second time out of order.
        """
        if owner.halted or owner.acks.next < owner.stored_below:
            return
        while owner.released and len(owner.stuck) < self._limits.max_pending:
            key, _ = owner.released.popitem()
            if key not in owner.foreign:
                owner.parked.remove(key)
                owner.lanes[key] = lane = Lane(key, owner, [])
                self._expect_rows(lane)
                self._load(lane)

    def loaded(self, owner: Owned, key: LaneKey, rows: Sequence[Delivery] | None) -> None:
        lane = owner.lanes[key]
        outdated = owner.loading.pop(key)
        if rows is None and not outdated:
            self._hold(lane)
            return
        if rows:
            for delivery in rows:
                delivery.stored = True
            lane.queue = list(rows)
        elif not outdated:
            lane.queue, lane.behind = lane.behind or [], None
            lane.unstick()
            self.revive(owner)
        self.move_on(lane)

    def relieve(self, owner: Owned) -> None:
        """If stuck lanes are what fills the partition, moves them to the database."""
        backlog = [delivery for lane in owner.stuck.values() for delivery in lane.unstored()]
        sizes = {delivery.record.offset: delivery.record.size for delivery in backlog}
        if (
            2 * len(sizes) >= self._limits.max_pending
            or 2 * sum(sizes.values()) >= self._limits.max_pending_bytes
        ):
            self._spill(owner, list(owner.stuck.values()))

    def _sweep(self, owner: Owned) -> None:
        if owner.closed or not owner.stuck:
            self._watched.remove(owner)
            return
        self._timers.after(_SWEEP_EVERY, lambda: self._sweep(owner))
        if owner.full:
            self.relieve(owner)
        now, overdue = self._timers.now, []
        # The lanes are in the order in which they got stuck.
        for lane in owner.stuck.values():
            if lane.stuck_since is None or now - lane.stuck_since < self._limits.max_pinned:
                break
            overdue.append(lane)
        self._spill(owner, overdue)
        for lane in overdue:
            lane.unstick()
            lane.stick(now)

    def _spill(self, owner: Owned, lanes: Sequence[Lane]) -> None:
        waiting: list[Delivery] = []
        for lane in lanes:
            if unstored := lane.unstored():
                waiting += unstored
                del lane.queue[lane.running or 1 :]
                lane.behind = []
                self._expect_rows(lane)
        self.park(owner, waiting)

    def _expect_rows(self, lane: Lane) -> None:
        if lane.behind is None:
            kept = lane.running or 1
            lane.queue, lane.behind = lane.queue[:kept], lane.queue[kept:]
        if lane.key in lane.owner.loading:
            lane.owner.loading[lane.key] = True
        self.stick(lane)

    def _hold(self, lane: Lane, verdict: Verdict | None = None) -> None:
        owner = lane.owner
        self.park(owner, lane.unstored(), verdict)
        lane.unstick()
        del owner.lanes[lane.key]
        owner.parked.add(lane.key)
        self.revive(owner)

    def _load(self, lane: Lane) -> None:
        owner, limits = lane.owner, self._limits
        sharers = len(owner.stuck) + len(owner.released) or 1
        count = max(1, min(_MAX_PAGE, limits.max_pending // sharers))
        owner.loading[lane.key] = False
        self._commands.append(
            Load(owner.partition, owner.epoch, lane.key, count, limits.max_pending_bytes // sharers)
        )
