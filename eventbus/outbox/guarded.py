"""A producer that stops sending when the relay's lease, or the scheduler's ownership, runs out."""

import threading
from collections.abc import Callable

from eventbus.brokers.base import BrokerError, OutgoingRecord, Producer
from eventbus.clock import uptime

# A wait does not count the time that the machine sleeps, so the guard checks at least this often.
_CHECK_INTERVAL = 0.25


class GuardedProducer:
    """Sends only before `valid_until()`, by `uptime`. One thread sends; any may `abort`.

    A producer retries for as long as its broker is unreachable, and could deliver a record after
    another process has taken over. So a guard thread closes it when the time is up.
    """

    def __init__(
        self, new_producer: Callable[[], Producer], valid_until: Callable[[], float]
    ) -> None:
        self._new_producer = new_producer
        self._valid_until = valid_until
        self._producer: Producer | None = None
        self._aborting = threading.Lock()
        self._closed = threading.Event()

    def start_guard(self, owner: str, on_expiry: Callable[[], None]) -> None:
        """Starts the guard thread, which works even while the sending thread is blocked."""
        name = f"{owner}'s guard"
        threading.Thread(target=self._guard, args=[on_expiry], name=name, daemon=True).start()

    def send(self, record: OutgoingRecord, report: Callable[[BrokerError | None], None]) -> bool:
        """Returns False if the time is up. Then nothing is sent, and `report` is not called."""
        if uptime() >= self._valid_until():
            return False
        if (producer := self._producer) is None:
            try:
                producer = self._producer = self._new_producer()
            except BrokerError as error:
                report(error)
                return True
            # Making it may have taken a while.
            return self.send(record, report)
        producer.send(record, report)
        return True

    def flush(self, timeout: float) -> None:
        if (producer := self._producer) is not None:
            producer.flush(timeout)

    def abort(self) -> None:
        """Drops the records that are not sent yet. The next `send` makes a new producer."""
        # When it returns, every report has been made, even if another thread began the closing.
        with self._aborting:
            producer, self._producer = self._producer, None
            if producer is not None:
                producer.close()

    def close(self) -> None:
        self._closed.set()
        self.abort()

    def _guard(self, on_expiry: Callable[[], None]) -> None:
        while True:
            left = self._valid_until() - uptime()
            if left <= 0 and self._producer is not None:
                self.abort()
                on_expiry()
            if self._closed.wait(left if 0 < left < _CHECK_INTERVAL else _CHECK_INTERVAL):
                return
