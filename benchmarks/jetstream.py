"""The JetStream adapter beside a plain nats-py `fetch` loop, on a real nats-server.

    python -m benchmarks.jetstream [backlog] [far] [idle] [--scale 0.1]

Both sides call the same handler and ack each message; the engine is not part of either.
It prints a Markdown table, and exits 1 if a target is missed.
"""

import asyncio
import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import nats
from nats.js.api import ConsumerConfig

from benchmarks.standalone import run
from eventbus.brokers.base import OutgoingRecord
from eventbus.brokers.jetstream.wire import name_of, subjects_of
from eventbus.core.records import Checkpoint, Partition
from tests.brokers.world import World, unique
from tests.services import Nats
from tests.services.proxy import Proxy

BUFFER, MAX_PENDING = 1000, 10_000
BACKLOG, FAR_BACKLOG, IDLE_SECONDS = 200_000, 50_000, 120
ROUND_TRIP = SECONDS_A_BUFFER = 0.1
HEADERS = [("ce_specversion", b"1.0"), ("ce_type", b"order.placed"), ("ce_source", b"/shop")]
HEAD = "| JetStream | Plain `fetch` loop | eventbus | Ratio | Target |"
_PROTOCOL_MESSAGE = re.compile(rb"(?:^|\r\n)H?(?:PUB|MSG) ")


class Job:
    """A handler that takes `cost` seconds an event. It is timed from the first batch's end."""

    def __init__(self, partition: Partition, events: float, cost: float = 0, seconds: float = 600):
        self.partition = partition
        self._left = events
        self._cost = cost
        self._deadline = time.monotonic() + seconds
        self._batches: list[tuple[int, float]] = []

    @property
    def goes_on(self) -> bool:
        return self._left > 0 and time.monotonic() < self._deadline

    @property
    def rate(self) -> float:
        assert self._left == 0, f"{self._left} events were not handled"
        seconds = self._batches[-1][1] - self._batches[0][1]
        return sum(count for count, _ in self._batches[1:]) / seconds

    def handle(self, count: int) -> None:
        if self._cost:
            time.sleep(count * self._cost)
        self._left -= count
        self._batches.append((count, time.perf_counter()))


def adapter(url: str, job: Job) -> None:
    with contextlib.closing(World(url, buffer_size=BUFFER)) as world:
        consumer = world.join(job.partition, max_pending=MAX_PENDING).consumer
        while job.goes_on:
            for fetched in consumer.poll(0.25):
                if offsets := [record.offset for record in fetched.records]:
                    job.handle(len(offsets))
                    consumer.commit({job.partition: Checkpoint(offsets[-1] + 1, finished=offsets)})


def plain(url: str, job: Job) -> None:
    async def loop() -> None:
        async with await nats.connect(url) as client:
            subscription = await client.jetstream().pull_subscribe(
                subjects_of(job.partition.topic),
                name_of(unique("plain")),
                name_of(job.partition.topic),
                ConsumerConfig(max_ack_pending=MAX_PENDING),
            )
            while job.goes_on:
                with contextlib.suppress(TimeoutError):
                    messages = await subscription.fetch(BUFFER)
                    job.handle(len(messages))
                    for message in messages:
                        await message.ack()
            await client.flush()

    asyncio.run(loop())


SUBJECTS = (plain, adapter)


class Row(NamedTuple):
    title: str
    figures: Sequence[float]
    """In the order of `SUBJECTS`."""
    style: str = ",.0f"
    least_ratio: float = 0

    @property
    def ratio(self) -> float:
        return self.figures[1] / self.figures[0]

    @property
    def met(self) -> bool:
        return self.ratio >= self.least_ratio

    def __str__(self) -> str:
        figures = [format(each, self.style) for each in self.figures]
        ratio = f"{self.ratio:.2f}" if self.met else f"**{self.ratio:.2f}, missed**"
        target = f"at least {self.least_ratio}" if self.least_ratio else ""
        return f"| {' | '.join([self.title, *figures, ratio, target])} |"


class Bench(NamedTuple):
    server: Nats
    scale: float


def backlog(bench: Bench) -> Iterator[Row]:
    server, scale = bench
    count = _whole_buffers(BACKLOG * scale)
    partition = _stream(server, count)
    jobs = []
    for subject in SUBJECTS:
        jobs.append(Job(partition, count))
        subject(server.url, jobs[-1])
    yield Row("Loopback, no-op handler: events/s", [job.rate for job in jobs])


def far(bench: Bench) -> Iterator[Row]:
    server, scale = bench
    count, rates, messages = _whole_buffers(FAR_BACKLOG * scale), [], []
    partition = _stream(server, count)
    for subject in SUBJECTS:
        with contextlib.closing(Proxy(server, delay=ROUND_TRIP / 2)) as proxy:
            subject(proxy.url, job := Job(partition, count, SECONDS_A_BUFFER / BUFFER))
        rates.append(job.rate)
        messages.append(_messages(proxy) / count)
    yield Row("100 ms round trip, 100 ms a buffer: events/s", rates, least_ratio=1.5)
    yield Row("The same: protocol messages an event", messages, ".3f")


def idle(bench: Bench) -> Iterator[Row]:
    server, scale = bench
    partition, seconds = _stream(server, 0), IDLE_SECONDS * scale

    def watch(subject: Callable[[str, Job], None]) -> Proxy:
        with contextlib.closing(Proxy(server)) as proxy:
            subject(proxy.url, Job(partition, 1, seconds=seconds))
        return proxy

    with ThreadPoolExecutor() as pool:
        proxies = list(pool.map(watch, SUBJECTS))
    pulls = [proxy.from_clients.count(b".CONSUMER.MSG.NEXT.") for proxy in proxies]
    yield Row(f"Idle for {seconds:.0f} s: pulls", pulls)
    yield Row("The same: all protocol messages, leases included", list(map(_messages, proxies)))


def _whole_buffers(events: float) -> int:
    return max(3, round(events / BUFFER)) * BUFFER


def _messages(proxy: Proxy) -> int:
    return sum(
        len(_PROTOCOL_MESSAGE.findall(way)) for way in (proxy.from_clients, proxy.from_server)
    )


def _stream(server: Nats, count: int) -> Partition:
    world = World(server.url)
    partition: Partition = world.partition()
    for first in range(0, count, BUFFER):
        keys = (b"o-%d" % (number % 500) for number in range(first, first + BUFFER))
        assert not any(
            world.send(*(OutgoingRecord(partition.topic, k, b"x" * 100, HEADERS) for k in keys))
        )
    return partition


@contextlib.contextmanager
def _bench(scale: float) -> Iterator[Bench]:
    with Nats() as server:
        yield Bench(server, scale)


if __name__ == "__main__":
    sys.exit(run(__doc__, HEAD, _bench, {m.__name__: m for m in (backlog, far, idle)}))
