import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventbus.executors.thread_pool import WorkQueue
from tests.waiting import wait_until


def test_the_thread_that_has_waited_least_is_served_first():
    work = WorkQueue()
    with ThreadPoolExecutor(3) as pool:
        takers = []
        for count in (1, 2, 3):
            takers.append(pool.submit(work.get, 60))
            wait_until(lambda count=count: len(work._sleepers) == count)
        for item, taker in enumerate(reversed(takers)):
            work.put(item)
            assert taker.result(30) == item


def test_a_taker_that_has_timed_out_swallows_no_wake_up():
    work = WorkQueue()
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(work.get, 60)
        wait_until(lambda: work._sleepers)
        with pytest.raises(queue.Empty):
            work.get(0)
        work.put("a")
        assert patient.result(30) == "a"


def test_a_burst_wakes_a_thread_for_each_item():
    work, meeting = WorkQueue(), threading.Barrier(8, timeout=30)

    def take():
        item = work.get(60)
        meeting.wait()
        return item

    with ThreadPoolExecutor(8) as pool:
        takers = [pool.submit(take) for _ in range(8)]
        wait_until(lambda: len(work._sleepers) == 8)
        for item in range(8):
            work.put(item)
        assert sorted(taker.result() for taker in takers) == list(range(8))
