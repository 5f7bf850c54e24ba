"""Carries out the reruns, rebuilds and restores of a running subscriber's partitions.

A rerun and a rebuild both get past `dedupe` by deleting inbox rows while nothing can handle their
events. What then runs are ordinary deliveries, so each takes effect once more and no more,
whichever executor, release or crash it meets.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal
from uuid import UUID

import msgspec
from django.db.models import QuerySet

from eventbus.consumer.claimed_partition import ClaimedPartition
from eventbus.consumer.history import TIMEOUT, HistoryReader
from eventbus.consumer.repair_access import AssignmentEnded
from eventbus.consumer.service import SubscriberService
from eventbus.core.records import Partition
from eventbus.core.work import Delivery
from eventbus.database.retrying import close_connections, explain
from eventbus.database.sqlite import serialize_sqlite_write
from eventbus.database.waits import short_transaction, use_own_connections
from eventbus.formats.context import aggregate_id
from eventbus.models import Control
from eventbus.models.console import decode
from eventbus.store import inbox
from eventbus.store.claims import Superseded
from eventbus.text import counted, one_line, printable

logger = logging.getLogger("eventbus")

Kind = Control.Kind
_REBUILDS_AT_ONCE = 4
_LOOK_EVERY = 0.05
_RETRY_AFTER = 2.0
_RESUME_FOR = 30.0
_KEYS_A_TRANSACTION = 5000


class RepairRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The `document` of a `Control`. The partition's owner writes `reached` and `problem`."""

    version: Literal[1] = 1
    handler: str = ""
    aggregate_id: str = ""
    reached: int = 0
    """The offset up to which a rebuild has cleared the inbox."""
    problem: str = ""
    """Why it has not been carried out yet."""


def request_of(control: Control) -> RepairRequest | None:
    """None for a later release's, which is left to that release."""
    return decode(control.document or b"", RepairRequest)


def partition_of(control: Control) -> Partition:
    return Partition(control.topic, control.partition or 0)


class RepairDropped(Exception):
    """The request has been cancelled, or another process has carried it out."""


class HandlerStillRunning(Exception):
    """A rebuild cannot stop its partition."""


