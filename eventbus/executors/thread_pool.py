"""Worker threads, started on demand, that look after Django's database connections.

A `ThreadPool` serves one `WorkQueue` or several. A free thread goes to the queue that has the
fewest, so a queue that is busy alone gets them all, and busy queues end up with equal shares.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from django.db import connections, reset_queries

from eventbus.database.waits import bound_connecting, is_short_of_connections
from eventbus.executors.connections import ThreadConnections, of_this_thread

Work = Callable[[], bool]
"""Returns whether all went well."""

_LINGER = 0.05
_TRY_MUTEX_EVERY = 0.0005
_LONGEST_SERIES = 10.0
"""With CONN_MAX_AGE = 0, each thread reconnects so often. That costs as much as ten inserts."""
_CHECK_AFTER_IDLE = 1.0
_LOOK_FOR_SHORTAGE_EVERY = 1.0
_LONGEST_IDLE = 10.0
_OVERDUE_AFTER = 2.0
"""Seconds after which a queue that lacks its share no longer waits for a busy thread."""
_LEAST_SHARE = 2
"""With only one thread, a slow aggregate would stop its subscriber's others."""
_LEAST_REPLACEMENTS = 16


def share_of(size: int, queues: int) -> int:
    """How many of a pool's threads each of its queues is sure of."""
    return min(size, max(_LEAST_SHARE, size // max(queues, 1)))


def most_threads(size: int, queues: int = 1, replacing: int = 0) -> int:
    """The most that a pool can have, if `replacing` of its queues ever call `replace_thread`.

    The worst case is that one queue's work hangs on every thread, and each of the others then
    needs its share. The same may happen again with the replacements.
    """
    share = share_of(size, queues)
    most = size + (queues - 1) * share if queues else 0
    if replacing:
        most += _most_replacements(size) + (replacing - 1) * share
    return most


def _most_replacements(size: int) -> int:
    return max(size, _LEAST_REPLACEMENTS)


class _Mutex:
    """A lock that a thread only ever takes while it has the GIL.

    One that waits on a plain lock gets it first, and then holds it while it waits for the GIL. So
    beside a thread that computes, a queue for the lock would move once in 5 ms, and never end.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(False):
            time.sleep(_TRY_MUTEX_EVERY)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()


class WorkQueue:
    """One user's work, which begins in the order given. Any thread may call it; it never waits."""

    def __init__(self, pool: "ThreadPool") -> None:
        self._pool = pool
        self.items: deque[tuple[Work, object]] = deque()
        self.running = 0
        """It leaves out the work whose thread has been `replaced`."""
        self.replaced = 0

    def put(self, work: Work, tag: object = None) -> None:
        self._pool.put(self, work, tag)

    def replace_thread(self, tag: object) -> bool:
        """Stops counting the thread that runs the work with this tag, so another may take over.

        Returns False if that work is not running, or too many threads have been replaced.
        """
        return self._pool.replace_thread(self, tag)

    def close(self) -> None:
        """Gives up its share. Work still gets threads: a coroutine may outlive its subscriber."""
        self._pool.close_queue(self)


@dataclass(eq=False, slots=True)
class _Worker:
    """What the pool knows of one thread."""

    queue: WorkQueue | None = None
    """Whose work it is running. The rest describes that work."""
    tag: object = None
    since: float = 0.0
    is_overdue: bool = False
    is_replaced: bool = False
    wakeup: threading.Lock = field(default_factory=threading.Lock)


class ThreadPool:
    """Runs up to `size` pieces of work at once, on threads that never keep the process alive.

    Running code cannot be interrupted. So if a queue lacks its share, and the threads are taken by
    work that is overdue, it gets its share on top of `size`. `most_threads` bounds that.

    A series of back-to-back work counts as one request: connections are recycled, as
    CONN_MAX_AGE says, when it ends, fails, or has lasted 10 s. One from Django's pool is given
    back after each piece of work, and so is any while the server has none to spare. A thread that
    stays idle closes its connections and ends.
    """

    def __init__(
        self, name: str, size: int, prepare_thread: Callable[[], None] = bound_connecting
    ) -> None:
        self.size = size
        self._name = name
        self._numbers = itertools.count(1)
        self._prepare_thread = prepare_thread
        self._mutex = _Mutex()
        self._open: weakref.WeakSet[WorkQueue] = weakref.WeakSet()
        self._waiting: list[WorkQueue] = []
        """The queues that have items. The one that was served last comes last."""
        self._workers: set[_Worker] = set()
        self._sleepers: list[_Worker] = []
        """The last is woken first. Otherwise light traffic would go round every thread, and find
        each with a cold cache and a closed database connection."""
        self._waking: _Worker | None = None
        """One thread is woken or started at a time, and it wakes the next if work is left."""
        self._running = self._overdue = self._replaced = 0
        self._has_timer = False

    @property
    def has_open_queues(self) -> bool:
        return bool(self._open)

    def open_queue(self) -> WorkQueue:
        queue = WorkQueue(self)
        with self._mutex:
            self._open.add(queue)
        return queue

    # For `WorkQueue`

    def put(self, queue: WorkQueue, work: Work, tag: object) -> None:
        with self._mutex:
            if not queue.items:
                self._waiting.append(queue)
            queue.items.append((work, tag))
            new = self._find_worker()
        self._start(new)

    def replace_thread(self, queue: WorkQueue, tag: object) -> bool:
        with self._mutex:
            if self._replaced >= _most_replacements(self.size) and queue.replaced >= self._share():
                return False
            worker = next((each for each in self._workers if each.tag is tag), None)
            if worker is None:
                return False
            self._release(worker)
            worker.queue, worker.is_replaced = queue, True
            queue.replaced += 1
            self._replaced += 1
            new = self._find_worker()
        self._start(new)
        return True

    def close_queue(self, queue: WorkQueue) -> None:
        with self._mutex:
            self._open.discard(queue)
            while self._sleepers and not self._open:
                self._sleepers.pop().wakeup.release()

    # With the mutex held

    def _share(self) -> int:
        return share_of(self.size, len(self._open))

    def _next_queue(self) -> WorkQueue | None:
        """The queue whose first item may begin now."""
        waiting = self._waiting
        if not waiting:
            return None
        queue = waiting[0] if len(waiting) == 1 else min(waiting, key=lambda each: each.running)
        if self._running < self.size:
            return queue
        if queue.running == self._running or queue.running >= self._share():
            return None
        if self._running - self._overdue < self.size:
            return queue
        self._set_timer()
        return None

    def _find_worker(self) -> _Worker | None:
        """Wakes a thread if work may begin. Returns a new one that the caller has to `_start`."""
        if self._waking is not None or self._next_queue() is None:
            return None
        if self._sleepers:
            self._waking = self._sleepers.pop()
            self._waking.wakeup.release()
            return None
        counted = len(self._workers) - self._replaced
        if counted >= self.size and counted > self._running:
            # One is tidying its connections. It comes back, or calls this again as it ends.
            return None
        self._waking = worker = _Worker()
        worker.wakeup.acquire()
        self._workers.add(worker)
        return worker

    def _assign(self, worker: _Worker, queue: WorkQueue) -> Work:
        work, worker.tag = queue.items.popleft()
        worker.queue, worker.since = queue, time.monotonic()
        queue.running += 1
        self._running += 1
        self._waiting.remove(queue)
        if queue.items:
            self._waiting.append(queue)
        return work

    def _release(self, worker: _Worker) -> None:
        """Ends its work's claim on the pool, and its own turn as the thread being woken."""
        if self._waking is worker:
            self._waking = None
        if (queue := worker.queue) is None:
            return
        if worker.is_replaced:
            queue.replaced -= 1
            self._replaced -= 1
        else:
            queue.running -= 1
            self._running -= 1
            self._overdue -= worker.is_overdue
        worker.queue = worker.tag = None
        worker.is_overdue = worker.is_replaced = False

    def _on_time(self) -> list[_Worker]:
        return [w for w in self._workers if w.queue and not (w.is_overdue or w.is_replaced)]

    def _set_timer(self) -> None:
        if self._has_timer:
            return
        due_at = min(each.since for each in self._on_time()) + _OVERDUE_AFTER
        timer = threading.Timer(due_at - time.monotonic(), self._mark_overdue)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):
            timer.start()
            self._has_timer = True

    # On the pool's own threads

    def _mark_overdue(self) -> None:
        with self._mutex:
            self._has_timer = False
            for worker in self._on_time():
                if time.monotonic() >= worker.since + _OVERDUE_AFTER:
                    worker.is_overdue = True
                    self._overdue += 1
            new = self._find_worker()
        self._start(new)

    def _start(self, worker: _Worker | None) -> None:
        """If the system refuses a thread, the others do the work. With no other, this raises."""
        if worker is None:
            return
        name = f"{self._name}-{next(self._numbers)}"
        try:
            threading.Thread(target=self._serve, args=[worker], name=name, daemon=True).start()
        except RuntimeError:
            with self._mutex:
                self._release(worker)
                self._workers.remove(worker)
                if not self._workers:
                    raise

    def _serve(self, worker: _Worker) -> None:
        try:
            self._prepare_thread()
            opened = of_this_thread()
            while self._work_a_series(worker, opened):
                reset_queries()
                opened.recycle()
        finally:
            with contextlib.suppress(Exception):
                connections.close_all()
            with self._mutex:
                self._release(worker)
                self._workers.remove(worker)
                new = self._find_worker()
            self._start(new)

    def _work_a_series(self, worker: _Worker, opened: ThreadConnections) -> bool:
        """Waits for work, and goes on while more follows. False if the thread is to end."""
        idle_since = time.monotonic()
        if (work := self._wait_for_work(worker, opened, idle_since + _LONGEST_IDLE)) is None:
            return False
        if time.monotonic() - idle_since > _CHECK_AFTER_IDLE:
            opened.recycle()
            opened.close_dropped()
        ends_at = time.monotonic() + _LONGEST_SERIES
        while work is not None and work() and time.monotonic() < ends_at:
            if opened.are_pooled or is_short_of_connections():
                break
            work = self._take(worker, _LINGER)
        return True

    def _wait_for_work(
        self, worker: _Worker, opened: ThreadConnections, until: float
    ) -> Work | None:
        """Waits for work, and meanwhile closes its connections if the server runs short."""
        while True:
            if is_short_of_connections():
                opened.close()
            timeout = max(0.0, until - time.monotonic())
            if opened.any_is_open:
                timeout = min(timeout, _LOOK_FOR_SHORTAGE_EVERY)
            work = self._take(worker, timeout)
            if work is not None or not self._open or time.monotonic() >= until:
                return work

    def _take(self, worker: _Worker, timeout: float) -> Work | None:
        """Ends the thread's work, and returns its next. None once it has slept for `timeout`."""
        while True:
            with self._mutex:
                self._release(worker)
                if queue := self._next_queue():
                    work, new = self._assign(worker, queue), self._find_worker()
                    break
                if not self._open:
                    return None
                self._sleepers.append(worker)
            if not worker.wakeup.acquire(timeout=timeout):
                with self._mutex:
                    if worker in self._sleepers:
                        self._sleepers.remove(worker)
                        return None
                # It was woken just as its time ran out.
                worker.wakeup.acquire()
        self._start(new)
        return work
