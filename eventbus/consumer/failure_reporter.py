"""Tells people and signal receivers what went wrong, off the loop."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from eventbus import signals
from eventbus.core.commands import ReportFailure, ReportOutage
from eventbus.core.work import Delivery
from eventbus.executors.thread_pool import ThreadPool
from eventbus.formats.context import aggregate_id
from eventbus.models import DeadLetter
from eventbus.text import one_line, printable
from eventbus.tracing.context import handling

logger = logging.getLogger("eventbus")

_REPEAT_DEFERRAL_AFTER = 30.0


def describe(delivery: Delivery) -> str:
    """Outside text is quoted, so that it cannot forge a log line."""
    record, key = delivery.record, aggregate_id(delivery)
    position = f"{record.topic}[{record.partition}]@{record.offset}"
    return position if key is None else f"{printable(key, 100)!r} ({position})"


class FailureReporter:
    def __init__(self, subscriber: str) -> None:
        self._subscriber = subscriber
        self._crew = ThreadPool(f"{subscriber}-notices")
        self._quiet_until: dict[tuple[str, str], float] = {}

    def failed(self, news: ReportFailure) -> None:
        if not news.failure.deferred:
            self._later(partial(self._tell_failure, news))
            return
        delivery, now = news.deliveries[0], time.monotonic()
        # One lock or one shortage may hold up thousands of events.
        if now >= self._quiet_until.get(subject := (delivery.handler, news.failure.kind), now):
            self._quiet_until[subject] = now + _REPEAT_DEFERRAL_AFTER
            self.say(
                logging.WARNING,
                f"{delivery.handler} has to wait with {describe(delivery)}, which uses no attempt. "
                f"{one_line(news.failure.text)}",
            )

    def outage(self, news: ReportOutage) -> None:
        if news.failure is None:
            self._later(partial(logger.info, "%s works again.", news.handler))
            return
        text = "%s fails for every aggregate, so it backs off and uses up no attempts: %s"
        cause, exception = one_line(news.failure), news.failure.exception
        self._later(partial(logger.error, text, news.handler, cause, exc_info=exception))

    def say(self, level: int, line: str) -> None:
        self._later(partial(logger.log, level, "%s", line))

    def buried(self, row: DeadLetter) -> None:
        self._later(partial(self._tell_burial, row))

    def close(self, timeout: float) -> None:
        if self._crew.size:
            told = threading.Event()
            self._later(told.set)
            self._crew.retire()
            told.wait(timeout)

    def _later(self, action: Callable[[], Any]) -> None:
        def work() -> bool:
            action()
            return True

        if not self._crew.size:
            self._crew.hire()
        self._crew.put(work)

    def _tell_failure(self, news: ReportFailure) -> None:
        delivery, failure = news.deliveries[0], news.failure
        if len(news.deliveries) > 1:
            token = handling.set(list(news.deliveries))
            logger.warning(
                "%s failed on a batch of %d, which will be split: %s",
                *(delivery.handler, len(news.deliveries), one_line(failure)),
                exc_info=failure.exception,
            )
            handling.reset(token)
            return
        if news.wait is None:
            level, outlook = logging.ERROR, f"Attempt {news.attempt} was the last."
        else:
            spent = (
                "It is put down to an outage"
                if news.excused
                else f"That was attempt {news.attempt}"
            )
            level, outlook = logging.WARNING, f"{spent}; the next is in {news.wait:.1f} s."
        text = f"{one_line(failure).rstrip('.')}. {outlook}"
        if failure.exception is None and failure.traceback and not news.excused:
            text += f"\n{failure.traceback.rstrip()}"
        token = handling.set(delivery)
        logger.log(
            level,
            # With no exception at hand, error trackers group by this text.
            delivery.handler.replace("%", "%%") + " failed on %s: %s",
            *(describe(delivery), text),
            exc_info=None if news.excused else failure.exception,
        )
        handling.reset(token)
        signals.delivery_failed.send_robust(
            self._subscriber,
            handler=delivery.handler,
            record=delivery.record,
            aggregate_id=aggregate_id(delivery),
            attempt=news.attempt,
            error=str(failure),
            exception=failure.exception,
        )

    def _tell_burial(self, row: DeadLetter) -> None:
        logger.warning(
            "Dead letter %d is stored%s. Run `manage.py eventbus dead-letters replay %d` once the "
            "cause is fixed.",
            *(row.pk, ", and holds its aggregate's later events" if row.holds_lane else "", row.pk),
        )
        signals.dead_lettered.send_robust(self._subscriber, dead_letter=row)
