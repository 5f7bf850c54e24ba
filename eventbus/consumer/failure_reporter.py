"""Logs failures and sends their signals. Both may block, so neither happens on the loop."""

import logging
import shlex
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from eventbus import signals
from eventbus.core.commands import ReportFailure, ReportOutage
from eventbus.core.work import Delivery
from eventbus.declare.subscribers import SubscriberOptions
from eventbus.executors.thread_pool import ThreadPool
from eventbus.formats.context import aggregate_id
from eventbus.models import DeadLetter
from eventbus.text import one_line, printable
from eventbus.tracing.context import handling
from eventbus.troubles import REMINDER, Troubles

logger = logging.getLogger("eventbus")


def describe(delivery: Delivery) -> str:
    """Its aggregate id and position. The id is quoted, so that it cannot forge a log line."""
    record, key = delivery.record, aggregate_id(delivery)
    position = f"{record.topic}[{record.partition}]@{record.offset}"
    return position if key is None else f"{printable(key, 100)!r} ({position})"


class FailureReporter:
    """The loop calls it, and one thread of its own then reports, in order."""

    def __init__(self, subscriber: SubscriberOptions) -> None:
        self._subscriber = subscriber.name
        self._connection = subscriber.connection
        self._queue = ThreadPool(f"{subscriber.name}-failures", 1).open_queue()
        self._has_reported = False
        self._waits = Troubles(logger, repeat_after=REMINDER)

    def failed(self, report: ReportFailure) -> None:
        if report.failure.requested:
            if logger.isEnabledFor(logging.DEBUG):
                self._later(partial(self._report_deferral, report))
        elif report.failure.deferred:
            self._later(partial(self._report_wait, report))
        elif len(report.deliveries) > 1:
            self._later(partial(self._report_failed_batch, report))
        else:
            self._later(partial(self._report_failure, report))

    def outage(self, report: ReportOutage) -> None:
        whose = "" if report.tenant is None else f" of the tenant {printable(report.tenant, 100)!r}"
        if report.failure is None:
            scope = f" for the aggregates{whose}" if whose else ""
            self._later(partial(logger.info, "%s works again%s.", report.handler, scope))
            return
        text = "%s fails for every aggregate%s, so it backs off and uses up no attempts: %s"
        cause, exception = one_line(report.failure), report.failure.exception
        self._later(partial(logger.error, text, report.handler, whose, cause, exc_info=exception))

    def warn(self, line: str) -> None:
        self._later(partial(logger.warning, "%s", line))

    def dead_lettered(self, row: DeadLetter) -> None:
        self._later(partial(self._report_dead_letter, row))

    def close(self, timeout: float) -> None:
        """Waits up to `timeout` for what has yet to be reported."""
        self._queue.close()
        if self._has_reported:
            reported = threading.Event()
            self._later(reported.set)
            reported.wait(timeout)

    def _later(self, action: Callable[[], Any]) -> None:
        def work() -> bool:
            action()
            return True

        self._has_reported = True
        self._queue.put(work)

    def _report_deferral(self, report: ReportFailure) -> None:
        delivery = report.deliveries[0]
        text = "%s has deferred %s for %.1f s."
        logger.debug(text, delivery.handler, describe(delivery), report.wait)

    def _report_wait(self, report: ReportFailure) -> None:
        """One lock or one shortage may hold up thousands of events, so only some are logged."""
        delivery, failure = report.deliveries[0], report.failure
        line = (
            f"{delivery.handler} has to wait with {describe(delivery)}, which uses no attempt. "
            f"{one_line(failure.text)}"
        )
        self._waits.begin(delivery.handler, line, kind=failure.kind)

    def _report_failed_batch(self, report: ReportFailure) -> None:
        deliveries, failure = list(report.deliveries), report.failure
        text = "%s failed on a batch of %d, which will be split: %s"
        handler, cause = deliveries[0].handler, one_line(failure)
        token = handling.set(deliveries)
        logger.warning(text, handler, len(deliveries), cause, exc_info=failure.exception)
        handling.reset(token)

    def _report_failure(self, report: ReportFailure) -> None:
        delivery, failure = report.deliveries[0], report.failure
        if report.wait is None:
            outlook = f"Attempt {report.attempt} was the last."
        elif report.during_outage:
            outlook = f"It is put down to an outage; the next is in {report.wait:.1f} s."
        else:
            outlook = f"That was attempt {report.attempt}; the next is in {report.wait:.1f} s."
        text = f"{one_line(failure).rstrip('.')}. {outlook}"
        if failure.exception is None and failure.traceback and not report.during_outage:
            text += f"\n{failure.traceback.rstrip()}"
        level = logging.ERROR if report.wait is None else logging.WARNING
        # With no exception at hand, error trackers group by the template.
        template = delivery.handler.replace("%", "%%") + " failed on %s: %s"
        exception = None if report.during_outage else failure.exception
        token = handling.set(delivery)
        logger.log(level, template, describe(delivery), text, exc_info=exception)
        handling.reset(token)
        signals.delivery_failed.send_robust(
            self._subscriber,
            handler=delivery.handler,
            record=delivery.record,
            aggregate_id=aggregate_id(delivery),
            attempt=report.attempt,
            error=str(failure),
            exception=failure.exception,
        )

    def _report_dead_letter(self, row: DeadLetter) -> None:
        text = "Dead letter %d is stored%s. Run `%s` once the cause is fixed."
        command = f"manage.py eventbus dead-letters replay {row.pk}"
        if self._connection != "default":
            command += f" --connection {shlex.quote(self._connection)}"
        holds = ", and holds its aggregate's later events" if row.holds_lane else ""
        logger.warning(text, row.pk, holds, command)
        signals.dead_lettered.send_robust(self._subscriber, dead_letter=row)
