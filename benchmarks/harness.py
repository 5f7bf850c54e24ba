"""Runs one subject as a process, and watches it from outside through a shared tally."""

import itertools
import json
import mmap
import os
import statistics
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.peers import PEERS, python_of
from benchmarks.traffic import Traffic, Writer
from tests.services import Kafka, Postgres, Redis
from tests.spawning import ROOT, Process

FETCH = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 5,
    "queued.min.messages": 20_000,
    "queued.max.messages.kbytes": 8192,
}
"""eventbus's defaults, given to every subject."""

_SITE = "benchmarks.subjects.django_site.settings"
_SAMPLE_EVERY = 0.05
_WITHOUT_BROKER = ("bare-asyncio", "bare-orm", "bare-celery")


@dataclass(frozen=True)
class Trial:
    subject: str
    traffic: Traffic
    job: Mapping[str, Any] = field(default_factory=dict)
    warm_up: float = 1.0


class Running:
    def __init__(self, trial: Trial, start: Callable[[], Process], tally: memoryview) -> None:
        self.trial = trial
        self.process = start()
        self.start_another = start
        self.tally = tally

    def handled(self) -> int:
        first = self.trial.job.get("slow_keys") or self.trial.job.get("uncounted_keys", 0)
        return sum(self.tally[first : self.trial.traffic.keys])

    def check(self) -> None:
        if not self.process.running:
            raise RuntimeError(self.process.describe())
        if faults := self.tally[self.trial.traffic.keys]:
            raise RuntimeError(f"{self.trial.subject} lost or reordered {faults} events.")

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def threads(self) -> int:
        """Those of C libraries count too."""
        return len(os.listdir(f"/proc/{self.process.pid}/task"))

    def wait_for(self, events: int, timeout: float = 120) -> None:
        self.process.wait_until(lambda: self.handled() >= events, timeout, "events are missing")


