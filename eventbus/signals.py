"""Django signals. The sender is the subscriber's name, unless said otherwise."""

from django.dispatch import Signal

__all__ = ["dead_lettered", "delivery_failed", "post_commit", "pre_commit"]

pre_commit = Signal()
"""`offsets`: {(topic, partition): offset}. A receiver that raises puts the commit off."""

post_commit = Signal()
"""`offsets`: those that the broker accepted."""

delivery_failed = Signal()
"""`handler`, `record`, `aggregate_id`, `attempt`, `error` (text), `exception` (or None)."""

dead_lettered = Signal()
"""`dead_letter`: the row, once it is stored."""
