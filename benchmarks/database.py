"""The database broker beside three job queues, on one PostgreSQL with fsync on. Needs Linux.

    python -m benchmarks.database [drain] [sustained] [latency] [idle] [long_log] [--scale 0.1]

It starts its own server. It prints a Markdown table, and exits 1 if a target is missed.
"""

import itertools
import json
import mmap
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.peers import QUEUES, python_of
from benchmarks.report import table_line
from benchmarks.standalone import run
from benchmarks.workloads import Figure, Row, at_least
from tests.services import Postgres
from tests.spawning import ROOT, Process

HEAD = "| On PostgreSQL | Median (lowest to highest) | Result | Target |"
SUBJECTS = ("eventbus", *QUEUES)
KEYS = 1000
ROUNDS = 3
SECONDS = 3.0
COMMITS = 200
BACKLOGS = {
    "eventbus": 200_000,
    "procrastinate": 5000,
    "pgqueuer": 80_000,
    "django-tasks-db": 3000,
}
SHORT_LOG, LONG_LOG = 1_000_000, 10_000_000
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "eventbus": [{}],
    "procrastinate": [
        {"workers": 1, "concurrency": 8, "delete_jobs": "never"},
        {"workers": 2, "concurrency": 8, "delete_jobs": "never"},
        {"workers": 2, "concurrency": 32, "delete_jobs": "always"},
    ],
    "pgqueuer": [
        {"workers": 1, "batch_size": 100},
        {"workers": 1, "batch_size": 1000},
        {"workers": 2, "batch_size": 100},
        {"workers": 2, "batch_size": 1000},
    ],
    "django-tasks-db": [
        {"workers": 1, "interval": 0.01},
        {"workers": 2, "interval": 0.01},
        {"workers": 4, "interval": 0.01},
    ],
}
"""A rate is tried with each, and then measured with the quickest. The rest use the first."""
SERVER = {
    "fsync": "on",
    "full_page_writes": "on",
    "shared_buffers": "1GB",
    "max_wal_size": "8GB",
    # Only the idle measurement turns it on.
    "shared_preload_libraries": "pg_stat_statements",
    "pg_stat_statements.track": "none",
}

Job = Mapping[str, Any]


class Subject:
    """One subject's processes on one database, and the tally that they share with us.

    The tally has each key's count, the faults, two times for each timed event, and how many
    events are published.
    """

    def __init__(self, name: str, job: Job, folder: Path, stack: ExitStack) -> None:
        self.name = name
        self.processes: list[Process] = []
        self._folder, self._stack = folder, stack
        path = folder / "tally"
        path.unlink(missing_ok=True)
        path.write_bytes(bytes(8 * (KEYS + 2 + 2 * job.get("timed", 0))))
        with path.open("r+b") as file:
            self.tally = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.job = {**SETTINGS[name][0], **job, "keys": KEYS, "tally": str(path)}

    def start(self, action: str) -> Process:
        python = python_of(self.name) if self.name in QUEUES else sys.executable
        module = f"benchmarks.subjects.queue_{self.name.replace('-', '_')}"
        env = {"BENCH_JOB": json.dumps(self.job), "PYTHONPATH": ROOT}
        env["DJANGO_SETTINGS_MODULE"] = None
        log = self._folder / f"{uuid.uuid4().hex}.log"
        return self._stack.enter_context(Process([python, "-m", module, action], log, env=env))

    def finish(self, action: str) -> None:
        if (process := self.start(action)).wait(600):
            raise RuntimeError(process.describe())

    def start_workers(self) -> None:
        self.processes += [self.start("work") for _ in range(self.job.get("workers", 1))]

    def handled(self) -> int:
        return sum(self.tally[:KEYS])

    def wait_for(self, events: int) -> None:
        self.processes[0].wait_until(lambda: self.handled() >= events, 120, "events are missing")

    def rate(self, seconds: float, until: float = float("inf")) -> float:
        """Events handled a second, for `seconds` or up to the `until`th event."""
        began, before = time.monotonic(), self.handled()
        while time.monotonic() < began + seconds and self.handled() < until:
            time.sleep(0.02)
        return (self.handled() - before) / (time.monotonic() - began)

    def cpu_seconds(self) -> float:
        stats = [Path(f"/proc/{each.pid}/stat").read_text() for each in self.processes]
        ticks = sum(int(n) for stat in stats for n in stat.rpartition(")")[2].split()[11:13])
        return ticks / os.sysconf("SC_CLK_TCK")

    def check(self) -> None:
        for process in self.processes:
            if not process.running:
                raise RuntimeError(process.describe())
        if faults := self.tally[KEYS]:
            raise RuntimeError(f"{self.name} lost or reordered {faults} events.")