class Bench:
    def __init__(
        self, kafka: Kafka, redis: Redis, postgres: Postgres, folder: Path, seconds: float
    ):
        self.kafka = kafka
        self.seconds = seconds
        self._redis = redis
        self.database = postgres.create_database()
        self.folder = folder
        self._topics: dict[Traffic, str] = {}
        self._logs = itertools.count()
        self._migrated = False

    def rate(self, trial: Trial) -> float:
        """Events a second."""
        seconds, events, _ = self._window(trial)
        return events / seconds

    def cost(self, trial: Trial) -> float:
        """Microseconds of the process's CPU time for an event."""
        _, events, cpu = self._window(trial)
        return cpu / events * 1e6

    def latencies(self, trial: Trial) -> tuple[float, float]:
        """The median and the 99th percentile, in milliseconds, at 100 events a second."""
        traffic = trial.traffic
        writer = Writer(self.kafka, traffic, linger_ms=0)
        with self.running(trial, writer.topic) as running:
            time.sleep(trial.warm_up)
            writer.pace(100)
            running.wait_for(traffic.events)
            found = running.tally[traffic.keys + 1 :][100 : traffic.events]
            cuts = statistics.quantiles([each / 1e6 for each in found], n=100)
        return cuts[49], cuts[98]

    def idle_share(self, trial: Trial) -> float:
        """Percent of a core."""
        with self.running(trial, self.topic(trial.traffic)) as running:
            time.sleep(trial.warm_up)
            before, seconds = running.cpu_seconds(), 4 * self.seconds
            time.sleep(seconds)
            return (running.cpu_seconds() - before) / seconds * 100

    def peak_memory(self, trial: Trial) -> float:
        """Megabytes, over the handling of the whole backlog."""
        with self.running(trial, self.topic(trial.traffic)) as running:
            running.wait_for(trial.traffic.events, 3600)
            return running.peak_megabytes()

    def _window(self, trial: Trial) -> tuple[float, int, float]:
        """Seconds, events and CPU seconds, from the warm-up's end to near the last event."""
        endless = trial.subject in _WITHOUT_BROKER
        deliveries = trial.traffic.events * max(1, trial.job.get("subscribers", 1))
        most = float("inf") if endless else 0.95 * deliveries
        with self.running(trial, "none" if endless else self.topic(trial.traffic)) as running:
            running.wait_for(1)
            time.sleep(trial.warm_up)
            samples: list[tuple[float, int, float]] = []
            ends_at = time.monotonic() + trial.job.get("window", self.seconds)
            while time.monotonic() < ends_at and (handled := running.handled()) < most:
                samples.append((time.monotonic(), handled, running.cpu_seconds()))
                time.sleep(_SAMPLE_EVERY)
            if handled >= most:
                # Counting the last events of a key that nobody wants would take a handler.
                running.wait_for(int(0.99 * deliveries) if trial.traffic.kinds > 1 else deliveries)
        if len(samples) < 10:
            raise RuntimeError(f"{trial.subject} ran out of events too soon to be measured.")
        first, last = samples[0], samples[-1]
        return last[0] - first[0], last[1] - first[1], last[2] - first[2]

    def topic(self, traffic: Traffic) -> str:
        if traffic not in self._topics:
            self._topics[traffic] = Writer(self.kafka, traffic).fill()
        return self._topics[traffic]

    @contextmanager
    def running(self, trial: Trial, topic: str) -> Iterator[Running]:
        traffic, path = trial.traffic, self.folder / "tally"
        latencies = traffic.events if trial.job["work"] == "timed" else 0
        path.unlink(missing_ok=True)
        path.write_bytes(bytes(8 * (traffic.keys + 1 + latencies)))
        job = {
            **trial.job,
            "bootstrap": self.kafka.bootstrap,
            "topic": topic,
            "fetch": FETCH,
            "group": f"g{uuid.uuid4().hex[:12]}",
            "database": self.database,
            "events": traffic.events,
            "keys": traffic.keys,
            "partitions": traffic.partitions,
            "redis": self._redis.url,
            "tally": str(path),
            "folder": str(self.folder),
        }
        with ExitStack() as stack, path.open("r+b") as file:

            def start(python: Any, *arguments: str) -> Process:
                env = {"BENCH_JOB": json.dumps(job), "PYTHONPATH": ROOT, "C_FORCE_ROOT": 1}
                env["DJANGO_SETTINGS_MODULE"] = None if trial.subject in PEERS else _SITE
                log = self.folder / f"{next(self._logs)}.log"
                return stack.enter_context(Process([python, "-m", *arguments], log, env=env))

            self._prepare(trial, start)
            if trial.subject == "eventbus":
                subject = partial(start, sys.executable, "django", "consume", *job.get("flags", ()))
            elif trial.subject in PEERS:
                module = f"benchmarks.subjects.peer_{trial.subject.replace('-', '_')}"
                subject = partial(start, python_of(trial.subject), module)
            else:
                module = f"benchmarks.subjects.{trial.subject.replace('-', '_')}"
                subject = partial(start, sys.executable, module)
            running = Running(trial, subject, memoryview(mmap.mmap(file.fileno(), 0)).cast("q"))
            yield running
            running.check()
        self._redis.client().flushdb()

    def _prepare(self, trial: Trial, start: Any) -> None:
        def finish(*arguments: str) -> None:
            if (process := start(sys.executable, *arguments)).wait(300):
                raise RuntimeError(process.describe())

        if not self._migrated and trial.subject not in PEERS:
            finish("django", "migrate", "--run-syncdb")
            self._migrated = True
        if trial.job["work"].startswith("insert"):
            # Every run reads the same events, which the last one's inbox would pass over.
            with psycopg.connect(self.database) as connection:
                connection.execute("TRUNCATE eventbus_inboxentry, django_site_invoice")
        if trial.job["work"] == "saga":
            # Only such a job has the saga's model, so its table may be missing.
            finish("django", "migrate", "--run-syncdb")
            finish("benchmarks.subjects.open_sagas")
        if trial.job.get("stored"):
            finish("benchmarks.subjects.store_rows")
        if trial.job.get("held"):
            finish("benchmarks.subjects.hold_lanes")
        if trial.job["work"].startswith("task"):
            quiet = ("--without-gossip", "--without-mingle", "--without-heartbeat")
            start(sys.executable, "celery", "-A", _SITE, "worker", "-c", "2", *quiet)
