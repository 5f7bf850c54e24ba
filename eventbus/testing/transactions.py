"""Makes a test's one long transaction look to handlers like production's many short ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from django.db import DatabaseError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.test import TestCase

from eventbus.database import drivers
from eventbus.outbox.direct import send_after_commit


def as_if_autocommit(action: Callable[[], object]) -> None:
    """Its `on_commit` callbacks run, and a failed query leaves the test's transaction usable."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        for connection in _in_transaction():
            stack.enter_context(_savepoint(connection))
            stack.enter_context(_own_commit_hooks(connection))
        action()


def send_uncommitted() -> None:
    """Sends what `publish(outbox=False)` has left for a commit that will never come."""
    for connection in _in_transaction():
        for callback in drivers.commit_hooks(connection):
            if isinstance(callback, partial) and callback.func is send_after_commit:
                callback()


def _in_transaction() -> list[BaseDatabaseWrapper]:
    return [each for each in connections.all(initialized_only=True) if each.in_atomic_block]


@contextmanager
def _savepoint(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Writes outlive an exception, as they do in production, unless the database has refused."""
    __tracebackhide__ = True
    raised = None
    try:
        with drivers.atomic_like_a_test(connection):
            try:
                yield
            except Exception as error:
                raised = error
            broken = connection.needs_rollback
    except DatabaseError:
        broken = True
    if raised is not None:
        raise raised
    if broken:
        raise AssertionError(
            "A handler went on after a failed query, which breaks the test's transaction. Put "
            "transaction.atomic() around that query, or use a test that has no transaction."
        )


@contextmanager
def _own_commit_hooks(connection: BaseDatabaseWrapper) -> Iterator[None]:
    __tracebackhide__ = True
    earlier = len(drivers.commit_hooks(connection))
    try:
        with TestCase.captureOnCommitCallbacks(using=connection.alias, execute=True):
            yield
    finally:
        drivers.drop_commit_hooks(connection, earlier)