class Bench:
    def __init__(self, postgres: Postgres, folder: Path, scale: float) -> None:
        self.postgres = postgres
        self.rounds = ROUNDS if scale >= 1 else 1
        self._folder = folder
        self._scale = scale
        self._installed: dict[str, str] = {}
        self._filled: dict[str, str] = {}

    def scaled(self, count: int) -> int:
        return max(20, int(count * self._scale))

    @contextmanager
    def on(self, name: str, database: str, **job: Any) -> Iterator[Subject]:
        with ExitStack() as stack:
            subject = Subject(name, {**job, "database": database}, self._folder, stack)
            yield subject
            subject.check()

    @contextmanager
    def on_copy(self, name: str, template: str | None = None, **job: Any) -> Iterator[Subject]:
        """On a copy of `template`, or by default on the subject's empty tables."""
        database = self.copy(template or self.installed(name))
        with self.on(name, database, **job) as subject:
            yield subject
        self.postgres.drop_database(database)

    def installed(self, name: str) -> str:
        if name not in self._installed:
            self._installed[name] = self.postgres.create_database()
            with self.on(name, self._installed[name]) as subject:
                subject.finish("install")
        return self._installed[name]

    def filled(self, name: str) -> str:
        """A database in which the subject has published its backlog."""
        if name not in self._filled:
            database = self._filled[name] = self.copy(self.installed(name))
            with self.on(name, database, events=self.scaled(BACKLOGS[name])) as subject:
                subject.finish("fill")
            execute(database, "VACUUM ANALYZE")
        return self._filled[name]

    @cached_property
    def relayed(self) -> str:
        """A database in which our backlog has gone from the outbox to the log."""
        database = self.copy(self.filled("eventbus"))
        with self.on("eventbus", database) as subject:
            subject.finish("relay")
        execute(database, "VACUUM ANALYZE")
        return database

    def copy(self, template: str) -> str:
        name = f"bench_{uuid.uuid4().hex[:12]}"
        execute(self.postgres.url, f"CREATE DATABASE {name} TEMPLATE {template.rpartition('/')[2]}")
        # Or a checkpoint could begin while a subject is being timed.
        execute(self.postgres.url, "CHECKPOINT")
        return str(self.postgres.database_url(name))

    def in_turns(self, trials: Mapping[str, Callable[[], float]], unit: str) -> dict[str, Figure]:
        """Subjects take turns, once a round, so that a slow minute hurts them all."""
        samples: dict[str, list[float]] = {name: [] for name in trials}
        for _, (name, trial) in itertools.product(range(self.rounds), trials.items()):
            samples[name].append(trial())
        return {name: Figure(name, unit, each) for name, each in samples.items()}

    def tuned(self, name: str, trial: Callable[..., float]) -> Callable[[], float]:
        """The trial, with the settings at which the subject was quickest."""
        best = SETTINGS[name][0]
        if len(SETTINGS[name]) > 1 and self._scale >= 1:
            best = max(SETTINGS[name], key=lambda settings: trial(**settings))
            print(f"{name} is quickest with {best}.", file=sys.stderr)
        return partial(trial, **best)


