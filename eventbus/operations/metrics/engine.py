"""One subscriber's figures. Only its loop's thread may call these."""

import time
from collections import Counter
from collections.abc import Iterator

from eventbus.consumer.loop import EngineLoop
from eventbus.operations.metrics import catalogue as metrics
from eventbus.operations.metrics.catalogue import MetricSample


def samples_of(loop: EngineLoop) -> list[MetricSample]:
    return [*_subscriber(loop), *_handlers(loop), *_partitions(loop)]


def unreadiness(loop: EngineLoop) -> str | None:
    if not loop.joined:
        return "has not joined its group"
    if not all(owner.claimed for owner in loop.engine.owned.values()):
        return "is waiting for the database"
    return next((trouble.rstrip(".") for trouble in loop.troubles()), None)


def _subscriber(loop: EngineLoop) -> Iterator[MetricSample]:
    engine, acks, name = loop.engine, loop.engine.ack_counters, loop.config.name
    yield metrics.OWNED.sample(len(engine.owned), name)
    yield metrics.WAITS.sample(len(loop.troubles()), name)
    yield metrics.PASSED_OVER.sample(loop.router.passed_over, name)
    yield metrics.STALE.sample(engine.settler.stale, name)
    yield metrics.DUPLICATES.sample(acks.duplicates, name)
    yield metrics.SKIPPED.sample(acks.skipped, name)
    yield metrics.NACKS.sample(acks.nacks, name)
    yield metrics.BAD_ACKS.sample(acks.bad_acks, name)
    yield metrics.RESETS.sample(acks.resets, name)


def _handlers(loop: EngineLoop) -> Iterator[MetricSample]:
    dispatcher = loop.engine.dispatcher
    open_runs = Counter(flight.run.handler for flight in dispatcher.flights.values())
    for handler, line in dispatcher.lines.items():
        labels = loop.config.name, handler
        yield metrics.SUCCEEDED.sample(line.succeeded, *labels)
        yield metrics.FAILED.sample(line.failed, *labels)
        yield metrics.DEAD_LETTERED.sample(line.dead_lettered, *labels)
        yield metrics.SECONDS.sample(line.seconds, *labels)
        yield metrics.OPEN_RUNS.sample(open_runs[handler], *labels)
        yield metrics.WAITING.sample(len(line.ready), *labels)
        yield metrics.OUTAGE.sample(line.outage.open and line.outage.confirmed, *labels)


def _partitions(loop: EngineLoop) -> Iterator[MetricSample]:
    now = time.time()
    for partition, owner in loop.engine.owned.items():
        labels = loop.config.name, *partition
        oldest = owner.acks.oldest
        age = now - oldest.timestamp / 1000 if oldest and oldest.timestamp >= 0 else 0
        yield metrics.PENDING.sample(len(owner.acks), *labels)
        yield metrics.PENDING_BYTES.sample(owner.acks.bytes, *labels)
        yield metrics.OLDEST_PENDING.sample(max(age, 0), *labels)
        yield metrics.STUCK.sample(len(owner.stuck), *labels)
        yield metrics.FULL.sample(owner.full, *labels)
        yield metrics.SUSPENDED.sample(owner.suspended, *labels)
