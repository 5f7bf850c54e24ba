import json
import os

from celery import Celery

# The test process imports this too, and must keep its own default app.
IN_SITE = os.environ.get("DJANGO_SETTINGS_MODULE") == "tests.executors.celery.site.settings"

app = Celery("depot", set_as_current=IN_SITE, fixups=None if IN_SITE else [])
app.conf.update(
    task_routes={"*.routed": {"queue": "side"}},
    broker_connection_retry_on_startup=True,
    broker_connection_timeout=1,
    worker_pool_start_method=os.environ.get("START_METHOD", "fork"),
    broker_heartbeat=int(os.environ.get("BROKER_HEARTBEAT", "120")),
    broker_transport_options=json.loads(os.environ.get("TRANSPORT_OPTIONS", "{}")),
    worker_lost_wait=0.5,
)
