"""The rows of the table: what is run beside what, and the target."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from benchmarks.harness import Bench, Trial
from benchmarks.peers import PEERS
from benchmarks.traffic import Traffic

T = TypeVar("T")

BACKLOG = Traffic(1_000_000)
LONG = Traffic(3_000_000)
WIDE = Traffic(1_000_000, keys=10_000)


@dataclass
class Figure:
    name: str
    unit: str
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass
class Row:
    title: str
    figures: list[Figure]
    result: str
    target: str
    met: bool


@dataclass
class Session:
    bench: Bench
    rounds: int
    with_peers: bool = True

    def interleave(
        self, measure: Callable[[Trial], T], trials: Mapping[str, Trial]
    ) -> dict[str, list[T]]:
        """Each trial once a round, so that the machine's moods fall on all alike."""
        found: dict[str, list[T]] = {name: [] for name in trials}
        for _ in range(self.rounds):
            for name, trial in trials.items():
                found[name].append(measure(trial))
        return found

    def rates(self, trials: Mapping[str, Trial]) -> dict[str, Figure]:
        wanted = {
            name: each for name, each in trials.items() if self.with_peers or name not in PEERS
        }
        found = self.interleave(self.bench.rate, wanted)
        return {name: Figure(name, "/s", samples) for name, samples in found.items()}


def ours(traffic: Traffic, work: str, warm_up: float = 1.0, **job: Any) -> Trial:
    return Trial("eventbus", traffic, {"work": work, **job}, warm_up)


def at_least(title: str, figure: Figure, base: Figure, target: float, *others: Figure) -> Row:
    ratio = figure.median / base.median
    return Row(title, [figure, base, *others], f"{ratio:.2f}x", f"{target:g}x", ratio >= target)


def against_best(title: str, figures: Mapping[str, Figure], target: float) -> Iterator[Row]:
    peers = sorted((figures[n] for n in PEERS if n in figures), key=lambda each: -each.median)
    if peers:
        yield at_least(title, figures["eventbus"], peers[0], target, *peers[1:])


def noop(session: Session) -> Iterator[Row]:
    found = session.rates(
        {
            "eventbus": ours(LONG, "noop"),
            "eventbus, batch": ours(LONG, "noop_batch", batch=500),
            "bare loop": Trial("bare-loop", LONG, {"work": "noop"}),
            **{peer: Trial(peer, LONG, {"work": "noop"}) for peer in PEERS},
        }
    )
    yield at_least("No-op typed handler", found["eventbus"], found["bare loop"], 0.55)
    yield from against_best("The same, against the best framework", found, 1.3)
    yield at_least("No-op batch handler", found["eventbus, batch"], found["bare loop"], 0.7)


def unwanted(session: Session) -> Iterator[Row]:
    traffic, job = Traffic(LONG.events, kinds=10), {"work": "one_in_ten"}
    found = session.rates(
        {"eventbus": ours(traffic, **job), "bare loop": Trial("bare-filter", traffic, job)}
    )
    title = "A subscriber that wants one event in ten, in records read"
    yield at_least(title, found["eventbus"], found["bare loop"], 0.8)


def blocking(session: Session) -> Iterator[Row]:
    # The warm-up covers the filling of `max_pending`, which is work done ahead.
    job = {"work": "block", "concurrency": 64}
    found = session.rates(
        {
            "eventbus": ours(BACKLOG, warm_up=3, **job),
            "with 4 slow keys": ours(BACKLOG, warm_up=3, slow_keys=4, **job),
            "eventbus at 256": ours(Traffic(400_000, keys=2000), "block", 3, concurrency=256),
            "bare loop": Trial("bare-loop", BACKLOG, job),
            "pyrallel-consumer": Trial("pyrallel-consumer", BACKLOG, job, warm_up=3),
        }
    )
    others = [found[name] for name in ("pyrallel-consumer", "bare loop") if name in found]
    ideal = partial(Figure, "ideal", "/s")
    title = "10 ms blocking handler, concurrency"
    yield at_least(f"{title} 64", found["eventbus"], ideal([6400]), 0.95, *others)
    yield at_least(f"{title} 256", found["eventbus at 256"], ideal([25_600]), 0.8)
    title = "The other keys, while 4 take a second an event"
    yield at_least(title, found["with 4 slow keys"], found["eventbus"], 0.85)


def coroutines(session: Session) -> Iterator[Row]:
    job = {"work": "wait"}
    found = session.rates(
        {
            "eventbus": ours(WIDE, "wait", warm_up=3),
            "bare asyncio": Trial("bare-asyncio", WIDE, job),
            "pyrallel-consumer": Trial("pyrallel-consumer", WIDE, job, warm_up=3),
            "faststream": Trial("faststream", WIDE, job, warm_up=5),
        }
    )
    yield at_least("10 ms async handler", found["eventbus"], found["bare asyncio"], 0.5)
    yield from against_best("The same, against the best peer", found, 5)


def orm(session: Session) -> Iterator[Row]:
    found = session.rates(
        {
            "eventbus": ours(BACKLOG, "insert", dedupe=True),
            "eventbus, batch": ours(BACKLOG, "insert_batch", dedupe=True, batch=500),
            "Django loop": Trial("bare-orm", BACKLOG, {"work": "insert"}),
        }
    )
    yield at_least("One insert an event, deduplicated", found["eventbus"], found["Django loop"], 1)
    title = "The same with batch=500 and bulk_create"
    yield at_least(title, found["eventbus, batch"], found["Django loop"], 10)


