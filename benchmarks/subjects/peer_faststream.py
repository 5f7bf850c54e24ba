"""FastStream, acking after the work. It refuses max_workers then, so batches are its best."""

import asyncio
import inspect
from typing import Any

from faststream import AckPolicy, FastStream
from faststream.confluent import KafkaBroker

from benchmarks.subjects.work import JOB, chosen, decode

handle = chosen()
is_async = inspect.iscoroutinefunction(handle)
broker = KafkaBroker(JOB["bootstrap"], config=JOB["fetch"], logger=None, apply_types=False)


async def decoder(batch: Any) -> Any:
    return {"events": [decode(each.headers(), each.value()) for each in batch.raw_message]}


async def receive(body: Any) -> None:
    for event in body["events"]:
        await handle(event) if is_async else handle(event)


# A member for each partition is the only concurrency that keeps order.
for _ in range(JOB["partitions"] if is_async else 1):
    broker.subscriber(
        JOB["topic"],
        group_id=JOB["group"],
        auto_offset_reset="earliest",
        fetch_max_wait_ms=JOB["fetch"]["fetch.wait.max.ms"],
        ack_policy=AckPolicy.ACK,
        batch=True,
        max_records=2000,
        decoder=decoder,
    )(receive)

asyncio.run(FastStream(broker, logger=None).run())
