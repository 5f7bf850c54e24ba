"""The JetStream adapter beside a plain nats-py `fetch` loop, on a real nats-server.

    python -m benchmarks.jetstream [backlog] [far] [idle] [--scale 0.1]

Both sides call the same handler and ack each message; the engine is not part of either.
It exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

import nats
from nats.js.api import ConsumerConfig

from benchmarks.publishing import Figure
from eventbus.brokers.jetstream.wire import name_of, subjects_of
from eventbus.core.records import Checkpoint, Partition
from eventbus.ports.broker import Outgoing
from tests.contract.proxy import Proxy
from tests.contract.world import World, unique
from tests.services import Nats

BUFFER, MAX_PENDING = 1000, 10_000
BACKLOG, FAR_BACKLOG, IDLE_SECONDS = 200_000, 50_000, 120
ROUND_TRIP = SECONDS_A_BUFFER = 0.1
HEADERS = [("ce_specversion", b"1.0"), ("ce_type", b"order.placed"), ("ce_source", b"/shop")]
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


SUBJECTS = {"plain fetch loop": plain, "eventbus": adapter}


def backlog(server: Nats, scale: float) -> Iterator[Figure]:
    count, rates = _whole_buffers(BACKLOG * scale), []
    partition = _stream(server, count)
    for name, subject in SUBJECTS.items():
        subject(server.url, job := Job(partition, count))
        rates.append(job.rate)
        yield Figure(f"loopback, no-op: {name}", f"{job.rate:,.0f} events/s")
    yield Figure("loopback, no-op: ratio", f"{rates[1] / rates[0]:.2f}")


def far(server: Nats, scale: float) -> Iterator[Figure]:
    count, rates = _whole_buffers(FAR_BACKLOG * scale), []
    partition = _stream(server, count)
    for name, subject in SUBJECTS.items():
        with contextlib.closing(Proxy(server, delay=ROUND_TRIP / 2)) as proxy:
            subject(proxy.url, job := Job(partition, count, SECONDS_A_BUFFER / BUFFER))
        rates.append(job.rate)
        yield Figure(f"100 ms away: {name}", f"{job.rate:,.0f} events/s")
        yield Figure("  protocol messages an event", f"{_messages(proxy) / count:.3f}")
    ratio = rates[1] / rates[0]
    yield Figure("100 ms away: ratio", f"{ratio:.2f}", ">= 1.5", ratio >= 1.5)


def idle(server: Nats, scale: float) -> Iterator[Figure]:
    partition, seconds = _stream(server, 0), IDLE_SECONDS * scale
    for name, subject in SUBJECTS.items():
        with contextlib.closing(Proxy(server)) as proxy:
            subject(proxy.url, Job(partition, 1, seconds=seconds))
        pulls = proxy.from_clients.count(b".CONSUMER.MSG.NEXT.")
        yield Figure(f"idle for {seconds:.0f} s: {name}", f"{pulls} pulls")
        yield Figure("  protocol messages in all", str(_messages(proxy)))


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
            world.send(*(Outgoing(partition.topic, k, b"x" * 100, HEADERS) for k in keys))
        )
    return partition


MEASUREMENTS: dict[str, Callable[[Nats, float], Iterator[Figure]]] = {
    "backlog": backlog,
    "far": far,
    "idle": idle,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="measurement", help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="a fraction of the full size")
    options = parser.parse_args()
    if unknown := set(options.names) - MEASUREMENTS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(MEASUREMENTS)}")
    all_met = True
    with Nats() as server:
        for name in options.names or MEASUREMENTS:
            for figure in MEASUREMENTS[name](server, options.scale):
                verdict = figure.target and f"{figure.target}: {'met' if figure.met else 'MISSED'}"
                print(f"{figure.name:<44}{figure.value:>20}   {verdict}".rstrip(), flush=True)
                all_met &= figure.met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
