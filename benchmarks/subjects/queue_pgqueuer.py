"""PGQueuer, on asyncpg and uvloop. It publishes on Django's connection, in Django's transaction."""

import os

import asyncpg
import msgspec
import uvloop
from django.db import connection
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager
from pgqueuer.db import SyncPsycopgDriver
from pgqueuer.queries import SyncQueries

from benchmarks.subjects import queues
from benchmarks.subjects.work import JOB, Order

# The queue is durable, and only its statistics are not.
os.environ["PGQUEUER_DURABILITY"] = "balanced"
queues.configure()
connection.ensure_connection()
publisher = SyncQueries(SyncPsycopgDriver(connection.connection))
decode = msgspec.json.Decoder(Order).decode


async def connect() -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(JOB["database"])))


async def install() -> None:
    await (await connect()).install()


async def work() -> None:
    manager = QueueManager(await connect())

    @manager.entrypoint("handle")
    async def handle(job: Job) -> None:
        queues.handle(decode(job.payload))

    await manager.run(batch_size=JOB["batch_size"])


def publish_many(orders: list[Order]) -> None:
    payloads = [msgspec.json.encode(order) for order in orders]
    publisher.enqueue(["handle"] * len(orders), payloads, [0] * len(orders))


queues.main(
    install=lambda: uvloop.run(install()),
    publish_many=publish_many,
    publish=lambda order: publisher.enqueue("handle", msgspec.json.encode(order)),
    work=lambda: uvloop.run(work()),
)
