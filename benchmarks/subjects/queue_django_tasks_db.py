"""django-tasks-db, whose workers each run one task at a time, and poll."""

from typing import Any

import django
import msgspec
from django.core.management import call_command
from django.db import transaction

from benchmarks.subjects import queues
from benchmarks.subjects.work import JOB, Order

queues.configure(
    INSTALLED_APPS=["django_tasks_db"],
    TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
)

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


@task
def handle(**fields: Any) -> None:
    queues.handle(Order(**fields))


def publish(order: Order) -> None:
    handle.enqueue(**msgspec.structs.asdict(order))


@transaction.atomic
def publish_many(orders: list[Order]) -> None:
    for order in orders:
        publish(order)


queues.main(
    install=lambda: call_command("migrate"),
    publish_many=publish_many,
    publish=publish,
    work=lambda: call_command(
        "db_worker", "--no-startup-delay", f"--interval={JOB['interval']}", verbosity=0
    ),
)
