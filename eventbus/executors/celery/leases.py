"""One thread in each worker process keeps its leases alive, and delivers its late reports."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from redis import RedisError

from eventbus.executors.celery.outages import Outage, logger
from eventbus.executors.celery.redis_state import RedisState, TaskLease, beat_interval

Errand = Callable[[], bool]
"""Called until it returns True. It may raise `RedisError`."""

_ERRAND_INTERVAL = 0.1


@dataclass(eq=False, slots=True)
class RenewedLease:
    board: RedisState
    task_id: str
    lease: TaskLease
    renewed_at: float
    writing: threading.Lock = field(default_factory=threading.Lock)

    def next_beat(self) -> TaskLease:
        """Call it with `writing` held."""
        self.lease = msgspec.structs.replace(self.lease, beat=self.lease.beat + 1)
        return self.lease


class LeaseRenewer:
    """A task shorter than a beat costs no renewal, and an idle process does not wake."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.outage = Outage("Redis", "Running tasks go on, and report when it is back.")
        self._held: set[RenewedLease] = set()
        self._errands: list[Errand] = []
        self._starting = threading.Lock()
        self._needed = threading.Event()
        self._thread: threading.Thread | None = None

    def hold(self, held: RenewedLease) -> None:
        self._held.add(held)
        self._wake()

    def release(self, held: RenewedLease) -> None:
        """Once this returns, no renewal can bring the lease back."""
        self._held.discard(held)
        with held.writing:
            pass

    def insist(self, errand: Errand) -> None:
        self._errands.append(errand)
        self._wake()

    def _wake(self) -> None:
        if self._thread is None:
            with self._starting:
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name="eventbus-leases", daemon=True)
                    thread.start()
                    self._thread = thread
        if not self._needed.is_set():
            self._needed.set()

    def _run(self) -> None:
        while True:
            self._needed.clear()
            if not (self._held or self._errands):
                self._needed.wait()
            pauses = [beat_interval(held.lease.seconds) / 2 for held in self._held.copy()]
            time.sleep(_ERRAND_INTERVAL if self._errands else min(pauses, default=0.1))
            for held in self._held.copy():
                self._attempt(self._renew, held)
            for errand in self._errands.copy():
                self._attempt(self._do, errand)

    def _attempt(self, step: Callable[..., None], subject: object) -> None:
        try:
            step(subject)
        except RedisError as error:
            self.outage.failed(error)
        except Exception:
            logger.exception("Keeping a task's lease failed.")

    def _renew(self, held: RenewedLease) -> None:
        now = time.monotonic()
        if now - held.renewed_at < beat_interval(held.lease.seconds) / 2:
            return
        with held.writing:
            if held in self._held:
                held.board.renew(held.task_id, held.next_beat())
                held.renewed_at = now
                self.outage.over()

    def _do(self, errand: Errand) -> None:
        if errand():
            self._errands.remove(errand)
            self.outage.over()


renewer = LeaseRenewer()
