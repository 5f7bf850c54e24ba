"""Django signals. The sender is the subscriber's name, unless said otherwise."""

from django.dispatch import Signal

__all__ = ["dead_lettered", "delivery_failed", "post_commit", "pre_commit"]

pre_commit = Signal()
"""Sent before a commit, on the thread that fetches. A receiver that raises puts the commit off.

Its argument is `offsets`: {(topic, partition): offset}.
"""

post_commit = Signal()
"""Sent after the broker has accepted a commit, with its `offsets`."""

delivery_failed = Signal()
"""Sent after each failed attempt of one event.

Its arguments are `handler`, `record`, `aggregate_id`, `attempt`, `error` (text) and `exception`
(None for a Celery task).
"""

dead_lettered = Signal()
"""Sent once a dead letter is stored, with the row as `dead_letter`."""
