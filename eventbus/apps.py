from typing import Any

from celery import current_app
from celery.signals import worker_init, worker_process_init
from django.apps import AppConfig
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate

from eventbus import checks
from eventbus.database.sqlite import queue_writes_beside_a_log
from eventbus.declare.registry import discover


class EventbusConfig(AppConfig):
    name = "eventbus"
    verbose_name = "Event bus"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        # Imported here, because they need the models.
        from eventbus.outbox import migrating
        from eventbus.tracing import logs

        connection_created.connect(queue_writes_beside_a_log)
        pre_migrate.connect(migrating.note_migration_start, sender=self)
        post_migrate.connect(migrating.note_migration_end, sender=self)
        logs.install()
        discover()
        checks.register()
        worker_init.connect(_set_up_worker)
        worker_process_init.connect(_set_up_worker)


def _set_up_worker(sender: Any = None, **kwargs: Any) -> None:
    # Imported here, so that only a Celery worker pays for it.
    from eventbus.executors.celery.worker import set_up_worker

    # A pool's child gets no worker as sender. If spawned and not forked, it inherited nothing.
    set_up_worker(getattr(sender, "app", current_app), retrace=not hasattr(sender, "app"))
