"""Stores the job's events as rows, with a plain `bulk_create` and then as a consumer does."""

import json
import time
from pathlib import Path

import django

from benchmarks.subjects.work import JOB
from benchmarks.traffic import encode

_ROWS_A_TRANSACTION = 2_000


def main() -> None:
    django.setup()
    from django.db import connection, transaction

    from eventbus.consumer.config import subscriber_configs
    from eventbus.consumer.router import Router
    from eventbus.core.records import Partition, Record
    from eventbus.models import DeadLetter
    from eventbus.store.claims import Claim
    from eventbus.store.dead_letters import DeadLetterStore

    (config,), partition = subscriber_configs(), Partition(JOB["topic"], 0)
    router = Router(config)
    store = DeadLetterStore(Claim(config.name, config.group, partition, "default"), router)
    deliveries = []
    for offset in range(JOB["events"]):
        step, number = divmod(offset, JOB["keys"])
        key, value, headers = encode(number, step, b"%036d" % offset)
        deliveries += router.route(Record(*partition, offset, key, value, headers, 0, len(value)))

    def timed_park() -> float:
        began = time.perf_counter()
        for first in range(0, len(deliveries), _ROWS_A_TRANSACTION):
            with transaction.atomic():
                store.park(deliveries[first : first + _ROWS_A_TRANSACTION])
        return len(deliveries) / (time.perf_counter() - began)

    def empty_table() -> None:
        with connection.cursor() as cursor:
            cursor.execute("TRUNCATE eventbus_deadletter")

    empty_table()
    storing, rows = timed_park(), list(DeadLetter.objects.order_by("pk"))
    empty_table()
    for row in rows:
        row.pk = None
    began = time.perf_counter()
    DeadLetter.objects.bulk_create(rows, batch_size=500)
    found = {"storing": storing, "bulk_create": len(rows) / (time.perf_counter() - began)}
    Path(JOB["folder"], "stored.json").write_text(json.dumps(found))


main()
