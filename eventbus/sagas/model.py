"""`Saga`, the abstract model."""

import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import ClassVar

from django.db import models
from django.utils import timezone

from eventbus import clock
from eventbus.declare.errors import ConfigurationError, suggest
from eventbus.declare.subscribers import Subscriber
from eventbus.models.fields import ExactCharField
from eventbus.models.sagas import MAX_KEY_LENGTH
from eventbus.sagas.definition import definition_of
from eventbus.sagas.events import schedule_id
from eventbus.scheduler.api import cancel, schedule

MAX_STATE_LENGTH = 100


class Saga(models.Model):
    """An abstract model for a process across aggregates, with one row for each instance.

    Its steps are the methods marked `@on` and `@on_timeout`. Each runs in one transaction, under
    the saga's lock, and the row is saved afterwards.

    ```python
    class Checkout(Saga):
        states = ("paying", "paid", "cancelled")

        @on(OrderPlaced, starts=True)
        def placed(self, event: OrderPlaced) -> None:
            self.goto("paying", timeout=timedelta(minutes=30))

        @on(PaymentTaken, state="paying", key="order_id")
        def paid(self, event: PaymentTaken) -> None:
            self.finish("paid")

        @on_timeout("paying")
        def unpaid(self) -> None:
            self.finish("cancelled")
    ```
    """

    states: ClassVar[Sequence[str]] = ()
    """The names of its states. A new saga is in the first, until its step calls `goto`."""
    saga_subscriber: ClassVar[Subscriber | None] = None
    """Its name and options. By default it is named after the model, as in "checkout.checkout"."""
    unmatched_after: ClassVar[timedelta] = timedelta(hours=1)
    """How long an early event waits before the console shows it as unmatched."""

    key = ExactCharField(max_length=MAX_KEY_LENGTH, unique=True)
    """Names the instance, such as an order's id. It has 1 to 255 characters, and is unique."""
    state = ExactCharField(max_length=MAX_STATE_LENGTH)
    """One of `states`. Change it with `goto` or `finish`."""
    state_is_final = models.BooleanField(default=False, editable=False)
    """Whether `finish` has ended the saga."""
    state_entered_at = models.DateTimeField(default=timezone.now, editable=False)
    """When `goto` or `finish` was last called."""
    state_timeout_at = models.DateTimeField(null=True, editable=False)
    """When the present state's timeout is due, if it has one."""
    state_timeout_id = models.UUIDField(null=True, editable=False)
    """Tells the pending timeout from earlier ones, which do nothing if they fire."""

    class Meta:
        abstract = True
        indexes = [models.Index(fields=["state", "state_is_final", "state_entered_at"])]

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.key}"

    def goto(self, state: str, *, timeout: timedelta | None = None) -> None:
        """Enters a state, and cancels the pending timeout. It reopens a finished saga.

        Args:
            state: One of `states`. The present one is entered anew.
            timeout: If the saga is still there after this long, its `@on_timeout(state)` step runs.
        """
        definition, state, who = definition_of(type(self)), str(state), type(self).__name__
        if state not in definition.states:
            raise ConfigurationError(
                "E302", f'{who} has no state "{state}".', suggest(state, definition.states)
            )
        if timeout is not None and not isinstance(timeout, timedelta):
            raise TypeError(
                f"timeout= takes a timedelta, such as timedelta(minutes=30), not {timeout!r}."
            )
        if timeout is not None and state not in definition.timeouts:
            raise no_timeout_step(who, state)
        if self.state_timeout_id is not None:
            pending = schedule_id(self.state_timeout_id)
            cancel(pending, using=definition.database, connection=definition.connection.alias)
        now = clock.now()
        self.state, self.state_is_final = state, False
        self.state_entered_at = clock.for_database(now)
        self.state_timeout_at = self.state_timeout_id = None
        if timeout is not None:
            timeout_id = self.state_timeout_id = uuid.uuid4()
            self.state_timeout_at = clock.for_database(now + timeout)
            schedule(
                definition.timeout_event(key=self.key, state=state, timeout_id=timeout_id),
                at=now + timeout,
                id=schedule_id(timeout_id),
                using=definition.database,
                connection=definition.connection.alias,
            )

    def finish(self, state: str | None = None) -> None:
        """Ends the saga. From then on, only the steps that name its last state run.

        Args:
            state: The state to end in, by default the present one.
        """
        self.goto(self.state if state is None else state)
        self.state_is_final = True


def no_timeout_step(who: str, state: str) -> ConfigurationError:
    return ConfigurationError(
        "E306",
        f'{who} sets a timeout for "{state}", but has no step for it.',
        f'Add a method with @on_timeout("{state}").',
    )
