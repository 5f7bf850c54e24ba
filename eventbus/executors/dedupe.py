"""`dedupe=True`: the handler runs in one transaction with its inbox rows."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID

from django.db import Error, connections, transaction
from django.utils import timezone

from eventbus.core.work import Delivery
from eventbus.database import drivers
from eventbus.database.waits import ANSWER_TIMEOUT, NoAnswer, answer_within, is_lock_timeout
from eventbus.declare.handlers import Handler
from eventbus.executors.connections import broken_transaction, of_this_thread
from eventbus.executors.failures import InboxLocked, NotBegun
from eventbus.store import inbox
from eventbus.tracing.context import Call, Unit, handling, members

logger = logging.getLogger("eventbus")


def deduplicated(call: Call, handler: Handler, using: str) -> Call:
    """`call`, given only the deliveries that have no inbox row under any of the handler's names.

    Superseded deliveries get rows too, so that a late copy of one does not run after a newer event.
    """

    def call_once(unit: Unit) -> Any:
        keyed: dict[tuple[UUID, ...], Delivery] = {}
        for delivery in members(unit):
            for each in (*delivery.supersedes, delivery):
                keyed.setdefault(inbox.keys_of(handler, each), each)
        connection, has_entered = connections[using], False
        opened = of_this_thread()
        # Transactions that middleware has opened, and will end.
        outer = opened.in_atomic_blocks()
        now = timezone.now()
        # Inbox rows that must not outlive this call, since the handler has not succeeded.
        to_withdraw: set[UUID] = set()
        try:
            with contextlib.ExitStack() as stack:
                with answer_within(connection, ANSWER_TIMEOUT):
                    stack.enter_context(transaction.atomic(using))
                    written = inbox.enter((key for keys in keyed for key in keys), using, now)
                has_entered, first_hook = True, len(drivers.commit_hooks(connection))
                new = {each for keys, each in keyed.items() if written.issuperset(keys)}
                if not (fresh := _without_duplicates(members(unit), new)):
                    return None
                if isinstance(unit, list) or unit is not fresh[0]:
                    unit = fresh if isinstance(unit, list) else fresh[0]
                    handling.set(unit)
                to_withdraw = written
                result = call(unit)
                if connection.needs_rollback or drivers.is_aborted(connection):
                    # Neither Django nor the database would raise.
                    raise broken_transaction(handler.name)
                if drivers.driver_in_transaction(connection) is False:
                    # It ended the transaction itself. If that was a commit, the retry is skipped.
                    to_withdraw = set()
                    raise broken_transaction(handler.name)
                # Once the inbox row is committed, there is no retry for the other databases.
                opened.end_call(handler.name, failed=False, except_for=[connection, *outer])
                drivers.wrap_commit_hooks(connection, first_hook, partial(_logging_errors, handler))
                to_withdraw = set()
                return result
        except Error as error:
            if has_entered:
                raise
            if isinstance(error, NoAnswer):
                raise NotBegun(str(error)) from error
            if not is_lock_timeout(error):
                raise
            raise InboxLocked(
                "Another transaction has locked its inbox row: that of a frozen consumer, perhaps."
            ) from error
        finally:
            # A handler can commit halfway, as any DDL does on MySQL, and fail afterwards.
            if to_withdraw:
                with contextlib.suppress(Error), answer_within(connection, ANSWER_TIMEOUT):
                    inbox.withdraw(to_withdraw, using, now)

    return call_once


def _without_duplicates(deliveries: list[Delivery], new: set[Delivery]) -> list[Delivery]:
    """A duplicate gives way to the newest event that it has superseded, if one of those is new."""
    fresh = []
    for delivery in deliveries:
        chosen = delivery if delivery in new else None
        chosen = chosen or next(
            (each for each in reversed(delivery.supersedes) if each in new), None
        )
        delivery.is_duplicate = chosen is None
        if chosen is not None:
            fresh.append(chosen)
    return fresh


def _logging_errors(handler: Handler, hook: Callable[[], object]) -> Callable[[], None]:
    """An error would skip the later callbacks, and announce a retry that the inbox would skip."""

    def run() -> None:
        try:
            hook()
        except Exception:
            logger.exception(
                "An on_commit callback of %s has failed. The handler's transaction is committed, "
                "so there will be no retry. For work that must happen, publish an event instead.",
                handler.name,
            )

    return run
