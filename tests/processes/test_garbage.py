import gc
import weakref

import pytest

from eventbus.processes.garbage import GarbageWatcher

MB = 1024 * 1024


class Cycle:
    def __init__(self):
        self.itself = self


class Process:
    """The real collector, which runs only when asked, and a size that the test sets."""

    def __init__(self):
        self.megabytes = 100
        self.watcher = GarbageWatcher(lambda: self.megabytes * MB)

    def threshold_after(self, *, growing=0, looks=1, is_busy=True):
        self.megabytes += growing
        for _ in range(looks):
            self.watcher.look(is_busy=is_busy)
        return gc.get_threshold()[0]


@pytest.fixture
def process():
    before = gc.get_threshold()
    gc.disable()
    gc.freeze()
    gc.set_threshold(700)
    yield Process()
    gc.set_threshold(*before)
    gc.unfreeze()
    gc.enable()


def test_the_threshold_is_high_only_while_the_process_is_busy(process):
    assert process.threshold_after(is_busy=True) == 50_000
    assert process.threshold_after(is_busy=False) == 100


def test_growth_brings_a_collection(process):
    cycle = weakref.ref(Cycle())

    process.threshold_after(growing=15)
    assert cycle() is not None
    process.threshold_after(growing=1)
    assert cycle() is None


def test_garbage_that_is_found_once_lowers_the_threshold_only_for_a_while(process):
    Cycle()

    assert process.threshold_after(growing=50) <= 700
    assert process.threshold_after(looks=25) == 50_000


@pytest.mark.parametrize(("objects", "expected"), [(10, 50), (800, 200), (100_000, 700)])
def test_large_garbage_gets_a_low_threshold_for_as_long_as_it_comes(
    process, monkeypatch, objects, expected
):
    with monkeypatch.context() as patch:
        patch.setattr(gc, "collect", lambda: objects)
        assert process.threshold_after(growing=64) == expected

    for _ in range(3):
        Cycle()
        gc.collect()
        assert process.threshold_after(looks=20) == expected
    assert process.threshold_after(looks=25) == 50_000


def test_growth_that_is_not_garbage_keeps_the_threshold_high(process, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # Other tests' threads may leave some.

    assert [process.threshold_after(growing=100) for _ in range(3)] == [50_000] * 3


def test_garbage_that_keeps_growing_the_process_brings_the_usual_threshold_back_for_good(process):
    for _ in range(2):
        Cycle()
        process.threshold_after(growing=50)

    assert process.threshold_after(growing=50, looks=1000) == 700
