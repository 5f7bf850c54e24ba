import random
import threading
import time
from collections import Counter
from functools import partial

import pytest

from eventbus.executors import thread_pool
from eventbus.executors.thread_pool import ThreadPool, most_threads
from tests.waiting import wait_until


class Gates:
    """Work that runs until its name's gate is opened."""

    def __init__(self):
        self.began, self.threads = [], set()
        self._gates = {}

    def put(self, queue, name, count=1, tag=None):
        gate = self._gates.setdefault(name, threading.Semaphore(0))

        def work():
            self.threads.add(threading.current_thread())
            self.began.append(name)
            return gate.acquire(timeout=60)

        for _ in range(count):
            queue.put(work, tag)

    def finish(self, name, count=1):
        self._gates[name].release(count)

    def wait_for(self, **counts):
        wait_until(lambda: Counter(self.began) == counts, 20)

    def finish_all(self):
        for gate in self._gates.values():
            gate.release(1000)


@pytest.fixture
def gates():
    made = Gates()
    yield made
    made.finish_all()


def overdue_after(monkeypatch, seconds):
    monkeypatch.setattr(thread_pool, "_OVERDUE_AFTER", seconds)


def has_settled(pool):
    return pool._waking is None


def test_the_thread_that_has_waited_least_is_served_first(gates, monkeypatch):
    monkeypatch.setattr(thread_pool, "_LINGER", 60)
    pool = ThreadPool("p", 3)
    queue, used = pool.open_queue(), []
    gates.put(queue, "a", 3)
    gates.wait_for(a=3)
    gates.finish("a", 3)

    for count in range(1, 6):
        wait_until(lambda: len(pool._sleepers) == 3)
        queue.put(lambda: used.append(threading.current_thread()))
        wait_until(lambda count=count: len(used) == count)

    assert len(set(used)) == 1


def test_a_queue_that_is_busy_alone_gets_every_thread_and_no_more(gates, monkeypatch):
    overdue_after(monkeypatch, 0)
    pool = ThreadPool("p", 8)
    queues = [pool.open_queue() for _ in range(4)]

    gates.put(queues[0], "a", 20)
    gates.wait_for(a=8)
    gates.finish("a", 12)
    gates.wait_for(a=20)

    assert len(gates.threads) == 8


def test_a_free_thread_goes_to_the_queue_that_has_fewest(gates, monkeypatch):
    overdue_after(monkeypatch, 60)
    pool = ThreadPool("p", 6)
    a, b, c = (pool.open_queue() for _ in range(3))
    gates.put(a, "a", 20)
    gates.wait_for(a=6)
    gates.put(b, "b", 20)
    gates.put(c, "c", 20)

    gates.finish("a", 4)
    gates.wait_for(a=6, b=2, c=2)
    gates.finish("a")
    gates.wait_for(a=7, b=2, c=2)

    assert len(gates.threads) == 6


@pytest.mark.parametrize(("size", "queues", "share"), [(8, 2, 4), (9, 3, 3), (4, 12, 2), (1, 3, 1)])
def test_each_queue_gets_its_share_however_many_others_hang(
    gates, monkeypatch, size, queues, share
):
    overdue_after(monkeypatch, 0.02)
    pool = ThreadPool("p", size)
    expected = {}

    for number, queue in enumerate([pool.open_queue() for _ in range(queues)]):
        gates.put(queue, f"q{number}", 20)
        expected[f"q{number}"] = share if number else size
        gates.wait_for(**expected)

    wait_until(lambda: has_settled(pool))
    assert len(pool._workers) == most_threads(size, queues) == size + (queues - 1) * share


def test_once_the_hung_work_ends_the_pool_keeps_to_its_size(gates, monkeypatch):
    overdue_after(monkeypatch, 0.02)
    pool = ThreadPool("p", 4)
    a, b = pool.open_queue(), pool.open_queue()
    gates.put(a, "a", 20)
    gates.wait_for(a=4)
    gates.put(b, "b", 20)
    gates.wait_for(a=4, b=2)

    gates.finish("a", 2)

    wait_until(lambda: len(pool._sleepers) == 2)
    assert Counter(gates.began) == {"a": 4, "b": 2}


def test_one_queue_cannot_use_up_the_replacements_of_another(gates, monkeypatch):
    overdue_after(monkeypatch, 0.02)
    pool = ThreadPool("p", 4)
    a, b = pool.open_queue(), pool.open_queue()

    def replacements(queue, name):
        for count in range(100):
            gates.put(queue, name, tag=(tag := object()))
            wait_until(lambda count=count: gates.began.count(name) > count)
            if not queue.replace_thread(tag):
                break
        return count

    assert (replacements(a, "a"), replacements(b, "b")) == (16, 2)
    assert most_threads(4, 2, replacing=2) == 4 + 2 + 16 + 2
    assert not a.replace_thread("not running")


def test_idle_threads_end_and_later_work_starts_new_ones(gates, monkeypatch):
    monkeypatch.setattr(thread_pool, "_LONGEST_IDLE", 0.05)
    queue = ThreadPool("p", 4).open_queue()
    gates.put(queue, "a", 4)
    gates.wait_for(a=4)
    gates.finish("a", 4)

    wait_until(lambda: not any(each.is_alive() for each in gates.threads), 5)
    gates.put(queue, "b", 4)
    gates.wait_for(a=4, b=4)


def test_closing_the_last_queue_ends_the_threads_but_drops_no_work(gates):
    queue = ThreadPool("p", 2).open_queue()
    gates.put(queue, "a", 5)
    queue.close()
    gates.put(queue, "a")
    gates.finish("a", 6)

    gates.wait_for(a=6)
    wait_until(lambda: not any(each.is_alive() for each in gates.threads), 5)


def test_the_others_do_the_work_of_a_thread_that_the_system_refuses(gates, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    queue = ThreadPool("p", 4).open_queue()
    gates.put(queue, "a")
    gates.wait_for(a=1)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        gates.put(queue, "a", 3)
        gates.finish("a", 4)
        gates.wait_for(a=4)
        with pytest.raises(RuntimeError):
            gates.put(ThreadPool("empty", 4).open_queue(), "b")


def test_no_work_is_lost_or_doubled_while_threads_come_and_go(monkeypatch):
    for name in (
        "_LINGER",
        "_LONGEST_IDLE",
        "_LONGEST_SERIES",
        "_CHECK_AFTER_IDLE",
        "_OVERDUE_AFTER",
    ):
        monkeypatch.setattr(thread_pool, name, 0.0005)
    pool, chance, done, sizes = ThreadPool("p", 4), random.Random(1), [], set()
    queues = [pool.open_queue() for _ in range(3)]

    def work(number, seconds):
        sizes.add(len(pool._workers))
        time.sleep(seconds)
        done.append(number)
        return number % 7

    for number in range(1500):
        chance.choice(queues).put(partial(work, number, chance.choice([0, 0, 0.002])))
        if chance.random() < 0.2:
            time.sleep(chance.random() / 250)

    wait_until(lambda: not pool._workers)
    assert sorted(done) == list(range(1500))
    assert max(sizes) <= most_threads(4, 3) == 8