def execute(database: str, statement: str) -> list[Any]:
    with psycopg.connect(database, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def drain(bench: Bench) -> Iterator[Row]:
    """A backlog, with a no-op handler. Ours may be in the log, or still be in the outbox."""

    def rate(name: str, template: str, **settings: Any) -> float:
        with bench.on_copy(name, template, **settings) as subject:
            return _drain_rate(subject, bench.scaled(BACKLOGS[name]))

    trials = {name: bench.tuned(name, partial(rate, name, bench.filled(name))) for name in SUBJECTS}
    trials["eventbus, from the outbox"] = trials["eventbus"]
    trials["eventbus"] = partial(rate, "eventbus", bench.relayed)
    figures = bench.in_turns(trials, "/s")
    yield _against_peers("Draining a backlog, no-op handler", figures["eventbus"], figures, 3)
    title = "The same, if no relay was running either"
    yield _against_peers(title, figures["eventbus, from the outbox"], figures, 3)


def _drain_rate(subject: Subject, backlog: int) -> float:
    """The first and the last twentieth are left out."""
    subject.start_workers()
    subject.wait_for(backlog // 20)
    return subject.rate(SECONDS, until=0.95 * backlog)


def sustained(bench: Bench) -> Iterator[Row]:
    """One process publishes as fast as it can, one event a transaction. Handling is counted."""

    def rate(name: str, **settings: Any) -> float:
        with bench.on_copy(name, **settings) as subject:
            subject.start_workers()
            subject.processes.append(subject.start("publish"))
            # A worker that starts late has a backlog, which would flatter it.
            subject.wait_for(1)
            time.sleep(1)
            began, before = time.monotonic(), subject.tally[-1]
            handled = subject.rate(SECONDS)
            return min(handled, (subject.tally[-1] - before) / (time.monotonic() - began))

    trials = {name: bench.tuned(name, partial(rate, name)) for name in SUBJECTS}
    figures = bench.in_turns(trials, "/s")
    title = "Publishing one event a transaction, and handling it"
    yield _against_peers(title, figures["eventbus"], figures, 1)


def latency(bench: Bench) -> Iterator[Row]:
    """From just before COMMIT to the handler's first line, at under 50 events a second."""
    count, cuts = bench.scaled(COMMITS), {}
    for name in SUBJECTS:
        with bench.on_copy(name, timed=2 * count) as subject:
            subject.start_workers()
            subject.finish("publish")
            subject.wait_for(2 * count)
            times = subject.tally[KEYS + 1 : -1]
            # The first half gives the worker time to start.
            waits = [(times[n] - times[2 * count + n]) / 1e6 for n in range(count, 2 * count)]
            cuts[name] = statistics.quantiles(waits, n=100)
    medians = [Figure(name, " ms", [each[49]]) for name, each in cuts.items()]
    ours = cuts["eventbus"][49]
    yield Row("Commit to handler start, p50", medians, f"{ours:.1f} ms", "15 ms", ours < 15)
    tails = [Figure(name, " ms", [each[98]]) for name, each in cuts.items()]
    yield Row("Commit to handler start, p99", tails, f"{cuts['eventbus'][98]:.1f} ms", "", True)


def idle(bench: Bench) -> Iterator[Row]:
    """Ten subscribers, or one worker of a queue. Every statement counts, BEGIN and COMMIT too."""
    shares, queries, seconds = {}, {}, bench.scaled(200) / 10
    execute(bench.postgres.url, "CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
    for name in SUBJECTS:
        # The interval is django-tasks-db's default.
        with bench.on_copy(name, subscribers=10, interval=1, events=1) as subject:
            database = subject.job["database"].rpartition("/")[2]
            track = f"ALTER DATABASE {database} SET pg_stat_statements.track = top"
            execute(bench.postgres.url, track)
            subject.finish("fill")
            subject.start_workers()
            subject.wait_for(1)
            time.sleep(seconds / 4)
            execute(bench.postgres.url, "SELECT pg_stat_statements_reset()")
            before = subject.cpu_seconds()
            time.sleep(seconds)
            shares[name] = (subject.cpu_seconds() - before) / seconds * 100
            ((calls,),) = execute(bench.postgres.url, "SELECT sum(calls) FROM pg_stat_statements")
            queries[name] = float(calls or 0) / seconds
    figures, ours = [Figure(n, "% of a core", [v]) for n, v in shares.items()], shares["eventbus"]
    yield Row("Idle, with 10 subscribers", figures, f"{ours:.1f}%", "2%", ours < 2)
    figures, ours = [Figure(n, "/s", [v]) for n, v in queries.items()], queries["eventbus"]
    yield Row("The same, in queries", figures, f"{ours:.1f}/s", "5/s", ours <= 5)


def long_log(bench: Bench) -> Iterator[Row]:
    """Draining the newest events of a long log, and of one a tenth as long."""
    backlog = bench.scaled(BACKLOGS["eventbus"])

    def rate(database: str, copies: int) -> float:
        # The last round's consumer was killed, and this one should not have to recover from that.
        execute(database, "TRUNCATE eventbus_logmember, eventbus_logcommit, eventbus_ownership")
        with bench.on("eventbus", database, copies=copies) as subject:
            subject.finish("rewind")
            return _drain_rate(subject, backlog)

    trials = {}
    for size in (bench.scaled(LONG_LOG), bench.scaled(SHORT_LOG)):
        database = bench.copy(bench.relayed)
        _repeat_log(database, copies := size // backlog)
        trials[f"{copies * backlog:,} events"] = partial(rate, database, copies)
    long, short = bench.in_turns(trials, "/s").values()
    change = long.median / short.median - 1
    title = "Draining a log ten times as long"
    yield Row(title, [long, short], f"{change:+.0%}", "within 15%", abs(change) <= 0.15)


def _repeat_log(database: str, copies: int) -> None:
    """In SQL, since publishing ten million events would take a quarter of an hour."""
    execute(
        database,
        f"""
        CREATE TEMPORARY TABLE first_copy AS
        SELECT r.*, p.end_offset FROM eventbus_logrecord r
        JOIN eventbus_logpartition p ON p.id = r.partition_id ORDER BY r.ctid;
        DO $$ BEGIN FOR n IN 1..{copies - 1} LOOP
            INSERT INTO eventbus_logrecord
                (partition_id, log_offset, written_at, record_key, value, headers)
            SELECT partition_id, log_offset + n * end_offset, written_at, record_key, value, headers
            FROM first_copy;
        END LOOP; END $$;
        UPDATE eventbus_logpartition SET end_offset = end_offset * {copies}
        """,
    )
    execute(database, "VACUUM ANALYZE")
    execute(database, "CHECKPOINT")


def _against_peers(title: str, ours: Figure, figures: Mapping[str, Figure], target: int) -> Row:
    peers = sorted((figures[name] for name in QUEUES), key=lambda each: -each.median)
    return at_least(title, ours, peers[0], target, *peers[1:])


@contextmanager
def _bench(scale: float) -> Iterator[Bench]:
    for name in QUEUES:
        python_of(name)
    with Postgres(settings=SERVER) as postgres, tempfile.TemporaryDirectory() as folder:
        yield Bench(postgres, Path(folder), scale)


if __name__ == "__main__":
    measurements = (drain, sustained, latency, idle, long_log)
    sys.exit(run(__doc__, HEAD, _bench, {each.__name__: each for each in measurements}, table_line))
