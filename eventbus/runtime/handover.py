"""Keeps the next owner out of lanes whose code outlived a revoke."""

import contextlib
import threading
from collections.abc import Mapping

from eventbus.core.work import LaneKey, Run
from eventbus.runtime.persistence import close_connections
from eventbus.store.claims import HANDOVER_LEASE, Claim, end_leases, renew_leases

_RENEW_EVERY = HANDOVER_LEASE.total_seconds() / 5


class Handovers:
    """A lease is renewed until its run ends, even if the subscriber has been closed by then."""

    def __init__(self, using: str) -> None:
        self._using = using
        self._open: dict[int, list[int]] = {}
        """The leases of each run that is still going."""
        self._ended: list[int] = []
        self._changed = threading.Condition()
        self._renewing = False

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def expect(self, running: Mapping[LaneKey, Run]) -> None:
        with self._changed:
            for run in running.values():
                self._open.setdefault(run.number, [])

    def release(self, claim: Claim, running: Mapping[LaneKey, Run]) -> None:
        """Lets the partition go, but for the `running` lanes, which `expect` has been told of."""
        leases = claim.release(running)
        with self._changed:
            for lane, lease in leases.items():
                self._open.get(running[lane].number, self._ended).append(lease)
            if leases and not self._renewing:
                self._renewing = True
                threading.Thread(target=self._renew, name="eventbus-handover", daemon=True).start()

    def ended(self, run: Run) -> None:
        if run.number in self._open:
            with self._changed:
                self._ended += self._open.pop(run.number, [])
                self._changed.notify()

    def _renew(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended, _RENEW_EVERY)
                ended, self._ended = self._ended, []
                held = [lease for leases in self._open.values() for lease in leases]
                self._renewing = bool(held)
            # A lease that cannot be ended runs out; one that cannot be renewed is tried again.
            with contextlib.suppress(Exception):
                end_leases(ended, self._using)
                renew_leases(held, self._using)
            close_connections()
            if not held:
                return
