"""Makes a partition's next owner wait for the lanes whose handlers are still running here."""

import logging
import threading
import time
from collections.abc import Mapping

from eventbus.core.records import Partition
from eventbus.core.work import LaneKey, Run
from eventbus.database.retrying import close_connections, explain
from eventbus.database.waits import use_own_connections
from eventbus.store.claims import Claim
from eventbus.store.handovers import LEASE, replace_leases
from eventbus.troubles import Troubles

logger = logging.getLogger("eventbus")

_RENEW_EVERY = LEASE.total_seconds() / 5
_RETRY_AFTER = 0.2

_Lane = tuple[Claim, LaneKey]


class Handovers:
    """Leases each lane until its run ends, even if the subscriber has been closed by then.

    It writes from a thread of its own, so that a lease never waits behind dead letters. No method
    waits for the database.
    """

    def __init__(self, subscriber: str, using: str) -> None:
        self._subscriber = subscriber
        self._using = using
        self._running: dict[int, set[_Lane]] = {}
        """By the number of the run."""
        self._written: set[_Lane] = set()
        self._changed = threading.Condition()
        self._is_writing = False
        self._troubles = Troubles(logger, level=logging.ERROR)

    @property
    def troubles(self) -> list[str]:
        return [line.removeprefix(f"{self._subscriber} ") for line in self._troubles.lines]

    @property
    def are_open(self) -> bool:
        return bool(self._running)

    @property
    def are_written(self) -> bool:
        """Whether a next owner would find a lease for every lane."""
        with self._changed:
            return self._wanted() <= self._written

    def lanes_of(self, partition: Partition) -> set[LaneKey]:
        with self._changed:
            return {lane for claim, lane in self._wanted() if claim.partition == partition}

    def add(self, claim: Claim, running: Mapping[LaneKey, Run]) -> None:
        with self._changed:
            for lane, run in running.items():
                self._running.setdefault(run.number, set()).add((claim, lane))
            self._changed.notify()
            if self._running and not self._is_writing:
                self._is_writing = True
                name = f"{self._subscriber}-handover"
                threading.Thread(target=self._write, name=name, daemon=True).start()

    def ended(self, run: Run) -> None:
        if run.number in self._running:
            with self._changed:
                del self._running[run.number]
                self._changed.notify()

    def _wanted(self) -> set[_Lane]:
        return set().union(*self._running.values())

    def _write(self) -> None:
        use_own_connections()
        leases: list[int] = []
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted() != self._written, _RENEW_EVERY)
                wanted = self._wanted()
            try:
                leases = replace_leases(leases, list(wanted), self._using)
            except Exception as error:
                close_connections()
                if wanted:
                    line = (
                        f"{self._subscriber} cannot tell the next owner of {len(wanted)} running "
                        f"aggregates, and keeps trying: {explain(error)}"
                    )
                    self._troubles.begin("leases", line)
                    time.sleep(_RETRY_AFTER)
                    continue
            # Leases that could not be ended run out by themselves.
            self._troubles.end("leases")
            with self._changed:
                self._written = wanted
                if not (wanted or self._running):
                    self._is_writing = False
                    break
        close_connections()
