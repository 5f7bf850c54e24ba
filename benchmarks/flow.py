"""Rows for flow control: tenants, hot aggregates, stored rows and shared rates."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness import Bench, Running, Trial
from benchmarks.traffic import Traffic, Writer
from benchmarks.workloads import BACKLOG, Figure, Row, Session, at_least, ours

_BIG, _SMALL = 40_000, 10_000
"""The big tenant's events, and the number of the small tenant's one aggregate."""
_SHARED_RATE = 200


def tenants(session: Session) -> Iterator[Row]:
    alone = ours(Traffic(_BIG, keys=_SMALL + 1, partitions=1), "block", call_seconds=0.02)
    trials = {"with tenants": replace(alone, job={**alone.job, "tenants": True}), "without": alone}
    found = session.interleave(partial(_behind_a_big_tenant, session.bench), trials)
    rates = [Figure(name, "/s", [each[0] for each in runs]) for name, runs in found.items()]
    for place, title, most in [(1, "behind 40,000 events", 10), (2, "once caught up", 0.5)]:
        figure = Figure("eventbus", " ms", [1000 * each[place] for each in found["with tenants"]])
        seconds = figure.median / 1000
        title = f"A small tenant's event, {title}"
        yield Row(title, [figure], f"{seconds:.2f} s", f"{most} s", seconds <= most)
    yield at_least("The big tenant meanwhile", rates[0], rates[1], 0.8)


def _behind_a_big_tenant(bench: Bench, trial: Trial) -> tuple[float, float, float]:
    """Its rate over 20 s, the small tenant's first wait, and the longest of its next ten."""
    writer = Writer(bench.kafka, trial.traffic, linger_ms=0)
    for count in range(_BIG):
        step, number = divmod(count, _SMALL)
        writer.send_event(number, step, tenant=b"big")
    writer.send_event(_SMALL, 0, tenant=b"small")
    writer.flush()
    waits = []
    with bench.running(trial, writer.topic) as running:
        since = time.monotonic()
        running.wait_for(1)
        first_at = time.monotonic()
        for step in range(1, 12) if trial.job.get("tenants") else ():
            while running.tally[_SMALL] < step:
                running.check()
                time.sleep(0.002)
            waits.append(time.monotonic() - since)
            time.sleep(0.3)
            since = time.monotonic()
            writer.send_event(_SMALL, step, tenant=b"small")
            writer.flush()
        time.sleep(max(0, first_at + 20 - time.monotonic()))
        rate = running.handled() / (time.monotonic() - first_at)
    return rate, sum(waits[:1]), max(waits[1:], default=0)


def hot(session: Session) -> Iterator[Row]:
    # Long enough for the hot aggregate to fill the partition twice.
    job = {"concurrency": 32, "uncounted_keys": 1, "window": 30}
    even = Traffic(200_000, partitions=1)
    trials = {"beside one": replace(even, has_hot_key=True), "without": even}
    found = session.rates({name: ours(each, "block", **job) for name, each in trials.items()})
    title = "The others, when a slow aggregate has 20% of the traffic"
    yield at_least(title, found["beside one"], found["without"], 0.85)


def rows(session: Session) -> Iterator[Row]:
    trial = ours(Traffic(100_000, keys=10_000, partitions=1), "noop", stored=True)
    (found,) = session.interleave(partial(_store_and_drain, session.bench), {"": trial}).values()
    names = ("bulk_create", "storing", "draining")
    plain, storing, draining = (Figure(name, "/s", [run[name] for run in found]) for name in names)
    yield at_least("Storing 100,000 rows of 10,000 aggregates", storing, plain, 0.5)
    yield at_least("Draining them", draining, plain, 0.25)


def _store_and_drain(bench: Bench, trial: Trial) -> dict[str, float]:
    with bench.running(trial, bench.kafka.create_topic(partitions=1)) as running:
        running.wait_for(1)
        began = time.monotonic()
        running.wait_for(trial.traffic.events, 600)
        draining = trial.traffic.events / (time.monotonic() - began)
    return {**json.loads((bench.folder / "stored.json").read_text()), "draining": draining}


def shared_rate(session: Session) -> Iterator[Row]:
    trial = ours(Traffic(100_000, partitions=6), "unordered", shared_rate=f"{_SHARED_RATE}/s")
    (found,) = session.interleave(partial(_through_a_death, session.bench), {"": trial}).values()
    names = ("three processes", "from the kill of one")
    figures = [Figure(name, "/s", [run[at] for run in found]) for at, name in enumerate(names)]
    error = max((each.median / _SHARED_RATE - 1 for each in figures), key=abs)
    yield Row(
        f"A shared rate of {_SHARED_RATE}/s", figures, f"{error:+.1%}", "10%", abs(error) <= 0.1
    )


def _through_a_death(bench: Bench, trial: Trial) -> tuple[float, float]:
    with bench.running(trial, bench.topic(trial.traffic)) as running:
        _, doomed = running.start_another(), running.start_another()
        # Until the group has given each of them partitions.
        time.sleep(15)
        before = _rate(running, 10)
        doomed.kill()
        return before, _rate(running, 10)


def _rate(running: Running, seconds: float) -> float:
    before = running.handled()
    time.sleep(seconds)
    return (running.handled() - before) / seconds


def many_tenants(session: Session) -> Iterator[Row]:
    def peak(events: int) -> Figure:
        trial = ours(replace(BACKLOG, events=events, tenants=100_000), "noop", tenants=True)
        return Figure(f"{events:,} events", " MB", [session.bench.peak_memory(trial)])

    small, large = peak(300_000), peak(1_500_000)
    growth = large.median / small.median - 1
    met = growth <= 0.1 and large.median < 250
    yield Row(
        "Peak memory, with 100,000 tenants", [small, large], f"{growth:+.0%}", "10%, 250 MB", met
    )


FLOW_WORKLOADS: dict[str, Callable[[Session], Iterator[Row]]] = {
    each.__name__: each for each in (tenants, hot, rows, shared_rate, many_tenants)
}
