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

LateReport = Callable[[], bool]
"""Called until it returns True. It may raise `RedisError`."""

_REPORT_INTERVAL = 0.1


@dataclass(eq=False, slots=True)
class RenewedLease:
    state: RedisState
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
        self._renewed: set[RenewedLease] = set()
        self._late_reports: list[LateReport] = []
        self._starting = threading.Lock()
        self._needed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, renewed: RenewedLease) -> None:
        self._renewed.add(renewed)
        self._wake()

    def remove(self, renewed: RenewedLease) -> None:
        """Once this returns, no renewal can bring the lease back."""
        self._renewed.discard(renewed)
        with renewed.writing:
            pass

    def report_later(self, report: LateReport) -> None:
        self._late_reports.append(report)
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
            if not (self._renewed or self._late_reports):
                self._needed.wait()
            pauses = [beat_interval(renewed.lease.seconds) / 2 for renewed in self._renewed.copy()]
            time.sleep(_REPORT_INTERVAL if self._late_reports else min(pauses, default=0.1))
            for renewed in self._renewed.copy():
                self._attempt(self._renew, renewed)
            for report in self._late_reports.copy():
                self._attempt(self._do, report)

    def _attempt(self, step: Callable[..., None], subject: object) -> None:
        try:
            step(subject)
        except RedisError as error:
            self.outage.failed(error)
        except Exception:
            logger.exception("Keeping a task's lease failed.")

    def _renew(self, renewed: RenewedLease) -> None:
        now = time.monotonic()
        if now - renewed.renewed_at < beat_interval(renewed.lease.seconds) / 2:
            return
        with renewed.writing:
            if renewed in self._renewed:
                renewed.state.renew(renewed.task_id, renewed.next_beat())
                renewed.renewed_at = now
                self.outage.over()

    def _do(self, report: LateReport) -> None:
        if report():
            self._late_reports.remove(report)
            self.outage.over()


renewer = LeaseRenewer()