class RepairApplier:
    """Runs each request on a thread of its own, and starts it again until it is done.

    `obey` is for the monitor's thread. `review` has the loop ask `suspends` again.
    """

    def __init__(self, service: SubscriberService, review: Callable[[], None]) -> None:
        self._service = service
        self._review = review
        self._requests: dict[int, tuple[Control, RepairRequest]] = {}
        self._running: dict[tuple[Partition, str, str], threading.Thread] = {}
        self._retry_at: dict[int, float] = {}
        self._put_off: set[int] = set()
        """Rebuilds that let their partitions run until `_retry_at`."""
        self._rebuild_slots = threading.Semaphore(_REBUILDS_AT_ONCE)

    def obey(self, controls: Sequence[Control]) -> None:
        self._requests = {c.pk: (c, r) for c in controls if (r := request_of(c)) is not None}
        self._running = {turn: each for turn, each in self._running.items() if each.is_alive()}
        for control, request in self._requests.values():
            claimed = self._service.loop.repairs.assignment(partition_of(control))
            turn = self._turn(control, request)
            is_due = time.monotonic() >= self._retry_at.get(control.pk, 0.0)
            if claimed and is_due and turn not in self._running and self._can_run(control, request):
                self._put_off.discard(control.pk)
                self._running[turn] = thread = threading.Thread(
                    target=self._run,
                    args=(claimed, control, request),
                    name=f"{self._service.name}-{control.kind}",
                    daemon=True,
                )
                thread.start()

    def suspends(self, partition: Partition) -> bool:
        """From when a rebuild is known until it is deleted, in case an earlier owner began it."""
        return any(
            control.kind == Kind.REBUILD
            and partition_of(control) == partition
            and control.pk not in self._put_off
            for control, _ in self._requests.values()
        )

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left that this process can do. A pause holds up a rerun."""
        service = self._service
        return not any(
            partition_of(control) in service.loop.epochs
            and self._can_run(control, request)
            and not (control.kind == Kind.RERUN and service.is_paused(partition_of(control)))
            for control, request in self._requests.values()
        ) and not any(
            thread.is_alive() and not service.is_paused(partition)
            for (partition, _, _), thread in self._running.items()
        )

    def _can_run(self, control: Control, request: RepairRequest) -> bool:
        """During a deploy, a rerun waits for a process that has its handler."""
        handlers = self._service.config.topics.get(control.topic, ())
        return control.kind != Kind.RERUN or any(request.handler in h.names for h in handlers)

    def _turn(self, control: Control, request: RepairRequest) -> tuple[Partition, str, str]:
        """Requests that could want the same lane are carried out one after the other."""
        by_key = self._service.config.subscriber.ordering == "key"
        return partition_of(control), control.kind, request.aggregate_id if by_key else ""

    def _run(self, claimed: ClaimedPartition, control: Control, request: RepairRequest) -> None:
        use_own_connections()
        job = _RepairJob(self._service, claimed, control, request, self._is_wanted)
        try:
            job.wait_until(partial(self._service.loop.repairs.is_active, claimed))
            if control.kind == Kind.REBUILD:
                job.rebuild(self._rebuild_slots)
            elif control.kind == Kind.RERUN:
                job.rerun()
            else:
                job.restore()
        except (AssignmentEnded, RepairDropped, Superseded):
            pass
        except HandlerStillRunning:
            self._retry_at[control.pk] = time.monotonic() + _RESUME_FOR
            self._put_off.add(control.pk)
            job.report("A handler is still running, so other aggregates go on until it ends.")
        except Exception as error:
            self._retry_at[control.pk] = time.monotonic() + _RETRY_AFTER
            job.report(explain(error))
        finally:
            close_connections()
            self._review()

    def _is_wanted(self, control: Control) -> bool:
        return control.pk in self._requests


class _RepairJob:
    """One attempt at one request, during one assignment of its partition."""

    def __init__(
        self,
        service: SubscriberService,
        claimed: ClaimedPartition,
        control: Control,
        request: RepairRequest,
        is_wanted: Callable[[Control], bool],
    ) -> None:
        self._config = service.config
        self._loop = service.loop
        self._access = service.loop.repairs
        self._claimed = claimed
        self._partition = claimed.partition
        self._control = control
        self._request = request
        self._is_wanted = is_wanted
        self._using = service.config.connection.database
        self._handlers = {each.name: each for each in service.config.topics[control.topic]}

    def restore(self) -> None:
        self._access.watch_rows(self._claimed)
        self._write(self._delete_request)

    def rerun(self) -> None:
        """Stores the aggregate's events as rows of its lane, which then runs them in order.

        The lane is stopped before the log's end is read, so the last event that it has handled is
        among them. One that it has not handled is parked by then, and gets no second row.
        """
        reader, access, claimed = HistoryReader(self._config), self._access, self._claimed
        kept = reader.offset_range(self._partition)
        found = self._own(reader, max(kept.start, self._control.offset or 0), kept.end)
        lanes = dict.fromkeys((each.lane for each in found), -1)
        with access.holding(claimed, lanes):
            self.wait_until(partial(access.are_stopped, claimed, lanes))
            newer = self._own(reader, kept.end, reader.offset_range(self._partition).end)
            found += [each for each in newer if each.lane in lanes]
            through = {each.lane: each.record.offset for each in found}
            self.wait_until(partial(access.are_stopped, claimed, through))

            def store() -> None:
                self._delete_request()
                inbox.clear(self._inbox_keys(found), self._using)
                claimed.store.park(found)

            access.watch_rows(claimed)
            self._write(store)
        text = "%s runs again over %s of %r."
        key = printable(self._request.aggregate_id, 100)
        logger.info(text, self._request.handler, counted(len(found), "event"), key)

    def rebuild(self, slots: threading.Semaphore) -> None:
        """Nothing runs until the request is deleted, so any step of this can be repeated."""
        reader = HistoryReader(self._config)
        has_inbox = any(each.dedupe for each in self._handlers.values())
        deadline = time.monotonic() + self._config.connection.drain_timeout
        while not self._access.stop_partition(self._claimed) and has_inbox:
            if time.monotonic() >= deadline:
                raise HandlerStillRunning
            self._pause()
        with slots:
            kept = reader.offset_range(self._partition)
            self._write(partial(self._clear, [], kept.start))
            if has_inbox:
                for reached, deliveries in reader.forwards(self._partition, kept.start, kept.end):
                    keys = self._inbox_keys(deliveries)
                    for first in range(0, len(keys) or 1, _KEYS_A_TRANSACTION):
                        some = keys[first : first + _KEYS_A_TRANSACTION]
                        self._write(partial(self._clear, some, reached))
            start = reader.offset_range(self._partition).start
            seek = partial(self._loop.seek, self._partition, start)
            if (moving := self._access.ask(self._claimed, seek)) is None:
                raise AssignmentEnded
            moving.result(self._config.connection.drain_timeout + TIMEOUT)
            serialize_sqlite_write(self._using, self._row().delete)
            close_connections()
        logger.info("%s rebuilds %s from offset %d.", self._config.name, self._partition, start)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._pause()

    def report(self, problem: str) -> None:
        """Logs a problem, and saves it for the console, unless it is the same as the last."""
        if problem == self._request.problem:
            return
        text = "%s cannot %s %s yet, and keeps trying. %s"
        kind = self._control.kind
        logger.warning(text, self._config.name, kind, self._partition, one_line(problem))
        try:
            close_connections()
            self._save(problem=problem)
        except Exception as error:
            logger.debug("That could not be saved: %s", error)

    def _pause(self) -> None:
        if not self._is_wanted(self._control):
            raise RepairDropped
        time.sleep(_LOOK_EVERY)

    def _own(self, reader: HistoryReader, start: int, end: int) -> list[Delivery]:
        names = {h.name for h in self._handlers.values() if self._request.handler in h.names}
        return [
            each
            for _, deliveries in reader.forwards(self._partition, start, end)
            for each in deliveries
            if each.handler in names and aggregate_id(each) == self._request.aggregate_id
        ]

    def _inbox_keys(self, deliveries: Iterable[Delivery]) -> list[UUID]:
        keys: list[UUID] = []
        for each in deliveries:
            if (handler := self._handlers.get(each.handler)) and handler.dedupe:
                keys += inbox.keys_of(handler, each)
        return keys

    def _clear(self, keys: Sequence[UUID], reached: int) -> None:
        self._save(reached=reached, problem="")
        inbox.clear(keys, self._using)

    def _write(self, change: Callable[[], None]) -> None:
        """In one transaction, and only as the partition's owner."""

        def write() -> None:
            with short_transaction(self._using):
                self._claimed.claim.verify()
                change()

        serialize_sqlite_write(self._using, write)

    def _save(self, **news: object) -> None:
        self._request = msgspec.structs.replace(self._request, **news)
        if not self._row().update(document=msgspec.json.encode(self._request)):
            raise RepairDropped

    def _delete_request(self) -> None:
        if not self._row().delete()[0]:
            raise RepairDropped

    def _row(self) -> QuerySet[Control]:
        return Control.objects.using(self._using).filter(pk=self._control.pk)
