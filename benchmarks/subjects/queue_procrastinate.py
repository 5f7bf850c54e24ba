"""Procrastinate, through its Django integration, with a coroutine as the task."""

from typing import Any

import msgspec
from django.core.management import call_command

from benchmarks.subjects import queues
from benchmarks.subjects.work import JOB, Order

queues.configure(INSTALLED_APPS=["procrastinate.contrib.django"])

from procrastinate.contrib.django import app  # noqa: E402


@app.task(name="handle")
async def handle(**fields: Any) -> None:
    queues.handle(Order(**fields))


def work() -> None:
    with app.replace_connector(app.connector.get_worker_connector()):
        app.run_worker(concurrency=JOB["concurrency"], delete_jobs=JOB["delete_jobs"])


queues.main(
    install=lambda: call_command("migrate"),
    publish_many=lambda orders: handle.batch_defer(*map(msgspec.structs.asdict, orders)),
    publish=lambda order: handle.defer(**msgspec.structs.asdict(order)),
    work=work,
)