def sagas(session: Session) -> Iterator[Row]:
    saga = partial(ours, work="saga", subscribers=0)
    found = session.rates(
        {
            "one insert": ours(BACKLOG, "insert", dedupe=True),
            "1,000 open": saga(BACKLOG, open_sagas=1000),
            "1,000,000 open": saga(WIDE, open_sagas=1_000_000),
            "each a start": saga(WIDE, open_sagas=0),
            "each resets a timeout": saga(BACKLOG, open_sagas=1000, timeouts=True),
        }
    )
    base, others = found["one insert"], (found["each a start"], found["each resets a timeout"])
    yield at_least("Saga steps", found["1,000 open"], base, 0.6, *others)
    yield at_least("The same, among a million sagas", found["1,000,000 open"], base, 0.6)


def journal(session: Session) -> Iterator[Row]:
    job = {"work": "insert", "dedupe": True}
    trials = {"journal on": ours(BACKLOG, journal_days=7, **job), "off": ours(BACKLOG, **job)}
    found = session.rates(trials)
    title = "One insert an event, deduplicated, with JOURNAL_DAYS"
    yield at_least(title, found["journal on"], found["off"], 0.9)


def celery(session: Session) -> Iterator[Row]:
    for title, job, target in [
        ("One Celery task an event", {"work": "task"}, 0.85),
        ("Celery with batch=100", {"work": "task_batch", "batch": 100}, 0.75),
    ]:
        trials = {"eventbus": "eventbus", "bare Celery": "bare-celery"}
        found = session.rates({n: Trial(s, BACKLOG, job, warm_up=2) for n, s in trials.items()})
        yield at_least(title, found["eventbus"], found["bare Celery"], target)


def latency(session: Session) -> Iterator[Row]:
    traffic, job = Traffic(100 + int(session.bench.seconds * 2) * 100, keys=100), {"work": "timed"}
    subjects = {"eventbus": "eventbus", "bare loop": "bare-loop"}
    trials = {name: Trial(subject, traffic, job, warm_up=3) for name, subject in subjects.items()}
    found = session.interleave(session.bench.latencies, trials)
    for place, (name, allowed) in enumerate([("p50", 2), ("p99", 10)]):
        figures = [Figure(who, " ms", [pair[place] for pair in found[who]]) for who in found]
        extra = figures[0].median - figures[1].median
        title = f"Produce to handler start, {name}"
        yield Row(title, figures, f"{extra:+.1f} ms", f"+{allowed} ms", extra <= allowed)


def idle(session: Session) -> Iterator[Row]:
    trial = ours(Traffic(0), "noop", warm_up=6, subscribers=10)
    (samples,) = session.interleave(session.bench.idle_share, {"eventbus": trial}).values()
    figure = Figure("eventbus", "% of a core", samples)
    yield Row(
        "Idle, with 10 subscribers", [figure], f"{figure.median:.1f}%", "1.5%", figure.median <= 1.5
    )


def memory(session: Session) -> Iterator[Row]:
    small, large = (
        Figure(f"{traffic.events:,}", " MB", [session.bench.peak_memory(ours(traffic, "noop"))])
        for traffic in (BACKLOG, Traffic(10_000_000))
    )
    growth = large.median / small.median - 1
    met = abs(growth) <= 0.1 and large.median < 250
    yield Row("Peak memory, by backlog", [small, large], f"{growth:+.0%}", "10%, 250 MB", met)


def scaling(session: Session) -> Iterator[Row]:
    mixed = Traffic(1_000_000, kinds=10)
    trials = {
        "base": ours(BACKLOG, "noop"),
        "10,000 keys": ours(WIDE, "noop"),
        "40 partitions": ours(Traffic(1_000_000, partitions=40), "noop"),
        "1 handler": ours(mixed, "noop"),
        "10 handlers": ours(mixed, "noop", handler_each_kind=True),
        "1,000 held": ours(BACKLOG, "noop", held=1000),
        "10,000 held": ours(BACKLOG, "noop", held=10_000),
    }
    found = session.interleave(session.bench.cost, trials)
    for what, few, many in [
        ("keys", "base", "10,000 keys"),
        ("partitions", "base", "40 partitions"),
        ("handlers", "1 handler", "10 handlers"),
        ("held lanes", "1,000 held", "10,000 held"),
    ]:
        figures = [Figure(name, " µs", found[name]) for name in (many, few)]
        growth = figures[0].median / figures[1].median - 1
        yield Row(f"CPU an event, 10x the {what}", figures, f"{growth:+.0%}", "+25%", growth < 0.25)


def processes(session: Session) -> Iterator[Row]:
    two = ours(BACKLOG, "compute", warm_up=5, flags=["--processes", "2"])
    found = session.rates({"2 processes": two, "1 process": ours(BACKLOG, "compute")})
    yield at_least("CPU-bound handler", found["2 processes"], found["1 process"], 1.7)


WORKLOADS: dict[str, Callable[[Session], Iterator[Row]]] = {
    each.__name__: each
    for each in (
        *(noop, unwanted, blocking, coroutines, orm, journal, sagas, celery),
        *(latency, idle, memory, scaling, processes),
    )
}
