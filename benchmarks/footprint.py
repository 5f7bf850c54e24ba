"""Rows for what a process takes: database connections, threads and memory."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import psycopg

from benchmarks.harness import Bench, Trial
from benchmarks.traffic import Traffic, Writer
from benchmarks.workloads import BACKLOG, LONG, Figure, Row, Session, ours

_OTHER_CLIENTS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
    "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
)


def at_most(title: str, figure: Figure, target: float) -> Row:
    """It is judged by the worst run, since one peak is enough to hit a limit."""
    worst, unit = max(figure.samples), figure.unit
    return Row(title, [figure], f"{worst:,.0f}{unit}", f"{target:,g}{unit}", worst <= target)


def burst(session: Session) -> Iterator[Row]:
    trial = ours(Traffic(500, keys=500), "insert_slowly", warm_up=8, subscribers=10)
    (found,) = session.interleave(partial(_peaks_in_a_burst, session.bench), {"": trial}).values()
    for place, (what, target) in enumerate([("database connections", 40), ("threads", 130)]):
        figure = Figure("eventbus", "", [run[place] for run in found])
        yield at_most(f"Ten subscribers, a burst of ORM work: {what}", figure, target)


def _peaks_in_a_burst(bench: Bench, trial: Trial) -> tuple[int, int]:
    """The most connections and threads, from the process's start to the burst's end."""
    writer = Writer(bench.kafka, trial.traffic)
    deliveries = trial.traffic.events * trial.job["subscribers"]
    connections = threads = 0
    with (
        bench.running(trial, writer.topic) as running,
        psycopg.connect(bench.database, autocommit=True) as observer,
    ):

        def watch_until(is_over: Callable[[], bool]) -> None:
            nonlocal connections, threads
            while not is_over():
                running.check()
                (count,) = observer.execute(_OTHER_CLIENTS).fetchall()[0]
                connections, threads = max(connections, count), max(threads, running.threads())
                time.sleep(0.01)

        warm_at = time.monotonic() + trial.warm_up
        watch_until(lambda: time.monotonic() >= warm_at)
        writer.fill()
        watch_until(lambda: running.handled() >= deliveries)
    return connections, threads


def subscribers(session: Session) -> Iterator[Row]:
    trials = {
        "30 subscribers": ours(BACKLOG, "unordered", warm_up=8, subscribers=30),
        "1 subscriber": ours(LONG, "unordered"),
    }
    found = session.interleave(session.bench.cost, trials)
    many, one = (Figure(name, " µs", samples) for name, samples in found.items())
    ratio = many.median / one.median
    yield Row("CPU for a delivery", [many, one], f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5)


def cycles(session: Session) -> Iterator[Row]:
    subjects = {"eventbus": "eventbus", "with Python's own collection": "usual-collector"}
    traffic, job = Traffic(10_000), {"work": "leave_a_cycle"}
    trials = {name: Trial(subject, traffic, job) for name, subject in subjects.items()}
    found = session.interleave(session.bench.peak_memory, trials)
    tuned, usual = (Figure(name, " MB", samples) for name, samples in found.items())
    ratio = tuned.median / usual.median
    title = "Peak memory, when each event leaves a 1 MB reference cycle"
    yield Row(title, [tuned, usual], f"{ratio:.2f}x", "at most 1.1x", ratio <= 1.1)


def compressed(session: Session) -> Iterator[Row]:
    for codec in ("gzip", "zstd"):
        traffic = Traffic(4000, keys=100, padding=900_000, compression=codec)
        trials = {"eventbus": ours(traffic, "block")}
        (samples,) = session.interleave(session.bench.peak_memory, trials).values()
        title = f"Peak memory, with 900 kB events that are nearly all spaces, in {codec}"
        yield at_most(title, Figure("eventbus", " MB", samples), 1200)


FOOTPRINT_WORKLOADS: dict[str, Callable[[Session], Iterator[Row]]] = {
    each.__name__: each for each in (burst, subscribers, cycles, compressed)
}
