"""Leaves as many open sagas as the job asks for, each with a step in its history."""

import django
from django.db import connection

from benchmarks.subjects.work import JOB

django.setup()

with connection.cursor() as cursor:
    cursor.execute(
        "TRUNCATE django_site_checkout, eventbus_sagahistoryentry, eventbus_inboxentry, "
        "eventbus_outboxrow"
    )
    # In no order, so that the sagas which get events lie all over the table.
    cursor.execute(
        "INSERT INTO django_site_checkout (key, state, state_is_final, state_entered_at, total) "
        "SELECT 'o-' || n, 'paying', false, now(), 0 FROM generate_series(0, %s - 1) n "
        "ORDER BY random()",
        [JOB["open_sagas"]],
    )
    cursor.execute(
        "INSERT INTO eventbus_sagahistoryentry (saga, key, instance, at, event_type, event_id, "
        "aggregate_type, aggregate_id, outcome, step, from_state, to_state) "
        "SELECT 'django_site.checkout', key, hashtextextended(key, 0), now(), 'order.kind0', id, "
        "'order', key, 'handled', 'step', '', state FROM django_site_checkout"
    )
    cursor.execute("VACUUM ANALYZE django_site_checkout, eventbus_sagahistoryentry")
    cursor.execute("CHECKPOINT")
