"""pyrallel-consumer, ordered by key. Its workers get no headers, so it is spared reading them."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyrallel_consumer.config import KafkaConfig
from pyrallel_consumer.consumer import PyrallelConsumer

from benchmarks.subjects.work import DECODERS, JOB, chosen

handle, decode = chosen(), DECODERS[b"order.kind0"]
threads = ThreadPoolExecutor(JOB.get("concurrency", 1))


class Config(KafkaConfig):
    def get_consumer_config(self) -> dict[str, Any]:
        return {**super().get_consumer_config(), **JOB["fetch"]}


async def inline(item: Any) -> None:
    handle(decode(item.payload))


async def awaited(item: Any) -> None:
    await handle(decode(item.payload))


async def in_thread(item: Any) -> None:
    await asyncio.get_running_loop().run_in_executor(threads, handle, decode(item.payload))


async def main() -> None:
    config = Config(BOOTSTRAP_SERVERS=[JOB["bootstrap"]], CONSUMER_GROUP=JOB["group"])
    worker = in_thread if "concurrency" in JOB else inline
    if inspect.iscoroutinefunction(handle):
        worker = awaited
    consumer = PyrallelConsumer(config, worker, JOB["topic"])
    await consumer.start()
    await consumer.wait_closed()


asyncio.run(main())
