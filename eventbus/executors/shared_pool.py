"""Which threads a subscriber gets: its own `concurrency`, or a share of the process's `THREADS`."""

import os
import threading

from eventbus.conf import shared_threads
from eventbus.declare.subscribers import SubscriberOptions, shares_threads
from eventbus.executors.thread_pool import ThreadPool, WorkQueue

_opening = threading.Lock()
_shared: dict[int, ThreadPool] = {}
"""By process id, since a forked child has none of its parent's threads."""


def thread_count(subscriber: SubscriberOptions) -> int:
    """How many threads it gets while no other subscriber is busy."""
    return shared_threads() if shares_threads(subscriber) else subscriber.concurrency


def open_queue(subscriber: SubscriberOptions, name: str) -> WorkQueue:
    """A queue for one of its executors. If the threads are its own, `name` names them."""
    if not shares_threads(subscriber):
        return ThreadPool(name, subscriber.concurrency).open_queue()
    with _opening:
        pool, size = _shared.get(os.getpid()), shared_threads()
        if pool is None or not pool.has_open_queues or pool.size != size:
            pool = _shared[os.getpid()] = ThreadPool("eventbus-worker", size)
        return pool.open_queue()
